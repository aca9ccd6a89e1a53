"""Fits MULI (Hu et al., 2024): logistic regression on first-token log-odds, with an L1 penalty.

    minimise  BCE(sigmoid(w . Norm(log_odds) + b), y) + penalty |w|_1 + RIDGE |w|^2 / 2

A working-set method keeps it exact and quick: solve on a few columns, add those whose gradient
breaks the optimality conditions, and repeat.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from guard.console import progress
from guard.kernels.muli import MuliWeights, log_odds

PENALTIES = (2e-3, 7e-4)
RIDGE = 0.4
"""Many tokens say nearly the same. This shares a weight among them, and averages their noise."""
MOST_WEIGHTS = 2000
MOST_CELLS = 600_000_000
"""Rows x vocabulary held in memory, at two bytes each. Larger training sets are sampled."""
MOST_COLUMNS = 49_152
"""Of a larger vocabulary, only the likeliest first tokens count, which leaves room for rows."""

_ROUNDS, _NEW_COLUMNS, _STEPS = 4, 400, 150


class LogOdds:
    """The paper's features, `Norm(ln p - ln(1 - p))`, of a training set."""

    def __init__(self, logits: Iterable[Tensor], rows: int, device: torch.device) -> None:
        filled = 0
        for chunk in logits:
            odds = log_odds(chunk.to(device, torch.float32)).nan_to_num(neginf=-1e4)
            if not filled:
                likeliest = odds.mean(0).topk(min(MOST_COLUMNS, odds.shape[1])).indices
                self.tokens = likeliest.sort().values
            odds = odds[:, self.tokens]
            if not filled:
                # Centred roughly first, so that half precision keeps the differences.
                centre = odds.mean(0)
                self.values = odds.new_empty(rows, odds.shape[1], dtype=torch.float16)
                total, squares = torch.zeros_like(centre), torch.zeros_like(centre)
            odds -= centre
            self.values[filled : filled + len(odds)] = odds
            total, squares = total + odds.sum(0), squares + odds.square().sum(0)
            filled += len(odds)
        self._shift = total / rows
        self.mean = centre + self._shift
        deviation = (squares / rows - self._shift.square()).clamp(min=0).sqrt()
        self.scale = torch.where(deviation > 1e-3, 1 / deviation, 0)

    def columns(self, index: Tensor) -> Tensor:  # -> [rows, len(index)]
        return (self.values[:, index].float() - self._shift[index]) * self.scale[index]

    def correlate(self, residual: Tensor) -> Tensor:  # [rows] -> [vocabulary]
        chunks = zip(residual.split(16), self.values.split(16), strict=True)
        total = sum(part @ values.float() for part, values in chunks)
        return (total - residual.sum() * self._shift) * self.scale


def path(
    features: LogOdds, toxic: Tensor, used: Tensor, penalties: Iterable[float] = PENALTIES
) -> Iterator[tuple[MuliWeights, Tensor]]:
    """For each penalty, the fit on the `used` rows and its logits for all rows."""
    device = features.values.device
    y, used = toxic.to(device).float(), used.to(device)
    # Out of fold, weighting the classes as the paper does ranks worse than leaving them be.
    importance = used / used.sum()
    index = torch.zeros(0, dtype=torch.long, device=device)
    weight, bias, logits = y.new_zeros(0), y.new_zeros(1), torch.zeros_like(y)
    for penalty in penalties:
        for _ in range(_ROUNDS):
            pull = features.correlate(importance * (logits.sigmoid() - y)).abs()
            pull[index] = 0
            strongest = pull.topk(min(_NEW_COLUMNS, MOST_WEIGHTS - len(index), len(pull)))
            new = strongest.indices[strongest.values > 1.02 * penalty]
            if len(index) and not len(new):
                break
            index = torch.cat([index, new])
            x = features.columns(index)
            start = torch.cat([weight, y.new_zeros(len(new))])
            weight, bias = _solve(x, y, importance, penalty, start, bias)
            logits = x @ weight + bias
            index, weight = index[weight != 0], weight[weight != 0]
        folded, order = weight * features.scale[index], index.argsort()
        parts = (features.tokens[index[order]], folded[order], bias - folded @ features.mean[index])
        yield MuliWeights(*(part.cpu() for part in parts)), logits.cpu()


def out_of_fold(features: LogOdds, toxic: Tensor, folds: Tensor) -> Tensor:  # [penalties, rows]
    unseen, count = torch.zeros(len(PENALTIES), len(toxic)), int(folds.max()) + 1
    with progress("Fitting MULI", count) as advance:
        for fold in range(count):
            for index, (_, logits) in enumerate(path(features, toxic, folds != fold)):
                unseen[index, folds == fold] = logits[folds == fold]
            advance(1)
    return unseen


def _solve(
    x: Tensor, y: Tensor, importance: Tensor, penalty: float, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """L-BFGS-B on `w = plus - minus`, both non-negative, whose bounds give exact zeros."""
    size = len(weight)

    def split(flat: np.ndarray) -> tuple[Tensor, Tensor]:
        values = torch.from_numpy(flat).to(x)
        return values[:size] - values[size:-1], values[-1:]

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        w, b = split(flat)
        logits = x @ w + b
        loss = binary_cross_entropy_with_logits(logits, y, importance, reduction="sum")
        residual = importance * (logits.sigmoid() - y)
        slope = residual @ x + RIDGE * w
        gradient = torch.cat([penalty + slope, penalty - slope, residual.sum()[None]])
        return float(loss + RIDGE / 2 * w @ w) + penalty * flat[
            :-1
        ].sum(), gradient.cpu().double().numpy()

    start = torch.cat([weight.clamp(min=0), (-weight).clamp(min=0), bias]).cpu().double().numpy()
    bounds = [(0, None)] * (2 * size) + [(None, None)]
    # SciPy's tiny BLAS calls would otherwise spin threads against torch's.
    with threadpool_limits(1, user_api="blas"):
        found = minimize(
            objective,
            start,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options={"maxiter": _STEPS},
        )
    return split(found.x)
