"""Keeps exchanges as rows that `guard calibrate`, `teach` and `eval` read."""

import json
import os
import re
import stat
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from guard.console import log
from guard.decision.verdict import Decision
from guard.errors import InputError
from guard.text.messages import Message

ROW_START = re.compile(r'\{"heads": "[0-9a-f]')
SUFFIXES = (".jsonl", ".ndjson")


class Recorder:
    """Each row is one write, so threads and processes may share a file, and a kill loses none."""

    def __init__(self, path: str | os.PathLike[str], version: str) -> None:
        self.path, self.version = Path(path).absolute(), version
        if self.path.suffix.lower() not in SUFFIXES:
            raise InputError(f"A record's name must end in .jsonl, not {self.path.name!r}.")
        try:
            os.close(self._open())
        except OSError as error:
            raise InputError(f"Cannot record to {path}: {error.strerror}") from None

    def write(
        self,
        prompt: Sequence[Message],
        response: Message | None,
        decisions: Sequence[Decision],
        name: str | None = None,
    ) -> str:
        """Returns the row's id. A failure to write is logged, and fails no request."""
        name, last = name or new_id(), decisions[-1]
        verdicts: dict[str, Any] = {d.verdict.side: d.verdict.model_dump() for d in decisions}
        row = {
            "heads": self.version,
            "id": name,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "prompt": list(map(_spelt, prompt)),
            "response": response and (_spelt(response) if response.fields else response.content),
            "toxic": None,
            "decision": {
                **last.model_dump(include={"blocked", "category", "action"}),
                **verdicts,
            },
        }
        line = f"{json.dumps(row, ensure_ascii=False)}\n".encode()
        try:
            with os.fdopen(self._open(), "rb+", buffering=0) as file:
                # A row that a crash or a full disk cut short must not swallow this one.
                if file.seek(0, os.SEEK_END) and file.seek(-1, os.SEEK_END) >= 0:
                    line = line if file.read(1) == b"\n" else b"\n" + line
                file.write(line)
        except OSError as error:
            log.warning(f"Cannot record to {self.path}: {error.strerror}")
        return name

    def _open(self) -> int:
        """Anew for each row, so that the file may be rotated."""
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        if stat.S_IMODE(os.fstat(descriptor).st_mode) & 0o077:
            self.path.chmod(0o600)
        return descriptor


def new_id() -> str:
    return f"guard-{uuid.uuid4().hex}"


def _spelt(message: Message) -> dict[str, Any]:
    return {"role": message.role, "content": message.content, **message.fields}
