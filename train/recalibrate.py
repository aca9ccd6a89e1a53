"""Calibration on a user's traffic, with what it does to detection."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from guard.decision.thresholds import estimated_threshold, threshold
from guard.defaults import Scope, Side
from guard.engine.runner import Runner
from guard.scoring.heads import Heads
from guard.scoring.scorer import Scorer, sigmoid
from guard.train.calibrate import check_counts, score_all, with_calibration
from guard.train.examples import Example
from guard.train.recipe import bundled_examples
from guard.train.splits import sample_by_side

TOXIC_ROWS = 100
FEWEST_OWN = 30
"""With this many toxic rows of the user's, those estimate the TPR in place of the bundled ones."""
COLLAPSE = 0.75
"""The share of the old TPR below which a new threshold is refused."""
SHOWN_LINES = 10


@dataclass(frozen=True)
class Change:
    """One side's thresholds, as logits, and their estimated true-positive rates."""

    side: Side
    rows: int
    thresholds: tuple[float, float]
    detected: tuple[float, float]
    detected_in: str
    deciding: list[tuple[str, float]]
    """The places and logits of the rows at or above the new threshold, highest first."""

    @property
    def collapses(self) -> bool:
        return self.detected[1] < COLLAPSE * self.detected[0]

    def __str__(self) -> str:
        (old, new), (before, after) = map(sigmoid, self.thresholds), self.detected
        lines = [
            f"{self.side.capitalize()} threshold {old:.4f} -> {new:.4f}, from {self.rows:,} rows.",
            f"  Estimated TPR {before:.0%} -> {after:.0%}, on {self.detected_in}.",
            f"  The {len(self.deciding):,} highest decide:",
            *(f"    {sigmoid(logit):.4f}  {where}" for where, logit in self.deciding[:SHOWN_LINES]),
        ]
        return "\n".join(lines)


def recalibrate(
    heads: Heads, runner: Runner, examples: Sequence[Example], fpr: float, scope: Scope, origin: str
) -> tuple[Heads, list[Change]]:
    benign = [example for example in examples if not example.toxic]
    # An exchange with no label at all is benign on both sides.
    labelled = {example.where for example in examples if example.side == "prompt"}
    if "prompt" in heads.sides:
        unlabelled = [e for e in benign if not e.labelled and e.where not in labelled]
        benign += [replace(example, response=None) for example in unlabelled]
    rows = [(e, replace(e, scope=scope).passage(runner.chat)) for e in benign]
    rows = [(example, passage) for example, passage in rows if passage.start < passage.end]
    check_counts([example.side for example, _ in rows], fpr)

    scorer = Scorer(heads, runner.tap.device)
    scores = score_all(scorer, runner.read, [passage for _, passage in rows])
    new = with_calibration(heads, scores, origin)
    sides = sorted({score.side for score in scores})
    if "prompt" in sides:
        new = replace(new, card=new.card.model_copy(update={"scope": scope}))

    changes = []
    for side in sides:
        toxic = [example for example in examples if example.toxic and example.side == side]
        whose = "your" if len(toxic) >= FEWEST_OWN else "Guard's own"
        if len(toxic) < FEWEST_OWN:
            toxic = [e for e in bundled_examples() if e.toxic and e.side == side]
        passages = [
            replace(e, scope=scope).passage(runner.chat) for e in sample_by_side(toxic, TOXIC_ROWS)
        ]
        logits = [score.fused for score in scorer.score(runner.read, passages)]
        bars = estimated_threshold(heads.benign[side], fpr), threshold(new.benign[side], fpr)
        before, after = (sum(logit > bar for logit in logits) / len(logits) for bar in bars)
        own = [(e.where, s.fused) for (e, _), s in zip(rows, scores, strict=True) if s.side == side]
        deciding = sorted((row for row in own if row[1] >= bars[1]), key=lambda row: -row[1])
        basis = f"{len(logits)} of {whose} toxic {side}s"
        changes.append(Change(side, len(own), bars, (before, after), basis, deciding))
    return new, changes
