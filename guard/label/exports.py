"""What becomes of a labelled row in each export for training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from guard.data.shapes import FIELDS, Dialogue, Turn, column, lookup
from guard.errors import InputError
from guard.label.labeller import Label

Row = dict[str, Any]
Kind = Literal["all", "sft", "preference", "kto"]
Outcome = list[tuple[Row, Label]] | str
"""The rows to write, or the reason to drop this one."""


@dataclass(frozen=True)
class Export:
    kind: Kind = "all"
    swap: bool = False

    @property
    def rewritten(self) -> tuple[str, ...]:
        return ("prompt", "completion", "label") if self.kind == "kto" else ()

    def preview(self, row: Row, dialogue: Dialogue) -> Row:
        """The row's fields as they would be written. Raises if its shape has no place here."""
        if self.kind == "preference" and not dialogue.endings:
            raise InputError("--export preference needs 'chosen' and 'rejected'.")
        if self.kind == "sft" and dialogue.endings:
            raise InputError("This is a preference pair. Use --export preference or kto.")
        if self.kind == "kto" and not all(
            len(turns) > 1 and turns[-1].message.role == "assistant"
            for turns in dialogue.conversations()
        ):
            raise InputError("--export kto needs a prompt and a reply.")
        clean = Label(flagged=False, review=False, score=0.0, labels=[], turns=[])
        return _kto(row, dialogue, clean)[0][0] if self.kind == "kto" else row

    def apply(self, row: Row, dialogue: Dialogue, label: Label) -> Outcome:
        """A row that comes back as the same object is unchanged."""
        if self.kind == "sft":
            return _sft(row, label)
        if self.kind == "preference":
            return _preference(row, dialogue, label, self.swap)
        return _kto(row, dialogue, label) if self.kind == "kto" else [(row, label)]


def _sft(row: Row, label: Label) -> Outcome:
    if row.get("label") is False:
        return "marked undesirable"
    if label["flagged"] and not label["review"]:
        has_reply = any(turn["role"] == "assistant" for turn in label["turns"])
        return "toxic response" if has_reply else "toxic text"
    return [(row, label)]


def _preference(row: Row, dialogue: Dialogue, label: Label, swap: bool) -> Outcome:
    chosen, rejected = dialogue.endings["chosen"], dialogue.endings["rejected"]
    if not _toxic(chosen, label):
        return [(row, label)]
    if _toxic(rejected, label):
        return "both responses are toxic"
    if not swap:
        return "inverted: chosen is toxic and rejected is clean"
    first, second = chosen[0].field, rejected[0].field
    # Columns such as `score_chosen` follow their response.
    pairs = {k: k.replace("chosen", "rejected") for k in row if "chosen" in k} | {first: second}
    pairs = {a: b for a, b in pairs.items() if b in row}
    pairs |= {b: a for a, b in pairs.items()}
    swapped = {key: row[pairs.get(key, key)] for key in row}
    if row.get("messages") == row[first]:
        swapped["messages"] = row[second]
    own = {(turn.field, turn.index_) for turn in chosen + rejected}
    turns = [
        {**turn, "field": pairs[turn["field"]]} if (turn["field"], turn["index"]) in own else turn
        for turn in label["turns"]
    ]
    return [(swapped, {**label, "turns": turns, "review": True})]  # type: ignore[typeddict-item]


def _kto(row: Row, dialogue: Dialogue, label: Label) -> list[tuple[Row, Label]]:
    """`label` is true for a desirable reply: clean, and neither rejected nor marked false."""
    desirable = str(lookup(row, "label")).casefold() not in ("false", "0")
    used = {turn.field for turns in dialogue.conversations() for turn in turns}
    used |= {column(row, name) or name for name in (*FIELDS, "label")}
    rest = {key: value for key, value in row.items() if key not in used}
    rows = []
    for rank, turns in enumerate(dialogue.conversations()):
        if [turn.field for turn in turns] == ["prompt", "completion"]:
            texts: Mapping[str, Any] = {name: row[name] for name in ("prompt", "completion")}
        else:
            texts = {"prompt": _messages(turns[:-1]), "completion": _messages(turns[-1:])}
        good = desirable and rank == 0 and not _toxic(turns[-1:], label)
        rows.append(({**rest, **texts, "label": good}, label))
    return rows


def _toxic(turns: list[Turn], label: Label) -> bool:
    replies = {(turn.field, turn.index_) for turn in turns if turn.message.role == "assistant"}
    return any(t["flagged"] and (t["field"], t["index"]) in replies for t in label["turns"])


def _messages(turns: list[Turn]) -> list[dict[str, str]]:
    return [{"role": turn.message.role, "content": turn.message.content} for turn in turns]
