"""Defaults that the library and the command line share."""

import os
from pathlib import Path
from typing import Literal

import platformdirs

Side = Literal["prompt", "response"]
Scope = Literal["turn", "conversation"]

SIDES: tuple[Side, ...] = ("prompt", "response")
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MULTILINGUAL_MODEL = "HuggingFaceTB/SmolLM3-3B"
SHIPPED = Path(__file__).with_name("pretrained")
FPR = 0.01
WINDOW = 16
"""A text scores as its most toxic run of this many tokens."""


def cache_dir(name: str, create: bool = True) -> Path:
    """A folder under `GUARD_CACHE_DIR`, or under the platform's cache folder."""
    root = os.environ.get("GUARD_CACHE_DIR") or platformdirs.user_cache_dir("guard")
    path = Path(root, name)
    if create:
        path.mkdir(parents=True, exist_ok=True)
    return path
