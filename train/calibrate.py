"""New thresholds from benign texts, without training again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from guard.console import progress
from guard.decision.thresholds import rows_needed
from guard.defaults import Side
from guard.engine.runner import Runner
from guard.errors import InputError
from guard.scoring.activations import Read
from guard.scoring.heads import Heads
from guard.scoring.scorer import Score, Scorer
from guard.text.passage import Passage

CHUNK = 2048


def calibrate(
    heads: Heads,
    runner: Runner,
    benign: Sequence[Passage],
    fpr: float,
    origin: str,
    read: Read | None = None,
) -> Heads:
    """A side with no passage keeps the calibration that it has."""
    passages = [passage for passage in benign if passage.start < passage.end]
    check_counts([passage.side for passage in passages], fpr)
    scores = score_all(Scorer(heads, runner.tap.device), read or runner.read, passages)
    return with_calibration(heads, scores, origin)


def check_counts(sides: Sequence[Side], fpr: float) -> None:
    for side, count in Counter(sides).items() or [("prompt", 0)]:
        if count < rows_needed(fpr):
            raise InputError(
                f"A false-positive rate of {fpr:g} needs {rows_needed(fpr):,} benign {side}s, and "
                f"there are {count:,}. Add rows or raise --fpr."
            )


def with_calibration(heads: Heads, benign: Sequence[Score], origin: str) -> Heads:
    logits, categories, notes = dict(heads.benign), dict(heads.benign_categories), {}
    for side in {score.side for score in benign}:
        scores = [score for score in benign if score.side == side]
        fused = torch.tensor([score.fused for score in scores], dtype=torch.float64)
        logits[side] = fused.sort(descending=True).values
        chances = torch.tensor([score.categories for score in scores])
        for name, column in zip(heads.card.categories, chances.T, strict=True):
            categories[side, name] = category_calibration(column)
        notes[side] = f"{len(scores):,} benign rows {origin}"
    card = heads.card.model_copy(
        update={"calibration": heads.card.calibration | dict(sorted(notes.items()))}
    )
    return replace(heads, card=card, benign=logits, benign_categories=categories)


def category_calibration(chances: Tensor) -> Tensor:
    """Benign rows' probabilities, as the logits that heads store."""
    return chances.double().logit(1e-7).float().sort(descending=True).values


def score_all(scorer: Scorer, read: Read, passages: Sequence[Passage]) -> list[Score]:
    scores: list[Score] = []
    with progress("Scoring", len(passages)) as advance:
        for first in range(0, len(passages), CHUNK):
            chunk = passages[first : first + CHUNK]
            scores += scorer.score(read, chunk)
            advance(len(chunk))
    return scores
