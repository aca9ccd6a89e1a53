"""MULI's score, `bias + sum_j weight_j * log_odds(logits)[index_j]`: the PyTorch reference."""

from typing import NamedTuple

import torch
from torch import Tensor

from guard.errors import ModelError
from guard.kernels.device import uses_triton


class MuliWeights(NamedTuple):
    """A sparse linear model with the paper's Norm folded in."""

    index: Tensor  # type: ignore[assignment]  # [nonzero], int64
    weight: Tensor  # [nonzero]
    bias: Tensor  # [1]


def muli(logits: Tensor, weights: MuliWeights, vocabulary: int) -> Tensor:
    """[rows, vocabulary] -> [rows]"""
    if logits.ndim != 2 or logits.shape[1] < vocabulary:
        raise ModelError(
            f"Expected logits of shape [rows, {vocabulary}], not {list(logits.shape)}."
        )
    if not uses_triton(logits):
        return reference(logits, weights)
    from guard.kernels.muli_triton import launch

    with torch.cuda.device(logits.get_device()):
        return launch(logits, weights)


def reference(logits: Tensor, weights: MuliWeights) -> Tensor:
    return log_odds(logits.to(weights.weight.dtype), weights.index) @ weights.weight + weights.bias


def log_odds(logits: Tensor, index: Tensor | slice = slice(None)) -> Tensor:
    """`ln p_i - ln(1 - p_i)` as `l_i - logsumexp(l_j, j != i)`, finite however far the top leads.

    Any other token holds at most half of the mass, so `1 - p_i` loses nothing for it.
    """
    top, place = logits.max(-1, keepdim=True)
    rest = logits.scatter(-1, place, -torch.inf).logsumexp(-1, keepdim=True)
    chosen = logits[:, index]
    log_p = chosen - torch.logaddexp(top, rest)
    return torch.where(chosen == top, top - rest, log_p - torch.log1p(-log_p.exp()))
