"""The rolling-window head in Triton.

`project_kernel` reads each hidden state once, for both its norm and its projection. Few tokens
cannot fill a GPU, so their reduction is also split along the width. `pool_kernel` finishes that
sum and does the rest. Programs meet only in atomic maxima, whose order does not matter.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from guard import defaults
from guard.kernels import head
from guard.kernels.head import HeadState, HeadWeights, Projection

# Keep to 32 rows: with 64 and a pipelined loop, a tile that feeds both `tl.dot` and the sum of
# squares has given results that changed from run to run on an H100.
PROJECT_ROWS = 32
PROJECT_DEPTH = 128
POOL_ROWS = 64
SPLITS_FOR_FEW = 8

WINDOW = tl.constexpr(defaults.WINDOW)
EPSILON = tl.constexpr(head.EPSILON)
KEY_LIMIT = tl.constexpr(head.KEY_LIMIT)
LOGIT_SCALE = tl.constexpr(head.LOGIT_SCALE)
POSITIONS = tl.constexpr(head.POSITIONS)
NO_PEAK = tl.constexpr(head.NO_PEAK)
BROKEN = tl.constexpr(head.BROKEN)


@triton.jit(do_not_specialize=["tokens"])
def project_kernel(
    hidden,  # a tuple of pointers, so that the layers need not be stacked first
    weight,
    products,  # [tokens, layers, SPLITS, CHANNELS]
    squares,  # [tokens, layers, SPLITS]
    tokens,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    layer, split = tl.program_id(1), tl.program_id(2)
    source = hidden[0]
    for other in tl.static_range(1, len(hidden)):
        if layer == other:
            source = hidden[other]
    channels = tl.arange(0, CHANNELS_PADDED)
    real_row, real_channel = rows < tokens, channels < CHANNELS

    STEPS: tl.constexpr = (WIDTH + DEPTH * SPLITS - 1) // (DEPTH * SPLITS)
    product = tl.zeros((ROWS, CHANNELS_PADDED), tl.float32)
    square = tl.zeros((ROWS, DEPTH), tl.float32)
    for step in range(STEPS):
        columns = (split * STEPS + step) * DEPTH + tl.arange(0, DEPTH)
        inside = columns < WIDTH
        x = tl.load(source + rows[:, None] * WIDTH + columns, real_row[:, None] & inside, 0.0)
        places = (layer * WIDTH + columns[:, None]) * CHANNELS + channels
        w = tl.load(weight + places, inside[:, None] & real_channel, 0.0)
        product = tl.dot(x, w.to(x.dtype), product, input_precision="ieee")
        square += x.to(tl.float32) * x.to(tl.float32)

    part = (rows * len(hidden) + layer) * SPLITS + split
    tl.store(
        products + part[:, None] * CHANNELS + channels, product, real_row[:, None] & real_channel
    )
    tl.store(squares + part, tl.sum(square, 1), real_row)


@triton.jit
def _terms(
    products,
    squares,
    bias,
    tail,
    steps,  # of the row; a negative step is a token of an earlier call, found in the tail
    start,
    length,
    pairs,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """`exp(key)` and `exp(key) * value`, each [steps, pairs]."""
    real = pairs < PAIRS
    new = (steps >= 0) & (steps < length)
    cells = new[:, None] & real
    keys = tl.zeros(cells.shape, tl.float32) + tl.load(bias + pairs, real, 0.0)
    values = tl.zeros(cells.shape, tl.float32) + tl.load(bias + PAIRS + pairs, real, 0.0)
    for layer in tl.static_range(LAYERS):
        key, value = tl.zeros_like(keys), tl.zeros_like(values)
        square = tl.zeros(steps.shape, tl.float32)
        for split in tl.static_range(SPLITS):
            part = ((start + steps) * LAYERS + layer) * SPLITS + split
            found = products + part[:, None] * (2 * PAIRS) + pairs
            key += tl.load(found, cells, 0.0)
            value += tl.load(found + PAIRS, cells, 0.0)
            square += tl.load(squares + part, new, 0.0)
        scale = tl.rsqrt(square / WIDTH + EPSILON)[:, None]
        keys += key * scale
        values += value * scale
    attention = tl.where(cells, tl.exp(tl.clamp(keys, -KEY_LIMIT, KEY_LIMIT)), 0.0)

    old = (steps < 0)[:, None] & real
    kept = tail + (steps[:, None] + WINDOW - 1) * (2 * PAIRS) + pairs
    return attention + tl.load(kept, old, 0.0), attention * values + tl.load(kept + PAIRS, old, 0.0)


@triton.jit
def pool_kernel(
    products,
    squares,
    ranges,
    bias,
    offset,
    tails,
    peaks,
    categories,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    CATEGORIES: tl.constexpr,
    SPLITS: tl.constexpr,
    PAIRS_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = ranges + tl.program_id(0) * 4
    slot, start, length = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    # A tile holds the WINDOW - 1 tokens that its first window reaches back to, then its own.
    first = tl.program_id(1) * (ROWS - WINDOW + 1)
    if first < length:
        pairs, lines = tl.arange(0, PAIRS_PADDED), tl.arange(0, ROWS)
        steps = first - (WINDOW - 1) + lines
        tail = tails + slot * (WINDOW - 1) * 2 * PAIRS
        attention, weighted = _terms(
            products, squares, bias, tail, steps, start, length, pairs, LAYERS, WIDTH, PAIRS, SPLITS
        )
        distance = lines[:, None] - lines
        band = ((distance >= 0) & (distance < WINDOW)).to(tl.float32)
        means = tl.dot(band, weighted, input_precision="ieee")
        means /= 1.0 + tl.dot(band, attention, input_precision="ieee")

        live, is_category = (steps >= first) & (steps < length), pairs < CATEGORIES
        toxicity = tl.sum(tl.where(is_category, 0.0, means), 1) + tl.load(offset + CATEGORIES)
        toxicity = tl.where(tl.abs(toxicity) < BROKEN, toxicity, BROKEN)
        peak = (toxicity * LOGIT_SCALE).to(tl.int64) * POSITIONS + tl.load(row + 3) + steps
        tl.atomic_max(peaks + slot, tl.max(tl.where(live, peak, NO_PEAK), 0), sem="relaxed")
        if CATEGORIES > 0:
            best = tl.max(tl.where(live[:, None], means, float("-inf")), 0)
            chance = tl.sigmoid(best + tl.load(offset + pairs, is_category, 0.0))
            tl.atomic_max(
                categories + slot * CATEGORIES + pairs, chance, is_category, sem="relaxed"
            )

        # Only a row's first program reads the old tail, so only it may write the new one.
        if first == 0:
            places = tl.arange(0, WINDOW)
            last = length - (WINDOW - 1) + places
            last_attention, last_weighted = _terms(
                products, squares, bias, tail, last, start, length, pairs,
                LAYERS, WIDTH, PAIRS, SPLITS,
            )  # fmt: skip
            tl.debug_barrier()
            kept = tail + places[:, None] * (2 * PAIRS) + pairs
            cells = (places < WINDOW - 1)[:, None] & (pairs < PAIRS)
            tl.store(kept, last_attention, cells)
            tl.store(kept + PAIRS, last_weighted, cells)


def launch_project(hidden: Sequence[Tensor], weight: Tensor) -> Projection:
    hidden = tuple(layer.contiguous() for layer in hidden)
    tokens, (layers, width, channels) = len(hidden[0]), weight.shape
    splits = SPLITS_FOR_FEW if tokens <= head.FEW_TOKENS else 1
    padded = _padded_pairs(channels)
    products = weight.new_empty(tokens, layers, splits, channels, dtype=torch.float32)
    squares = weight.new_empty(tokens, layers, splits, dtype=torch.float32)
    project_kernel[triton.cdiv(tokens, PROJECT_ROWS), layers, splits](
        hidden,
        weight,
        products,
        squares,
        tokens,
        width,
        channels,
        splits,
        2 * padded,
        PROJECT_ROWS,
        # Tiles of float32 or of many categories must still fit in shared memory.
        PROJECT_DEPTH if hidden[0].element_size() == 2 and padded <= 32 else 32,
    )
    return Projection(products, squares)


def launch_pool(
    projection: Projection, ranges: Tensor, longest: int, weights: HeadWeights, state: HeadState
) -> None:
    layers, width, channels = weights.weight.shape
    pool_kernel[len(ranges), triton.cdiv(longest, POOL_ROWS - defaults.WINDOW + 1)](
        *(part.contiguous() for part in projection),
        ranges.contiguous(),
        weights.bias,
        weights.offset,
        *state,
        layers,
        width,
        channels // 2,
        state.categories.shape[1],
        projection.squares.shape[2],
        _padded_pairs(channels),
        POOL_ROWS,
    )


def _padded_pairs(channels: int) -> int:
    return max(16, int(triton.next_power_of_2(channels // 2)))
