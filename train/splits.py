"""Which rows calibrate, and which fold each of the others is in."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedGroupKFold

from guard.defaults import SIDES
from guard.errors import InputError
from guard.runtime.thresholds import rows_needed
from guard.train.augment import draw
from guard.train.examples import Example

FOLDS = 3
CALIBRATION_SHARE = 0.36
MOST_CALIBRATION_ROWS = 10_000
FEWEST_ROWS = 2 * FOLDS


def hold_out(examples: Sequence[Example], fpr: float) -> tuple[list[Example], list[Example]]:
    """Training rows, and benign rows for calibration that share no item with them."""
    cuts: dict[str, float] = {}
    for side in SIDES:
        rows = [example for example in examples if example.side == side]
        if not rows:
            continue
        toxic, needed = sum(example.toxic for example in rows), rows_needed(fpr)
        if toxic < FEWEST_ROWS or toxic == len(rows):
            raise InputError(
                f"{toxic:,} of the {len(rows):,} {side}s are toxic. Training needs both classes, "
                f"with at least {FEWEST_ROWS} rows of each."
            )
        mixed = {example.item for example in rows if example.toxic}
        # Items that also have a toxic row come last, since holding them out wastes that row.
        ranks = sorted(_rank(example, mixed) for example in rows if not example.toxic)
        if len(ranks) < needed + FEWEST_ROWS:
            raise InputError(
                f"A false-positive rate of {fpr:g} needs {needed:,} benign {side}s to calibrate on "
                f"and {FEWEST_ROWS} to train on; there are {len(ranks):,}. Add rows or raise --fpr."
            )
        usual = min(sum(rank < CALIBRATION_SHARE for rank in ranks), MOST_CALIBRATION_ROWS)
        cut = ranks[max(needed, min(usual, len(ranks) - FEWEST_ROWS)) - 1]
        cuts |= {f"{side} {e.item}": cut - _rank(e, mixed) for e in rows}
    held = [cuts[f"{example.side} {example.item}"] >= 0 for example in examples]
    return (
        [example for example, out in zip(examples, held, strict=True) if not out],
        [example for example, out in zip(examples, held, strict=True) if out and not example.toxic],
    )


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


def _rank(example: Example, mixed: set[str]) -> float:
    return (
        draw(example.item, "calibration") + (example.item in mixed) + 2 * (not example.calibrates)
    )
