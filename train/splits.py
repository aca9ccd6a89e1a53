"""Which rows calibrate, and which fold each of the others is in."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedGroupKFold

from guard.decision.thresholds import rows_needed
from guard.defaults import SIDES
from guard.errors import InputError
from guard.train.augment import draw
from guard.train.examples import Example

FOLDS = 3
CALIBRATION_SHARE = 0.36
MOST_CALIBRATION_ROWS = 10_000
FEWEST_ROWS = 2 * FOLDS


def hold_out(examples: Sequence[Example], fpr: float) -> tuple[list[Example], list[Example]]:
    """Training rows, and benign rows for calibration that share no item with them."""
    held = {
        side: _held_items(rows, fpr)
        for side in SIDES
        if (rows := [example for example in examples if example.side == side])
    }
    return (
        [e for e in examples if e.item not in held[e.side] and e.weight],
        [e for e in examples if e.item in held[e.side] and not e.toxic],
    )


def sample_by_side(examples: Sequence[Example], most: int) -> list[Example]:
    """The same fair sample on every call."""
    shuffled = sorted(examples, key=lambda example: draw(example.text, "adapt"))
    return [e for side in SIDES for e in [e for e in shuffled if e.side == side][:most]]


def assign_folds(examples: Sequence[Example]) -> NDArray[np.int64]:
    """Leaves whole sources out where there are enough of them: a random split flatters a head."""
    toxic = np.array([example.toxic for example in examples])
    sources = Counter(flag for flag, _ in {(e.toxic, e.source) for e in examples})
    by_source = min(sources[True], sources[False]) >= 2 * FOLDS
    groups = [example.source if by_source else example.item for example in examples]
    folds = np.zeros(len(examples), np.int64)
    splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
    for fold, (_, held) in enumerate(splitter.split(toxic, toxic, groups)):
        folds[held] = fold
    if any(len(set(toxic[folds != fold])) < 2 for fold in range(FOLDS)):
        raise InputError(
            f"After holding out calibration rows, too few distinct {examples[0].side}s of one "
            "class are left to train on. Add rows or raise --fpr."
        )
    return folds


def _held_items(rows: Sequence[Example], fpr: float) -> set[str]:
    """Of one side's rows."""
    side, toxic, needed = rows[0].side, sum(example.toxic for example in rows), rows_needed(fpr)
    if toxic < FEWEST_ROWS or toxic == len(rows):
        raise InputError(
            f"{toxic:,} of the {len(rows):,} {side}s are toxic. Training needs both classes, "
            f"with at least {FEWEST_ROWS} rows of each."
        )
    if len(rows) - toxic < needed + FEWEST_ROWS:
        raise InputError(
            f"A false-positive rate of {fpr:g} needs {needed:,} benign {side}s to calibrate on and "
            f"{FEWEST_ROWS} to train on; there are {len(rows) - toxic:,}. Add rows or raise --fpr."
        )
    mixed = {example.item for example in rows if example.toxic}

    def rank(example: Example) -> float:
        """Holding out an item that also has a toxic row wastes that row, so those come late."""
        if not example.weight and example.item not in mixed:
            return 0
        lateness = (example.item in mixed) + 2 * (not example.calibrates)
        return lateness + draw(example.item, "calibration")

    ranks = sorted(rank(example) for example in rows if not example.toxic)
    usual = sum(value < CALIBRATION_SHARE for value in ranks)
    count = max(needed, min(usual, MOST_CALIBRATION_ROWS, len(ranks) - FEWEST_ROWS))
    items = {example.item: rank(example) for example in rows}
    return {item for item, value in items.items() if value <= ranks[count - 1]}
