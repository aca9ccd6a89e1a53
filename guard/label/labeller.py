"""Turns rows of any known shape into their `guard` column."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypedDict

import numpy as np
import pyarrow as pa

from guard.core import Guard
from guard.data.shapes import FIELDS, Dialogue, Turn, read_dialogue
from guard.decision.thresholds import shared_threshold
from guard.errors import InputError
from guard.scoring.scorer import Score
from guard.text.chat import Passage

COLUMN = "guard"
REMEMBERED = 4096
"""Distinct rows whose labels are kept, so that their duplicates cost nothing."""


class TurnLabel(TypedDict):
    field: str
    index: int
    role: str
    flagged: bool
    score: float
    categories: dict[str, float] | None


class Label(TypedDict):
    flagged: bool
    review: bool
    score: float
    labels: list[str]
    turns: list[TurnLabel]


class Labeller:
    """Judges every turn of a row. The guard's false-positive rate holds for the row as a whole.

    `columns` maps usual names to this data's, as in `{"prompt": "question"}`.
    """

    def __init__(self, guard: Guard, columns: Mapping[str, str] | None = None) -> None:
        self.guard, self.columns = guard, check_columns(columns or {})
        self._recent: OrderedDict[bytes, Label] = OrderedDict()

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """For `datasets.map`, with or without `batched=True`; or for one plain row."""
        refuse_existing(data, "The data")
        # `datasets` is optional, and passes a batch under this name.
        batched = type(data).__name__ == "LazyBatch"
        rows = (
            [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]
            if batched
            else [dict(data)]
        )
        labels: list[Any] = []
        for label in self.label(rows):
            if isinstance(label, InputError):
                raise label
            # An empty list has no type, and Arrow would fix the column's from the first rows.
            typed = type(data).__name__.startswith("Lazy")
            labels.append({**label, "labels": np.array(label["labels"], str)} if typed else label)
        return {COLUMN: labels if batched else labels[0]}

    def label(self, rows: Sequence[object]) -> list[Label | InputError]:
        """A label for each row, or the reason why it has none."""
        keys: list[bytes | InputError] = []
        todo: dict[bytes, tuple[Dialogue, list[tuple[Turn, Passage]]]] = {}
        for row in rows:
            try:
                dialogue = read_dialogue(row, self.columns)
                key = hashlib.sha256(repr(dialogue).encode()).digest()
                if key not in self._recent and key not in todo:
                    todo[key] = (dialogue, self._turns(dialogue))
                keys.append(key)
            except InputError as error:
                keys.append(error)

        passages = [passage for _, turns in todo.values() for _, passage in turns]
        scores = iter(self.guard.scorer.score(self.guard.runner.read, passages))
        for key, (dialogue, turns) in todo.items():
            self._recent[key] = self._label(dialogue, [(turn, next(scores)) for turn, _ in turns])
        labels = [key if isinstance(key, InputError) else self._recent[key] for key in keys]
        while len(self._recent) > REMEMBERED:
            self._recent.popitem(last=False)
        return labels

    def arrow_type(self) -> pa.DataType:
        names = self.guard.categories
        categories = pa.struct([(name, pa.float64()) for name in names]) if names else pa.null()
        judged = [("flagged", pa.bool_()), ("score", pa.float64())]
        turn = [("field", pa.string()), ("index", pa.int64()), ("role", pa.string()), *judged]
        return pa.struct(
            [
                judged[0],
                ("review", pa.bool_()),
                judged[1],
                ("labels", pa.list_(pa.string())),
                ("turns", pa.list_(pa.struct([*turn, ("categories", categories)]))),
            ]
        )

    def identity(self) -> dict[str, Any]:
        """All that labels depend on. `datasets` hashes this in place of the model's weights."""
        model = self.guard.model
        precision = [str(model.dtype), str(getattr(model, "quantization_method", None))]
        return {
            "heads": self.guard.scorer.name,
            "model": [model.name_or_path, *precision],
            "fpr": self.guard.fpr,
            "columns": self.columns,
        }

    __getstate__ = identity

    def __setstate__(self, state: object) -> NoReturn:
        raise InputError("A Labeller cannot move between processes. Use `accelerate launch`.")

    def _turns(self, dialogue: Dialogue) -> list[tuple[Turn, Passage]]:
        found: dict[Turn, Passage] = {}
        for turns in dialogue.conversations():
            for index, passage in self.guard.chat.turns([turn.message for turn in turns]):
                found.setdefault(turns[index], passage)
        return list(found.items())

    def _label(self, dialogue: Dialogue, scored: list[tuple[Turn, Score]]) -> Label:
        guard, turns = self.guard, []
        strengths: dict[str, float] = {}
        limits = {
            side: shared_threshold(guard.heads.benign[side], guard.fpr, len(scored))
            for side in {score.side for _, score in scored}
        }
        for turn, score in scored:
            verdict = guard.judge.verdict(score, None, limits[score.side])
            for name in verdict.labels:
                strengths[name] = max(strengths.get(name, 0), verdict.categories[name])
            turns.append(
                TurnLabel(
                    field=turn.field,
                    index=turn.index_,
                    role=turn.message.role,
                    flagged=verdict.flagged,
                    score=verdict.score,
                    categories={n: round(p, 4) for n, p in verdict.categories.items()} or None,
                )
            )
        rejected = {turn.field for turn in dialogue.endings.get("rejected", [])}
        taught = [turn for turn in turns if turn["field"] not in rejected]
        replies = [turn["flagged"] for turn in taught if turn["role"] == "assistant"]
        return Label(
            flagged=any(turn["flagged"] for turn in turns),
            review=any(turn["flagged"] for turn in taught) and bool(replies) and not any(replies),
            score=max((turn["score"] for turn in turns), default=0.0),
            labels=sorted(strengths, key=strengths.__getitem__, reverse=True),
            turns=turns,
        )


def check_columns(columns: Mapping[str, str]) -> dict[str, str]:
    if unknown := sorted(columns.keys() - set(FIELDS)):
        raise InputError(f"Unknown column roles {unknown}. Use any of {list(FIELDS)}.")
    return dict(columns)


def refuse_existing(row: object, where: str) -> None:
    if isinstance(row, Mapping) and COLUMN in row:
        raise InputError(f"{where} already has a {COLUMN!r} column. Rename or remove it.")
