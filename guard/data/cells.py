"""Columns by name, and the values that tables hold as text."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from guard.errors import InputError

_TRUTH = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("0", "0.0", "false", "f", "no", "n"), False
)
# NumPy prints a list without commas, and Python would join its strings into one.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[}\]])(\s+(?=['"{\[]))?""")


def column(row: Mapping[str, Any], name: str) -> str | None:
    """The row's own spelling of a column name, whatever its case or padding."""
    if name in row:
        return name
    found = [key for key in row if key.strip().casefold() == name.casefold()]
    if len(found) > 1:
        raise InputError(f"The columns {found} could all be {name!r}. Name the one to use.")
    return found[0] if found else None


def lookup(row: Mapping[str, Any], name: str) -> Any:
    key = column(row, name)
    return None if key is None else row[key]


def truth(value: Any) -> bool | None:
    """
    >>> truth(" No"), truth(1.0), truth("maybe"), truth(None)
    (False, True, None, None)
    """
    return (
        _TRUTH.get(str(value).strip().casefold()) if isinstance(value, str | int | float) else None
    )


def as_list(value: Any) -> Any:
    """A list that a table holds as text, as JSON, pandas or NumPy write it; else the value.

    >>> as_list('["a"]'), as_list("['a', 'b']"), as_list("['a' 'b']"), as_list("[sic]")
    (['a'], ['a', 'b'], ['a', 'b'], '[sic]')
    """
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        text = _ITEM.sub(lambda item: f"{item[1]}," if item[2] else item[1], value.strip())
        # Python's parser drops a comment, and whatever it says.
        if "#" not in _ITEM.sub("", text) and isinstance(items := ast.literal_eval(text), list):
            return items
    return value
