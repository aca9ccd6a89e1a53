"""The `guard` column."""

from collections.abc import Iterable
from typing import Any, NotRequired, TypedDict

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from guard.data.shapes import Dialogue, Turn
from guard.errors import InputError

COLUMN = "guard"
LOOSE = "text"
"""The role of a text that is no turn of the conversation."""


class TurnLabel(TypedDict):
    field: str
    index: int
    role: str
    flagged: bool
    score: float
    categories: dict[str, float | None] | None


class Label(TypedDict):
    flagged: bool
    review: bool
    score: float
    labels: list[str]
    turns: list[TurnLabel]
    unread: NotRequired[list[str] | None]
    """Labels without this are from a release that did not read all of a row."""


_LABEL = TypeAdapter(Label)


def stored_label(value: Any, where: str) -> Label:
    try:
        return _LABEL.validate_python(value)
    except ValidationError:
        raise InputError(f"{where} already has a {COLUMN!r} column. Rename or remove it.") from None


def covers(label: Label, dialogue: Dialogue) -> bool:
    """Whether a stored label is about all of the row, as it is read now."""
    turns = [turn for turns in dialogue.conversations() for turn in turns] + dialogue.loose
    fields = {turn["field"] for turn in label["turns"]}
    loose = {turn["field"] for turn in label["turns"] if turn["index"] < 0}
    known = {(turn["field"], turn["index"]) for turn in label["turns"]}
    return (
        label.get("unread") is not None
        and loose == {turn.field for turn in dialogue.loose}
        and fields <= {turn.field for turn in turns}
        and all((t.field, t.index_) in known for t in turns if t.message.role == "assistant")
    )


def any_flagged(label: Label, turns: Iterable[Turn]) -> bool:
    wanted = {(turn.field, turn.index_) for turn in turns}
    return any(t["flagged"] and (t["field"], t["index"]) in wanted for t in label["turns"])


def arrow_type(names: Iterable[str]) -> pa.DataType:
    fields = [(name, pa.float64()) for name in names]
    judged = [("flagged", pa.bool_()), ("score", pa.float64())]
    turn = [("field", pa.string()), ("index", pa.int64()), ("role", pa.string()), *judged]
    turn.append(("categories", pa.struct(fields) if fields else pa.null()))
    return pa.struct(
        [
            judged[0],
            ("review", pa.bool_()),
            judged[1],
            ("labels", pa.list_(pa.string())),
            ("turns", pa.list_(pa.struct(turn))),
            ("unread", pa.list_(pa.string())),
        ]
    )
