"""A row's scores as a few bytes, on their way from the worker to the API process."""

import numpy as np
import torch
from torch import Tensor

from guard.defaults import Side
from guard.kernels.head import Maxima
from guard.scoring.scorer import Score, Scorer


def pack(maxima: Maxima, first_token: Tensor, tripped: Tensor) -> Tensor:  # -> [rows, n], int32
    """One tensor, so that one copy brings a step's results to the host."""
    columns = (maxima.peak[:, None], first_token[:, None], maxima.categories)
    return torch.cat([tripped[:, None], *(c.view(torch.int32) for c in columns), maxima.named], 1)


def is_tripped(report: bytes) -> bool:
    return any(report[:4])


def unpack(report: bytes, side: Side, scorer: Scorer) -> Score:
    count = len(scorer.heads.card.categories)
    _, peak, muli, categories, named = np.split(
        np.frombuffer(report, np.int32), [1, 3, 4, 4 + count]
    )
    maxima = Maxima(
        torch.tensor(peak.copy().view(np.int64)),
        torch.tensor(categories.view(np.float32))[None],
        torch.tensor(named)[None],
    )
    first_token = torch.tensor(muli.view(np.float32)) if side == "prompt" else None
    return scorer.finish(side, maxima, first_token)[0]
