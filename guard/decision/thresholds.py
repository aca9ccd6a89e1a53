"""From a false-positive rate to a threshold (Tong, Feng and Li's Neyman-Pearson umbrella)."""

import math

from scipy.stats import binom
from torch import Tensor

from guard.errors import InputError

RISK = 0.05
"""The chance that the true rate is above the one asked for."""


def rows_needed(fpr: float) -> int:
    """
    >>> rows_needed(0.01), rows_needed(0.001)
    (299, 2995)
    """
    if isinstance(fpr, bool) or not isinstance(fpr, int | float) or not 0 < fpr < 1:
        raise InputError(f"fpr must be a number between 0 and 1, such as 0.01, not {fpr!r}.")
    return math.ceil(math.log(RISK) / math.log1p(-fpr))


def threshold(benign: Tensor, fpr: float) -> float:
    """The (m+1)-th of held-out benign scores, highest first, for the largest m with
    `BinomCDF(m; n, fpr) <= RISK`."""
    if len(benign) < rows_needed(fpr):
        raise InputError(
            f"A false-positive rate of {fpr:g} needs {rows_needed(fpr):,} benign calibration rows, "
            f"and there are {len(benign):,}. Raise the rate, or run `guard calibrate` on more."
        )
    allowed = int(binom.ppf(RISK, len(benign), fpr))
    allowed -= binom.cdf(allowed, len(benign), fpr) > RISK
    return float(benign[max(allowed, 0)])


def estimated_threshold(benign: Tensor, fpr: float) -> float:
    """As `threshold`. Below the lowest rate that the rows can certify it is an estimate, from an
    exponential tail fitted to the highest 5% of the logits."""
    if len(benign) >= rows_needed(fpr):
        return threshold(benign, fpr)
    top, lowest = benign[: max(len(benign) // 20, 10)], 1 - RISK ** (1 / len(benign))
    return float(benign[0] + (top[:-1] - top[-1]).mean() * math.log(lowest / fpr))


def shared_threshold(benign: Tensor, fpr: float, turns: int) -> float:
    """The threshold for each of `turns` texts, if `fpr` is the chance of flagging any of them."""
    if len(benign) < rows_needed(fpr):
        return threshold(benign, fpr)  # Refuses, naming the rate that the user chose.
    return estimated_threshold(benign, fpr / turns)
