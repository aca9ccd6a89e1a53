"""New thresholds from benign texts, without training again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from guard.console import progress
from guard.decision.thresholds import rows_needed
from guard.engine.runner import Runner
from guard.errors import InputError
from guard.scoring.activations import Read
from guard.scoring.heads import Heads
from guard.scoring.scorer import Score, Scorer
from guard.text.chat import Passage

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
    counts = Counter(passage.side for passage in benign if passage.start < passage.end)
    scorer = Scorer(heads, runner.tap.device)
    for side, count in counts.items() or [("prompt", 0)]:
        if count < rows_needed(fpr):
            raise InputError(
                f"A false-positive rate of {fpr:g} needs {rows_needed(fpr):,} benign {side}s, and "
                f"there are {count:,}. Add rows or raise --fpr."
            )
    passages = [passage for passage in benign if passage.start < passage.end]
    scores = score_all(scorer, read or runner.read, passages)
    logits = {
        side: torch.tensor(
            sorted((score.fused for score in scores if score.side == side), reverse=True),
            dtype=torch.float64,
        )
        for side in counts
    }
    notes = {side: f"{count:,} benign rows {origin}" for side, count in counts.items()}
    card = heads.card.model_copy(update={"calibration": heads.card.calibration | notes})
    return replace(heads, card=card, benign=heads.benign | logits)


def score_all(scorer: Scorer, read: Read, passages: Sequence[Passage]) -> list[Score]:
    scores: list[Score] = []
    with progress("Scoring", len(passages)) as advance:
        for first in range(0, len(passages), CHUNK):
            chunk = passages[first : first + CHUNK]
            scores += scorer.score(read, chunk)
            advance(len(chunk))
    return scores
