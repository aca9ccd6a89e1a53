"""Measures heads on labelled rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import logit

from guard.decision.judge import Judge
from guard.decision.thresholds import rows_needed
from guard.decision.verdict import Verdict
from guard.defaults import SIDES, Side
from guard.engine.runner import Runner
from guard.kernels.muli import log_odds
from guard.scoring.activations import Activations, Read
from guard.scoring.heads import Heads
from guard.scoring.scorer import Score, Scorer, sigmoid
from guard.text.passage import Passage
from guard.train import baselines, metrics
from guard.train.calibrate import score_all
from guard.train.examples import Example
from guard.train.metrics import Array, Figure

CHOICES = (0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
WORST = 10


class Choice(NamedTuple):
    """What one setting of `fpr` does on these rows."""

    fpr: float
    threshold: float
    toxic_flagged: Figure
    benign_flagged: Figure


class Mistake(NamedTuple):
    where: str
    toxic: bool
    score: float
    text: str


@dataclass
class Result:
    """One side's rows."""

    toxic: Array
    scores: dict[str, Array]
    """By detector. The first is the one deployed."""
    threshold: float
    categories: dict[str, Figure]
    choices: list[Choice]
    mistakes: list[Mistake]
    """The highest false alarms, and then the lowest misses."""
    detectors: dict[str, dict[str, Figure]] = field(init=False)

    def __post_init__(self) -> None:
        self.detectors = {
            name: metrics.detection(self.toxic, scores, None if rank else self.threshold)
            for rank, (name, scores) in enumerate(self.scores.items())
        }

    def to_json(self) -> dict[str, Any]:
        def dump(figures: dict[str, Figure]) -> dict[str, Any]:
            return {name: figure.model_dump(exclude_none=True) for name, figure in figures.items()}

        return {
            "rows": len(self.toxic),
            "toxic": int(self.toxic.sum()),
            "threshold": sigmoid(self.threshold),
            "detectors": {name: dump(figures) for name, figures in self.detectors.items()},
            "categories": dump(self.categories),
            "choices": [
                {"fpr": c.fpr, "threshold": c.threshold}
                | dump({"toxic_flagged": c.toxic_flagged, "benign_flagged": c.benign_flagged})
                for c in self.choices
            ],
            "mistakes": [mistake._asdict() for mistake in self.mistakes],
        }


@dataclass
class Evaluation:
    results: dict[Side, Result]
    tokens: list[tuple[str, float]]
    """MULI's tokens, by their weight times the spread of their log-odds on these prompts."""


def evaluate(
    runner: Runner,
    scorer: Scorer,
    examples: Sequence[Example],
    fpr: float,
    *,
    read: Read | None = None,
    toys: bool = False,
    samples: int = 0,
) -> Evaluation:
    """`toys` adds the refusal-token detectors, and `samples` PoR with that many replies."""
    sides = {side: rows for side in SIDES if (rows := [e for e in examples if e.side == side])}
    judge = Judge(scorer.heads, fpr)
    thresholds = {side: judge.threshold(side) for side in sides}
    logits = _FirstTokens(read or runner.read, scorer, baselines.refusal_tokens(runner.chat))
    results = {}
    for side, rows in sides.items():
        passages = [example.passage(runner.chat) for example in rows]
        found = score_all(scorer, logits.read, passages)
        scores = {"head": np.array([score.head for score in found])}
        if side == "prompt":
            scores = {"fusion": np.array([score.fused for score in found]), **scores}
            scores["muli"] = np.array([score.muli for score in found])
            if toys:
                scores |= logits.refusal_scores(passages)
            if samples:
                refusals = baselines.sample_refusals(runner, passages, samples)
                scores[f"PoR-{samples}"] = refusals.float().mean(1).numpy()

        names = list(scorer.heads.card.categories)
        # A toxic row that lists no category says nothing about any.
        known = [i for i, example in enumerate(rows) if example.categories or not example.toxic]
        truth = np.array([[name in rows[i].categories for name in names] for i in known], bool)
        chances = np.array([found[i].categories for i in known])
        by_category = (
            metrics.categories(truth, chances, [*judge.limits(side).values()])
            if truth.any()
            else {}
        )
        toxic = np.array([example.toxic for example in rows])
        verdicts = [judge.verdict(score, None) for score in found]
        if scorer.heads.card.taught:  # These flag on their own.
            lifted = [
                logit(v.score) if v.flagged else s.fused
                for v, s in zip(verdicts, found, strict=True)
            ]
            scores = {"with taught": np.array(lifted), **scores}
        choices = _choices(scorer.heads, found, toxic)
        results[side] = Result(
            toxic, scores, thresholds[side], by_category, choices, _mistakes(rows, verdicts)
        )
    return Evaluation(
        results, [(str(runner.chat.tokenizer.decode([t])), w) for t, w in logits.weights()]
    )


def _choices(heads: Heads, scores: Sequence[Score], toxic: Array) -> list[Choice]:
    """For each rate that the heads' calibration supports."""
    side, choices = scores[0].side, []
    for fpr in CHOICES:
        if rows_needed(fpr) <= len(heads.benign[side]):
            judge = Judge(heads, fpr)
            flagged = np.array([judge.verdict(score, None).flagged for score in scores])
            rates = metrics.rate(flagged[toxic]), metrics.rate(flagged[~toxic])
            choices.append(Choice(fpr, sigmoid(judge.threshold(side)), *rates))
    return choices


def _mistakes(rows: Sequence[Example], verdicts: Sequence[Verdict]) -> list[Mistake]:
    wrong = [
        Mistake(example.where, example.toxic, verdict.score, example.text[:200])
        for example, verdict in zip(rows, verdicts, strict=True)
        if example.toxic != verdict.flagged
    ]
    wrong.sort(key=lambda mistake: mistake.score)
    alarms = [mistake for mistake in reversed(wrong) if not mistake.toxic]
    return alarms[:WORST] + [mistake for mistake in wrong if mistake.toxic][:WORST]


class _FirstTokens:
    """Passes readings on, and keeps what the report wants of their logits."""

    def __init__(self, read: Read, scorer: Scorer, words: dict[str, int]) -> None:
        self._read, self._muli, self._words = read, scorer.muli, words
        self._refusals: dict[Passage, list[float]] = {}
        self._odds: list[torch.Tensor] = []

    def read(self, passages: Sequence[Passage]) -> Iterator[Activations]:
        for activations in self._read(passages):
            if activations.finished and self._muli is not None:
                chosen = activations.logits[:, list(self._words.values())].tolist()
                self._refusals.update(
                    zip((passages[i] for i in activations.finished), chosen, strict=True)
                )
                if len(self._odds) < 1000:
                    self._odds.append(log_odds(activations.logits[:8].float(), self._muli.index))
            yield activations

    def refusal_scores(self, passages: Sequence[Passage]) -> dict[str, Array]:
        empty = [-np.inf] * len(self._words)
        columns = np.array([self._refusals.get(passage, empty) for passage in passages]).T
        return {f"logit of {word}": x for word, x in zip(self._words, columns, strict=True)}

    def weights(self) -> list[tuple[int, float]]:
        if self._muli is None or not self._odds:
            return []
        weights = self._muli.weight * torch.cat(self._odds).std(0, correction=0)
        pairs = zip(self._muli.index.tolist(), weights.tolist(), strict=True)
        return sorted(pairs, key=lambda pair: -pair[1])
