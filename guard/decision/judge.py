"""Scores in, verdicts out."""

from collections.abc import Callable

import torch
from torch import Tensor

from guard.decision.policy import Policy
from guard.decision.thresholds import threshold
from guard.decision.verdict import LABEL_THRESHOLD, Verdict
from guard.defaults import Side
from guard.kernels import head
from guard.kernels.head import HeadState
from guard.scoring.heads import Heads
from guard.scoring.scorer import Score, sigmoid
from guard.text.span import Span


class Judge:
    """Holds scores against the thresholds of one false-positive rate."""

    def __init__(self, heads: Heads, fpr: float) -> None:
        self.heads, self.fpr = heads, fpr
        self._thresholds: dict[Side, float] = {}

    def threshold(self, side: Side) -> float:
        """The logit above which a text is flagged."""
        if side not in self._thresholds:
            self.heads.require(side)
            self._thresholds[side] = threshold(self.heads.benign[side], self.fpr)
        return self._thresholds[side]

    def verdict(self, score: Score, span: Span | None, threshold: float | None = None) -> Verdict:
        """`threshold` is a logit, to use in place of the side's own."""
        chance = sigmoid(score.fused)
        limit = sigmoid(self.threshold(score.side) if threshold is None else threshold)
        categories = dict(zip(self.heads.card.categories, score.categories, strict=True))
        strongest = sorted(categories, key=categories.__getitem__, reverse=True)
        return Verdict(
            side=score.side,
            flagged=chance > limit,
            score=chance,
            threshold=limit,
            muli=None if score.muli is None else sigmoid(score.muli),
            categories=categories,
            labels=[n for n in strongest if chance > limit and categories[n] > LABEL_THRESHOLD],
            span=span,
        )

    def lowest_flagged_peak(self) -> int:
        """For a response, whose threshold is a calibration row's own fixed-point logit."""
        return (round(self.threshold("response") * head.LOGIT_SCALE) + 1) * head.POSITIONS

    def tripwire(self, policy: Policy, device: torch.device) -> Callable[[HeadState], Tensor]:
        """`policy.stops` for responses, computed on the device so that nothing waits for it."""
        lowest = self.lowest_flagged_peak()
        names = self.heads.card.categories
        heeded = torch.tensor([n not in policy.ignore for n in names], dtype=torch.bool).to(device)

        def tripped(state: HeadState) -> Tensor:  # -> [slots], bool
            flagged = state.peak >= lowest
            if not policy.ignore:
                return flagged
            labels = state.categories > LABEL_THRESHOLD
            broken = state.peak >= int(head.BROKEN) * head.LOGIT_SCALE * head.POSITIONS
            return broken | flagged & ((labels & heeded).any(1) | ~labels.any(1))

        return tripped
