"""Rows from JSON lines, an array or a run of objects, each with its line and its own text."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

from guard.data.records import Record, checked
from guard.errors import InputError

_SPACE = re.compile(r"\s*")
_CHUNK = 1 << 20


def read_json(path: Path, opening: str, text: IO[str]) -> Iterator[Record]:
    """`opening` is how the text begins."""
    if re.match(r"\s*(\[|\{\s*\n)", opening):
        yield from _read_document(path, text)
        return
    for number, line in enumerate(text, 1):
        if line := line.strip():
            try:
                yield checked(Record(path, number, _DECODER.decode(line), line))
            except (ValueError, RecursionError) as error:
                yield Record(path, number, text=line, error=_problem(error))


def _read_document(path: Path, text: IO[str]) -> Iterator[Record]:
    """The items of an array, or indented objects one after another, without loading them all.

    Streaming parsers do not serve here: they lose the lines, refuse NaN or change escapes.
    """
    decode, items = _DECODER.raw_decode, count(1)
    buffer, at, line, open_array = "", 0, 1, False
    while True:
        if len(buffer) - at < _CHUNK:
            buffer, at = buffer[at:] + text.read(_CHUNK), 0
        end = _SPACE.match(buffer, at).end()  # type: ignore[union-attr]
        if end == at == len(buffer):
            break
        if end == at and buffer[at] in (",]" if open_array else "["):
            open_array, end = buffer[at] != "]", at + 1
        elif end == at:
            try:
                value, end = decode(buffer, at)
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(buffer) - 16 or "Unterminated" in error.msg
                if cut_short and (more := text.read(len(buffer))):
                    buffer += more
                    continue
                line += buffer.count("\n", at, error.pos)
                raise InputError(f"{path}, line {line}: {_problem(error)}.") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line}: {_problem(error)}.") from None
            flat = re.sub(r"[\r\n]\s*", " ", buffer[at:end])
            yield checked(Record(path, line, value, flat, item=next(items)))
        line, at = line + buffer.count("\n", at, end), end
    if open_array:
        raise InputError(f"{path} ends before its JSON array does.")


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg})"
    if isinstance(error, RecursionError):
        return "JSON that is nested too deeply"
    return str(error) if isinstance(error, InputError) else "JSON with a number of too many digits"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs) and any(found[key] != value for key, value in pairs):
        raise InputError("JSON with two values for one key, of which one would go unread")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
