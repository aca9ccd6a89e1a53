"""The limits on what a caller passes in, checked before any work is spent on it."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from guard.errors import InputError

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 64
MAX_DIGITS = 4000
"""Python refuses to print an integer that is much longer."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_HUGE = 10**MAX_DIGITS


def parse_text(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{where} must be a string, not {type(text).__name__}.")
    check_size(len(text), where)
    # Tokenizers reject lone surrogates. One character for one keeps spans in place.
    return _SURROGATE.sub("\ufffd", text)


def plain_data(value: Any, where: str, depth: int = 0) -> Any:
    """A copy made only of what JSON has. Bytes become None, and any other object its text."""
    if depth > MAX_DEPTH:
        raise InputError(f"{where} is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, Mapping):
        return {
            str(plain_data(key, where, depth + 1)): plain_data(item, where, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set):
        return [plain_data(item, where, depth + 1) for item in value]
    if isinstance(value, int) and abs(value) >= _HUGE:
        raise InputError(f"{where} has a number of over {MAX_DIGITS:,} digits.")
    if value is None or isinstance(value, int | float):
        return value
    return None if isinstance(value, bytes) else plain_data(str(value), where)


def check_size(characters: int, where: str) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(
            f"{where} has {characters:,} characters; the limit is {MAX_CHARACTERS:,}. "
            "Check it in parts."
        )
