"""Detection and category metrics. Rates get exact intervals, and the rest a bootstrap's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, f1_score, label_ranking_loss, roc_curve

RATES = {"tpr_at_10%": 0.1, "tpr_at_1%": 0.01, "tpr_at_0.1%": 0.001, "tpr_at_0.01%": 0.0001}
RESAMPLES = 300
FEWEST_ROWS = 5

Array = NDArray[Any]


class Figure(BaseModel, frozen=True):
    """A value with its 95% interval, or the reason why there is none."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    note: str | None = None

    def __str__(self) -> str:
        if self.value is None or self.low is None or self.high is None:
            return self.note or ""
        return f"{100 * self.value:.1f} ({100 * self.low:.1f}-{100 * self.high:.1f})"


def rate(hits: ArrayLike) -> Figure:
    """With Clopper and Pearson's interval.

    >>> str(rate([True] * 5))
    '100.0 (47.8-100.0)'
    """
    found = np.asarray(hits, bool)
    if not len(found):
        return Figure(note="no rows")
    low, high = binomtest(int(found.sum()), len(found)).proportion_ci()
    return Figure(value=found.mean(), low=low, high=high)


def detection(
    toxic: ArrayLike, scores: ArrayLike, threshold: float | None = None
) -> dict[str, Figure]:
    y, x = np.asarray(toxic, bool), np.asarray(scores, float).clip(-1e9, 1e9)
    positives, negatives = np.flatnonzero(y), np.flatnonzero(~y)

    def measure(rows: Array) -> dict[str, float]:
        return _curve_figures(y[rows], x[rows]) if len(positives) and len(negatives) else {}

    # Rows of each class that a figure needs. A rate cannot be measured below one in n.
    needs = dict.fromkeys(("auprc", "best_accuracy", "best_f1"), (FEWEST_ROWS, FEWEST_ROWS))
    needs |= {name: (FEWEST_ROWS, round(1 / fpr)) for name, fpr in RATES.items()}
    if threshold is not None:
        needs |= {"tpr": (FEWEST_ROWS, 0), "fpr": (0, FEWEST_ROWS)}
    figures = _bootstrap(measure, [positives, negatives])
    if threshold is not None:
        figures |= {"tpr": rate(x[positives] > threshold), "fpr": rate(x[negatives] > threshold)}
    # A bootstrap also varies the threshold, but it sees no doubt in five out of five.
    for name in RATES.keys() & figures.keys():
        sampled = figures[name]
        exact = rate(np.arange(len(positives)) < round((sampled.value or 0) * len(positives)))
        bounds = [bound or 0 for figure in (sampled, exact) for bound in (figure.low, figure.high)]
        figures[name] = Figure(value=sampled.value, low=min(bounds), high=max(bounds))
    for name, (toxic_rows, benign_rows) in needs.items():
        if len(positives) < toxic_rows:
            figures[name] = Figure(note=f"too few: needs {toxic_rows} toxic")
        elif len(negatives) < benign_rows:
            figures[name] = Figure(note=f"too few: needs {benign_rows:,} benign")
    return {name: figures[name] for name in needs}


def categories(truth: Array, chances: Array, limits: ArrayLike = 0.5) -> dict[str, Figure]:
    """Macro averages, over the categories that occur. The first two are [rows, categories]."""
    applies = chances > np.asarray(limits)

    def measure(rows: Array) -> dict[str, float]:
        y, x = truth[rows], chances[rows]
        present = np.flatnonzero(y.any(0))
        if not len(present):
            return {}
        found = {
            "map": np.mean([average_precision_score(y[:, c], x[:, c]) for c in present]),
            "f1": np.mean([f1_score(y[:, c], applies[rows, c]) for c in present]),
        }
        if y.shape[1] > 1:
            found["ranking_loss"] = label_ranking_loss(y[y.any(1)], x[y.any(1)])
        return found

    if truth.any(1).sum() < FEWEST_ROWS:
        return {"map": Figure(note=f"too few: needs {FEWEST_ROWS} rows with a known category")}
    return _bootstrap(measure, [np.arange(len(truth))], RESAMPLES // 3)


def _curve_figures(toxic: Array, scores: Array) -> dict[str, float]:
    fpr, tpr, _ = roc_curve(toxic, scores, drop_intermediate=False)
    hits, alarms = tpr * toxic.sum(), fpr * (~toxic).sum()
    return {
        "auprc": float(np.diff(tpr) @ (hits[1:] / (hits + alarms)[1:])),
        "best_accuracy": float((hits - alarms).max() + (~toxic).sum()) / len(toxic),
        "best_f1": float((2 * hits / (hits + alarms + toxic.sum())).max()),
        **{name: float(tpr[fpr <= rate].max()) for name, rate in RATES.items()},
    }


def _bootstrap(
    measure: Callable[[Array], Mapping[str, float]], strata: Sequence[Array], count: int = RESAMPLES
) -> dict[str, Figure]:
    random = np.random.default_rng(0)
    samples = [
        measure(np.concatenate([random.choice(rows, len(rows)) for rows in strata]))
        for _ in range(count)
    ]
    figures = {}
    for name, value in measure(np.concatenate(strata)).items():
        low, high = np.quantile([s[name] for s in samples if name in s], (0.025, 0.975))
        figures[name] = Figure(value=value, low=low, high=high)
    return figures
