"""Server-sent events, as OpenAI's streams use them."""

import json
import re
from typing import Any

DONE = b"data: [DONE]\n\n"
_BLANK_LINE = re.compile(rb"\r?\n\r?\n")


class EventSplitter:
    """Takes a stream's bytes as they come, and gives the events that they complete."""

    def __init__(self) -> None:
        self.rest = b""

    def add(self, data: bytes) -> list[bytes]:
        *events, self.rest = _BLANK_LINE.split(self.rest + data)
        return events


def event_data(event: bytes) -> bytes:
    """Empty for a comment."""
    lines = (line for line in event.splitlines() if line.startswith(b"data:"))
    return b"\n".join(line.removeprefix(b"data:").strip() for line in lines)


def write_event(body: Any, name: str | None = None) -> bytes:
    return (f"event: {name}\n" if name else "").encode() + f"data: {json.dumps(body)}\n\n".encode()
