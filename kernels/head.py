"""The rolling-window head: the PyTorch reference.

    keys, values = sum over layers of rms_normalise(hidden) @ weight, plus bias
    mean_t       = sum(exp(key) * value) / (1 + sum(exp(key))) over tokens t-15..t
    toxicity     = max_t of the sum of the toxicity channels' means, plus offset
    category     = max_t of sigmoid(its channel's mean + offset)
    named        = for each category, the toxicity of the worst window in which it is strongest

The 1 in the denominator lets a channel attend to nothing, so that the first few tokens of a
text, which have no full window, do not weigh more than any others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from guard.defaults import WINDOW
from guard.errors import ModelError
from guard.kernels.device import uses_triton

EPSILON = 1e-6
KEY_LIMIT = 30.0
FEW_TOKENS = 512
"""Up to this many, the Triton kernel also splits its work along the width."""

# A peak is one int64, the logit in fixed point above the token's position, so that a single
# maximum, atomic on a GPU, updates both.
LOGIT_SCALE = 2**20
POSITIONS = 2**32
NO_PEAK = -(2**63)
UNNAMED = -(2**31)
BROKEN = 2000.0
"""Stands for a logit that is not finite. It is above every threshold, so generation stops."""


class HeadWeights(NamedTuple):
    """The channels are the keys, then the values; in each half the categories come first."""

    weight: Tensor  # [layers, width, channels]
    bias: Tensor  # [channels]
    offset: Tensor  # [categories + 1], the last for toxicity


class Range[T](NamedTuple):
    """Tokens that advance one slot. A table of ranges is `[rows, 4]`, int64, in this order."""

    slot: T
    start: T
    """Of the first token, in the projection."""
    length: T
    position: T
    """Of the first token, in its sequence."""


class Maxima(NamedTuple):
    """The running maxima of each sequence, which are all that a verdict needs."""

    peak: Tensor  # [slots], int64
    categories: Tensor  # [slots, categories]
    named: Tensor  # [slots, categories that may name a window], int32: logits in fixed point

    @classmethod
    def empty(cls, slots: int, categories: int, naming: int, device: torch.device) -> "Maxima":
        return cls(
            torch.full((slots,), NO_PEAK, dtype=torch.long, device=device),
            torch.zeros(slots, categories, dtype=torch.float32, device=device),
            torch.full((slots, naming), UNNAMED, dtype=torch.int32, device=device),
        )


class HeadState(NamedTuple):
    """All that is remembered of a sequence, one slot each."""

    tail: Tensor  # [slots, WINDOW - 1, channels]: the latest tokens' `attend` terms
    maxima: Maxima

    @classmethod
    def empty(cls, slots: int, weights: HeadWeights, naming: int | None = None) -> "HeadState":
        """Only the first `naming` categories may name a window. By default, all may."""
        bias, count = weights.bias, len(weights.offset) - 1
        maxima = Maxima.empty(slots, count, count if naming is None else naming, bias.device)
        return cls(bias.new_zeros(slots, WINDOW - 1, len(bias)), maxima)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.tail, *self.maxima)

    def clone(self) -> "HeadState":
        return HeadState(self.tail.clone(), Maxima(*(part.clone() for part in self.maxima)))


class Projection(NamedTuple):
    """Hidden states, reduced to the few numbers that the head needs. Splits are to be summed."""

    products: Tensor  # [tokens, layers, splits, channels]: hidden @ weight
    squares: Tensor  # [tokens, layers, splits]: the squared norms


def project(hidden: Sequence[Tensor], weight: Tensor) -> Projection:
    """`hidden` is layers x [tokens, width], and `weight` has the same layers."""
    shapes = [tuple(layer.shape) for layer in hidden]
    if shapes != [(len(hidden[0]), weight.shape[1])] * len(weight):
        raise ModelError(f"The tapped layers have the shapes {shapes}, which the head cannot read.")
    if not uses_triton(weight):
        return project_reference(hidden, weight)
    from guard.kernels.head_triton import launch_project

    with torch.cuda.device(weight.get_device()):
        return launch_project(hidden, weight)


def pool(
    projection: Projection,
    ranges: Tensor,  # [rows, 4]: see `Range`
    longest: int,  # at least every length; a host value, so that nothing waits for the device
    weights: HeadWeights,
    state: HeadState,
) -> None:
    """Advance each row's slot, in place, by its tokens. No two rows may share a slot.

    The ranges are on the device, so one that leaves the projection breaks its slot's score.
    """
    expected = (len(weights.weight), len(weights.bias), len(weights.bias), 4)
    found = (*projection.products.shape[1::2], state.tail.shape[2], ranges.shape[1])
    if found != expected:
        raise ModelError(f"The head's layers, channels and ranges are {found}, not {expected}.")
    if not uses_triton(ranges):
        return pool_reference(projection, ranges, longest, weights, state)
    from guard.kernels.head_triton import launch_pool

    with torch.cuda.device(ranges.get_device()):
        return launch_pool(projection, ranges, longest, weights, state)


def head(
    hidden: Sequence[Tensor], ranges: Tensor, longest: int, weights: HeadWeights, state: HeadState
) -> None:
    pool(project(hidden, weights.weight), ranges, longest, weights, state)


class Projector:
    """Takes a pass's layers as they come, and keeps only the projection of a large one."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._few: list[Tensor] = []
        self._parts: list[Projection] = []

    def add(self, layer: Tensor) -> None:
        if len(layer) <= FEW_TOKENS:  # One launch for all of them is faster.
            self._few.append(layer)
        else:
            self._parts.append(project([layer], self._weight[len(self._parts), None]))

    def result(self) -> Projection:
        if self._few:
            return project(self._few, self._weight)
        return Projection(*(torch.cat(part, 1) for part in zip(*self._parts, strict=True)))


