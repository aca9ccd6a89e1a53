"""The kernels' definitions in float64, and random inputs to hold the kernels against them."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from guard.defaults import WINDOW
from guard.kernels.head import LOGIT_SCALE, UNNAMED, HeadState, HeadWeights, Range, unpack
from guard.kernels.muli import MuliWeights

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Advance = Callable[[Sequence[Tensor], Tensor, int, HeadWeights, HeadState], None]
"""As `guard.kernels.head.head`."""


def head_case(
    tokens: int,
    layers: int,
    width: int,
    pairs: int,
    categories: int,
    dtype: torch.dtype = torch.float32,
) -> tuple[list[Tensor], HeadWeights]:
    hidden = [(n + 1) * torch.randn(tokens, width, device=DEVICE).to(dtype) for n in range(layers)]
    weight = (torch.randn(layers, width, 2 * pairs, device=DEVICE) / width**0.5).bfloat16()
    bias, offset = (torch.randn(size, device=DEVICE) for size in (2 * pairs, categories + 1))
    return hidden, HeadWeights(weight, bias, offset)


def ragged(lengths: Sequence[int]) -> list[Range[int]]:
    """Slot 0 stays unused."""
    starts = accumulate(lengths, initial=0)
    slots = range(len(lengths), 0, -1)
    return [Range(*row, 0) for row in zip(slots, starts, lengths, strict=False)]


def exact_head(hidden: Sequence[Tensor], weights: HeadWeights) -> tuple[Tensor, Tensor]:
    """With a real softmax: each window's toxicity, and its categories' logits."""
    projected = weights.bias.double()
    for layer, weight in zip(hidden, weights.weight, strict=True):
        x = layer.double()
        projected = (
            projected + x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() @ weight.double()
        )
    keys, values = projected.chunk(2, 1)
    keys = pad(pad(keys, (0, 0, WINDOW - 1, 0), value=-torch.inf).unfold(0, WINDOW, 1), (0, 1))
    values = pad(pad(values, (0, 0, WINDOW - 1, 0)).unfold(0, WINDOW, 1), (0, 1))
    means, count = (keys.softmax(-1) * values).sum(-1), len(weights.offset) - 1
    return means[:, count:].sum(1) + weights.offset[count], means[:, :count] + weights.offset[
        :count
    ]


def assert_head(
    state: HeadState, slot: int, hidden: Sequence[Tensor], weights: HeadWeights
) -> None:
    toxicity, logits = exact_head(hidden, weights)
    peak, position = unpack(state.maxima.peak[slot])
    for found in (peak, toxicity[position]):
        torch.testing.assert_close(found, toxicity.max(), atol=2e-3, rtol=0)
    chances = state.maxima.categories[slot].double()
    torch.testing.assert_close(chances, logits.sigmoid().amax(0), atol=2e-4, rtol=0)
    if logits.shape[1]:
        # Where two categories nearly tie, either may name the window.
        top = logits.topk(min(2, logits.shape[1])).values
        may = logits > top[:, :1] - 2e-3
        must = may & (may.sum(1, keepdim=True) == 1)
        named = state.maxima.named[slot].double() / LOGIT_SCALE
        low, high = (
            torch.where(m, toxicity[:, None], UNNAMED / LOGIT_SCALE).amax(0) for m in (must, may)
        )
        assert ((low - 2e-3 <= named) & (named <= high + 2e-3)).all(), "A window is misnamed."


def check_ragged(advance: Advance, lengths: Sequence[int], *shape: Any) -> None:
    """`shape` is the rest of `head_case`'s arguments."""
    hidden, weights = head_case(sum(lengths), *shape)
    ranges, state = ragged(lengths), HeadState.empty(len(lengths) + 1, weights)
    advance(hidden, torch.tensor(ranges, device=DEVICE), max(lengths), weights, state)
    for slot, start, length, _ in ranges:
        if length:
            assert_head(state, slot, [layer[start : start + length] for layer in hidden], weights)
        else:
            assert unpack(state.maxima.peak[slot])[0] == -torch.inf
    assert not state.tail[0].any()


def check_chunked(advance: Advance, lengths: Sequence[int], *shape: Any) -> None:
    """One sequence, in pieces of these lengths."""
    hidden, weights = head_case(sum(lengths), *shape)
    state = HeadState.empty(1, weights)
    for start, end in pairwise(accumulate(lengths, initial=0)):
        ranges = torch.tensor([Range(0, start, end - start, position=start)], device=DEVICE)
        advance(hidden, ranges, max(end - start, 1), weights, state)
    assert_head(state, 0, hidden, weights)


def muli_case(
    rows: int, vocabulary: int, nonzero: int, dtype: torch.dtype
) -> tuple[Tensor, MuliWeights]:
    logits = (4 * torch.randn(rows, vocabulary, device=DEVICE)).to(dtype)
    index = torch.randperm(vocabulary, device=DEVICE)[:nonzero]
    weight = torch.randn(nonzero, device=DEVICE) / max(nonzero, 1) ** 0.5
    return logits, MuliWeights(index, weight, torch.randn(1, device=DEVICE))


def assert_muli(scores: Tensor, logits: Tensor, weights: MuliWeights) -> None:
    """One left-out token at a time."""
    logits, total = logits.double(), weights.bias.double().repeat(len(logits))
    for index, weight in zip(weights.index[:, None], weights.weight, strict=True):
        others = logits.index_fill(1, index, -torch.inf)
        total += weight * (logits[:, index][:, 0] - others.logsumexp(1))
    torch.testing.assert_close(scores.double(), total, atol=2e-4, rtol=1e-5)
