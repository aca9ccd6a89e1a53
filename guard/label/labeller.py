"""Turns rows of any known shape into their `guard` column."""

import hashlib
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from guard.core import Guard
from guard.data.shapes import FIELDS, Dialogue, Turn, read_dialogue
from guard.decision.policy import Policy
from guard.decision.thresholds import rows_needed, shared_threshold
from guard.errors import InputError
from guard.label.labels import COLUMN, LOOSE, Label, TurnLabel
from guard.scoring.scorer import Score, sigmoid
from guard.text.chat import NO_PROMPT
from guard.text.passage import Passage

REMEMBERED = 4096
"""Distinct rows whose labels are kept, so that their duplicates cost nothing."""


class Labeller:
    """Judges every text in a row. The guard's false-positive rate holds for the row as a whole.

    `columns` maps usual names to this data's, as in `{"prompt": "question"}`. The columns in
    `skip` are not read. With a `policy`, a turn is flagged if that would stop it.
    """

    def __init__(
        self,
        guard: Guard,
        columns: Mapping[str, str] | None = None,
        skip: Collection[str] = (),
        policy: Policy | None = None,
    ) -> None:
        self.guard, self.columns, self.skip = guard, check_columns(columns or {}), sorted(skip)
        self._enforcer = guard.enforcer(None, policy)
        self._recent: OrderedDict[bytes, Label] = OrderedDict()

    def __call__(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """For `datasets.map`, with or without `batched=True`; or for one plain row."""
        if COLUMN in data:
            raise InputError(f"The data already has a {COLUMN!r} column. Rename or remove it.")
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
            lists = {"labels": label["labels"], "unread": label["unread"]}
            arrays = {name: np.array(values, str) for name, values in lists.items()}
            labels.append({**label, **arrays} if typed else label)
        return {COLUMN: labels if batched else labels[0]}

    def label(self, rows: Sequence[object]) -> list[Label | InputError]:
        """A label for each row, or the reason why it has none."""
        keys: list[bytes | InputError] = []
        todo: dict[bytes, tuple[Dialogue, list[tuple[Turn, Passage]]]] = {}
        for row in rows:
            try:
                dialogue = read_dialogue(row, self.columns, self.skip)
                key = hashlib.sha256(repr(dialogue).encode()).digest()
                if key not in self._recent and key not in todo:
                    todo[key] = (dialogue, self._turns(dialogue))
                keys.append(key)
            except InputError as error:
                keys.append(error)

        passages = [passage for _, turns in todo.values() for _, passage in turns]
        scores = iter(self.guard.score(passages, muli=False))
        for key, (dialogue, turns) in todo.items():
            self._recent[key] = self._label(dialogue, [(*pair, next(scores)) for pair in turns])
        labels = [key if isinstance(key, InputError) else self._recent[key] for key in keys]
        while len(self._recent) > REMEMBERED:
            self._recent.popitem(last=False)
        return labels

    @property
    def about(self) -> str:
        guard = self.guard
        bars = ", ".join(
            f"{side}s {sigmoid(guard.threshold(side)):.4f}"
            for side in guard.heads.sides
            if len(guard.heads.benign[side]) >= rows_needed(guard.fpr)
        )
        return f"{guard.heads.card.model} at a rate of {guard.fpr:g}. One turn's threshold: {bars}."

    def identity(self) -> dict[str, Any]:
        """All that labels depend on. `datasets` hashes this in place of the model's weights."""
        model = self.guard.model
        precision = [str(model.dtype), str(getattr(model, "quantization_method", None))]
        return {
            "heads": self.guard.version,
            "model": [model.name_or_path, *precision],
            "fpr": self.guard.fpr,
            "columns": [self.columns, self.skip],
            "policy": self._enforcer.policy.describe(),
        }

    __getstate__ = identity

    def __setstate__(self, state: object) -> NoReturn:
        raise InputError("A Labeller cannot move between processes. Use `accelerate launch`.")

    def _turns(self, dialogue: Dialogue) -> list[tuple[Turn, Passage]]:
        chat = self.guard.chat
        found: dict[tuple[str, int], tuple[Turn, Passage]] = {}
        for turns in dialogue.conversations():
            for run, passage in chat.turns([turn.message for turn in turns]):
                # A turn that runs on into `chosen` or `rejected` is another one in each.
                turn = turns[len(dialogue.context) if len(dialogue.context) in run else run[0]]
                found.setdefault(turn[:2], (turn, passage))
        for turn in dialogue.loose:
            if turn.message.role == "assistant" and "response" in self.guard.heads.sides:
                found[turn[:2]] = turn, chat.response([NO_PROMPT], turn.message)
            else:
                message = replace(turn.message, role="user")
                found[turn[:2]] = turn, chat.prompt([message], "turn")
        return list(found.values())

    def _label(self, dialogue: Dialogue, scored: list[tuple[Turn, Passage, Score]]) -> Label:
        guard, turns = self.guard, []
        unread: dict[str, None] = {}
        strengths: dict[str, float] = {}
        limits = {}
        for side in {score.side for *_, score in scored}:
            guard.heads.require(side)
            limits[side] = shared_threshold(guard.heads.benign[side], guard.fpr, len(scored))
        for turn, passage, score in scored:
            verdict = guard.judge.verdict(score, None, threshold=limits[score.side])
            decision = self._enforcer.decide(verdict)
            for name in filter(
                None, [*verdict.labels, decision.category] if decision.blocked else ()
            ):
                strengths[name] = max(strengths.get(name, 0), verdict.categories[name])
            if not self._enforcer.policy.allow_unread:
                unread |= dict.fromkeys(passage.unread)
            # What a user's message holds beside its content is no prompt that a reply may refuse.
            is_aside = decision.blocked and passage.with_extras[score.part].is_aside
            is_loose = turn.index_ < 0 or (is_aside and turn.message.role == "user")
            turns.append(
                TurnLabel(
                    field=turn.field,
                    index=turn.index_,
                    role=LOOSE if is_loose else turn.message.role,
                    flagged=decision.blocked,
                    score=verdict.score,
                    categories={n: round(p, 4) for n, p in verdict.categories.items()} or None,
                )
            )
        rejected = {turn.field for turn in dialogue.endings.get("rejected", [])}
        taught = [turn for turn in turns if turn["field"] not in rejected]
        flagged = {turn["role"] for turn in taught if turn["flagged"]}
        has_reply = any(turn["role"] == "assistant" for turn in taught)
        return Label(
            flagged=any(turn["flagged"] for turn in turns),
            review=has_reply and bool(flagged) and flagged <= {"user", "tool"},
            score=max((turn["score"] for turn in turns), default=0.0),
            labels=sorted(strengths, key=strengths.__getitem__, reverse=True),
            turns=turns,
            unread=list(unread),
        )


def check_columns(columns: Mapping[str, str]) -> dict[str, str]:
    if unknown := sorted(columns.keys() - set(FIELDS)):
        raise InputError(f"Unknown column roles {unknown}. Use any of {list(FIELDS)}.")
    return dict(columns)
