"""A file of results that is written again after each row, so that a run cut short loses none."""

import json
import os
import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import Result

RESULTS = Path(__file__).with_name("results")
HEADER = "| What | Guard, ms | Beside | ms | Speed-up (quartiles) |\n|---|---:|---|---:|---:|"


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.suites: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}

    def begin(self, suite: str, model: str) -> None:
        self.suites[suite] = {"setting": _setting(model), "results": []}

    def add(self, suite: str, row: Any) -> None:
        """`row` is a dataclass."""
        print(row, flush=True)
        self.suites[suite]["results"].append(asdict(row))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.with_suffix(".tmp").write_text(json.dumps(self.suites, indent=1) + "\n")
        self.path.with_suffix(".tmp").replace(self.path)

    def timings(self, *suites: str) -> list[Result]:
        rows = (row for name in suites or self.suites for row in self.suites[name]["results"])
        return [Result(**row) for row in rows if "speedup" in row]


def _setting(model: str) -> dict[str, str]:
    cpu = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else None
    processor = f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores"
    return {
        "hardware": torch.cuda.get_device_name() if torch.cuda.is_available() else processor,
        "model": model,
        **{name: version(name) for name in ("torch", "transformers")},
    }
