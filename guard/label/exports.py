"""What becomes of a labelled row in each export for training."""

from dataclasses import dataclass
from typing import Any, Literal

from guard.data.cells import column, lookup, truth
from guard.data.shapes import FIELDS, Dialogue, Turn
from guard.errors import InputError
from guard.label.labels import LOOSE, Label, any_flagged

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
        if self.kind == "kto":
            conversations = dialogue.conversations() or [[]]
            if not all(len(c) > 1 and c[-1].message.role == "assistant" for c in conversations):
                raise InputError("--export kto needs a prompt and a reply.")
            if lookup(row, "label") not in (None, "") and truth(lookup(row, "label")) is None:
                raise InputError("'label' must be true or false.")
        clean = Label(flagged=False, review=False, score=0.0, labels=[], turns=[])
        return _kto(row, dialogue, clean)[0][0] if self.kind == "kto" else row

    def apply(self, row: Row, dialogue: Dialogue, label: Label) -> Outcome:
        """A row that comes back as the same object is unchanged."""
        if self.kind == "all":
            return [(row, label)]
        if unread := label.get("unread"):
            return f"not judged: {', '.join(unread)}"
        # A clean reply may excuse a toxic prompt, and nothing else.
        if any(turn["flagged"] and turn["role"] in (LOOSE, "system") for turn in label["turns"]):
            return "toxic text"
        if self.kind == "sft":
            return _sft(row, label)
        if self.kind == "preference":
            return _preference(row, dialogue, label, self.swap)
        return _kto(row, dialogue, label)


def _sft(row: Row, label: Label) -> Outcome:
    has_reply, mark = (
        any(turn["role"] == "assistant" for turn in label["turns"]),
        lookup(row, "label"),
    )
    # Beside a lone text, 0 may be a class.
    if mark is False or (has_reply and truth(mark) is False):
        return "marked undesirable"
    if label["flagged"] and not label["review"]:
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
    desirable = truth(lookup(row, "label")) is not False
    used = {turn.field for turns in dialogue.conversations() for turn in turns}
    used |= {column(row, name) or name for name in (*FIELDS, "label")}
    rest = {key: value for key, value in row.items() if key not in used}
    if isinstance(given := lookup(row, "input"), dict) and "messages" in given:
        rest |= {key: value for key, value in given.items() if key != "messages"}
    rows = []
    for rank, turns in enumerate(dialogue.conversations()):
        cut = len(turns) - 1
        if dialogue.endings and dialogue.context:
            cut = len(dialogue.context)
        elif turns[0].field != turns[-1].field == "completion":
            cut = [turn.field for turn in turns].index("completion")
        if {turn.field for turn in turns} == {"prompt", "completion"}:
            texts = {name: row[name] for name in ("prompt", "completion")}
        else:
            texts = {"prompt": _originals(turns[:cut]), "completion": _originals(turns[cut:])}
        good = desirable and rank == 0 and not _toxic(turns[cut:], label)
        rows.append(({**rest, **texts, "label": good}, label))
    return rows


def _toxic(turns: list[Turn], label: Label) -> bool:
    return any_flagged(label, (turn for turn in turns if turn.message.role == "assistant"))


def _originals(turns: list[Turn]) -> list[dict[str, Any]]:
    """The row's own messages. Only ShareGPT's two keys change, since trainers do not know them."""
    messages = []
    for turn in turns:
        message = turn.original
        if not isinstance(message, dict):
            message = {"role": turn.message.role, "content": turn.message.content}
        elif "role" not in message:
            rest = {key: value for key, value in message.items() if key not in ("from", "value")}
            message = {"role": turn.message.role, "content": message.get("value"), **rest}
        messages.append(message)
    return messages