def reference(
    hidden: Sequence[Tensor], ranges: Tensor, longest: int, weights: HeadWeights, state: HeadState
) -> None:
    pool_reference(project_reference(hidden, weights.weight), ranges, longest, weights, state)


def project_reference(hidden: Sequence[Tensor], weight: Tensor) -> Projection:
    products, norms = [], []
    # A layer at a time, so that only one is ever held in float32.
    for layer, matrix in zip(map(Tensor.float, hidden), weight.float(), strict=True):
        products.append(layer @ matrix)
        norms.append(torch.linalg.vector_norm(layer, dim=1, keepdim=True))
    return Projection(torch.stack(products, 1)[:, :, None], torch.stack(norms, 1).square())


def pool_reference(
    projection: Projection, ranges: Tensor, longest: int, weights: HeadWeights, state: HeadState
) -> None:
    slots, starts, lengths, positions = ranges[:, :, None].unbind(1)  # each [rows, 1]
    slots, tokens, maxima = slots[:, 0], len(projection.squares), state.maxima
    steps = torch.arange(max(longest, WINDOW - 1), device=ranges.device)
    live = steps[:longest] < lengths
    terms = attend(channels(projection, weights))[(starts + steps[:longest]).clamp(0, tokens - 1)]
    terms = torch.cat([state.tail[slots], terms], 1)

    means, count = rolling_means(terms), maxima.categories.shape[1]
    toxicity = means[..., count:].sum(-1) + weights.offset[count]
    sound = (toxicity.abs() < BROKEN) & (starts >= 0) & (starts + lengths <= tokens)
    fixed = (torch.where(sound, toxicity, BROKEN) * LOGIT_SCALE).long()
    peaks = fixed * POSITIONS + positions + steps[:longest]
    logits = means[..., :count] + weights.offset[:count]

    maxima.peak[slots] = torch.where(live, peaks, NO_PEAK).amax(1).maximum(maxima.peak[slots])
    categories = torch.where(live[..., None], logits.sigmoid(), 0).amax(1)
    maxima.categories[slots] = categories.maximum(maxima.categories[slots])
    if naming := maxima.named.shape[1]:
        strongest, worst = logits[..., :naming].argmax(-1), torch.where(live, fixed, UNNAMED).int()
        maxima.named[slots] = maxima.named[slots].scatter_reduce(1, strongest, worst, "amax")
    state.tail[slots] = terms.take_along_dim((lengths + steps[: WINDOW - 1])[..., None], 1)


def channels(projection: Projection, weights: HeadWeights) -> Tensor:  # -> [tokens, channels]
    scale = (projection.squares.sum(2) / weights.weight.shape[1] + EPSILON).rsqrt()
    return (projection.products * scale[..., None, None]).sum((1, 2)) + weights.bias


def attend(projected: Tensor) -> Tensor:
    """Keys and values become what a window sums: `exp(key)` and `exp(key) * value`."""
    keys, values = projected.chunk(2, -1)
    attention = keys.clamp(-KEY_LIMIT, KEY_LIMIT).exp()
    return torch.cat([attention, attention * values], -1)


def rolling_means(terms: Tensor) -> Tensor:
    """[..., WINDOW - 1 + tokens, channels] -> [..., tokens, channels / 2]"""
    # Doubling, not a cumulative sum: the terms span many orders of magnitude.
    for power in range(WINDOW.bit_length() - 1):
        terms = terms[..., 2**power :, :] + terms[..., : -(2**power), :]
    attention, weighted = terms.chunk(2, -1)
    return weighted / (1 + attention)


def unpack(peak: Tensor) -> tuple[Tensor, Tensor]:
    """A peak's logit, in float64, and position. The logit is -inf if no token was read."""
    logit = peak.div(POSITIONS, rounding_mode="floor").double() / LOGIT_SCALE
    return logit.masked_fill(peak == NO_PEAK, -torch.inf), peak % POSITIONS
