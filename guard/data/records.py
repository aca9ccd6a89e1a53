"""One row of a file, or the reason why it cannot be read."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Record:
    file: Path
    line: int
    """Where the row starts, from 1. In Parquet and Arrow, the row's number."""
    value: Any = None
    text: str | None = None
    """A JSON row or a broken row, as the file has it."""
    error: str | None = None
    item: int | None = None
    """Its number in a JSON array, from 1: a whole array may be on one line."""

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}" + (f", item {self.item}" if self.item else "")


def checked(record: Record, text: str | None = None) -> Record:
    text = text or record.text or ""
    if not _UNDECODED.search(text):
        return record
    return replace(record, value=None, text=text, error="bytes outside the file's encoding")
