"""Scores in, verdicts out."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import logit

from guard.decision.thresholds import estimated_threshold, threshold
from guard.decision.verdict import Verdict
from guard.defaults import Side
from guard.errors import HeadsError
from guard.scoring.heads import Heads
from guard.scoring.scorer import Score, sigmoid
from guard.text.span import Span

UNCALIBRATED = 0.5
"""A category's threshold in heads that hold no calibration for it."""


class Judge:
    """Holds scores against the thresholds of one false-positive rate."""

    def __init__(self, heads: Heads, fpr: float) -> None:
        self.heads, self.fpr = heads, fpr
        self._thresholds: dict[Side, float] = {}
        self._limits: dict[Side, dict[str, float]] = {}

    def threshold(self, side: Side) -> float:
        """The logit above which a text is flagged."""
        if side not in self._thresholds:
            self.heads.require(side)
            self._thresholds[side] = threshold(self.heads.benign[side], self.fpr)
        return self._thresholds[side]

    def limits(self, side: Side) -> dict[str, float]:
        """For each category, the probability above which it applies."""
        if side not in self._limits:
            self._limits[side] = {
                name: self._limit(side, name, self.fpr) for name in self.heads.card.categories
            }
        return self._limits[side]

    def rule_limit(self, side: Side, name: str, fpr: float) -> float:
        """For a rule with a rate of its own."""
        if (side, name) not in self.heads.benign_categories:
            raise HeadsError(
                f"These heads hold no calibration for {name!r} in {side}s, so its rule cannot have "
                f"an fpr. Run `guard calibrate` on benign {side}s."
            )
        if name in self.heads.card.taught:  # These have too few rows to certify a rate.
            return self._limit(side, name, fpr)
        return _as_limit(threshold(self.heads.benign_categories[side, name], fpr))

    def verdict(
        self,
        score: Score,
        span: Span | None,
        unread: Sequence[str] = (),
        threshold: float | None = None,
    ) -> Verdict:
        """`threshold` is a logit, to use in place of the side's own."""
        bar = self.threshold(score.side) if threshold is None else threshold
        taught, limits = self.heads.card.taught, self.limits(score.side)
        categories = dict(zip(self.heads.card.categories, score.categories, strict=True))
        above = {name for name, chance in categories.items() if chance > limits[name]}
        chance, labels = sigmoid(score.fused), above.intersection(taught)
        # A taught category that applies lifts the score as far above its threshold as it is itself.
        margins = [logit(categories[name]) - logit(limits[name]) for name in labels]
        if chance > sigmoid(bar):
            # Each toxic window also names its strongest category, so none goes without a label.
            named = zip(categories, score.named, strict=False)
            labels = above | {name for name, worst in named if worst > bar}
        if margins:
            chance = max(chance, sigmoid(bar + max(margins)), math.nextafter(sigmoid(bar), 1))
        return Verdict(
            side=score.side,
            flagged=chance > sigmoid(bar),
            score=chance,
            threshold=sigmoid(bar),
            muli=None if score.muli is None else sigmoid(score.muli),
            categories=categories,
            labels=sorted(labels, key=lambda name: (-categories[name], name)),
            span=span,
            unread=list(unread),
        )

    def _limit(self, side: Side, name: str, fpr: float) -> float:
        benign = self.heads.benign_categories.get((side, name))
        if benign is None:
            return UNCALIBRATED
        floor = self.heads.card.taught.get(name, -math.inf)
        return _as_limit(max(estimated_threshold(benign, fpr), floor))


def _as_limit(threshold: float) -> float:
    """A probability in float32, so that a device compares a score with it as the host does."""
    return float(np.float32(sigmoid(threshold)))
