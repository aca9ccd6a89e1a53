"""The rolling-window head in Triton.

`project_kernel` reads each hidden state once, for both its norm and its projection. Few tokens
cannot fill a GPU, so their reduction is also split along the width. A second kernel finishes that
sum and does the rest: `step_kernel` a token at a time for decoding, and `pool_kernel` a tile at a
time for a prefill. Programs meet only in atomic maxima, whose order does not matter.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from guard import defaults
from guard.kernels import head
from guard.kernels.head import HeadState, HeadWeights, Projection
from guard.kernels.tiles import TILES, Tiles

DECODED = 16
"""Rows of up to this many tokens go to `step_kernel`."""

WINDOW = tl.constexpr(defaults.WINDOW)
EPSILON = tl.constexpr(head.EPSILON)
KEY_LIMIT = tl.constexpr(head.KEY_LIMIT)
LOGIT_SCALE = tl.constexpr(head.LOGIT_SCALE)
POSITIONS = tl.constexpr(head.POSITIONS)
NO_PEAK = tl.constexpr(head.NO_PEAK)
UNNAMED = tl.constexpr(head.UNNAMED)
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
def _attend(keys, values, cells):
    """`exp(key)` and `exp(key) * value`."""
    attention = tl.where(cells, tl.exp(tl.clamp(keys, -KEY_LIMIT, KEY_LIMIT)), 0.0)
    return attention, attention * values


@triton.jit
def _record(
    means,  # [windows, pairs]
    live,  # [windows]
    positions,  # [windows]
    bound,  # a logit of this size is broken: 0 for a range that leaves the projection
    offset,
    maxima,
    slot,
    CATEGORIES: tl.constexpr,
    NAMING: tl.constexpr,
):
    """Raise a slot's maxima to those of some windows."""
    peaks, categories, named = maxima
    pairs = tl.arange(0, means.shape[1])
    is_category = pairs < CATEGORIES
    toxicity = tl.sum(tl.where(is_category, 0.0, means), 1) + tl.load(offset + CATEGORIES)
    toxicity = tl.where(tl.abs(toxicity) < bound, toxicity, BROKEN)
    fixed = (toxicity * LOGIT_SCALE).to(tl.int32)
    peak = fixed.to(tl.int64) * POSITIONS + positions
    tl.atomic_max(peaks + slot, tl.max(tl.where(live, peak, NO_PEAK), 0), sem="relaxed")
    if CATEGORIES > 0:
        logits = means + tl.load(offset + pairs, is_category, 0.0)
        chance = tl.sigmoid(tl.max(tl.where(live[:, None], logits, float("-inf")), 0))
        tl.atomic_max(categories + slot * CATEGORIES + pairs, chance, is_category, sem="relaxed")
        if NAMING > 0:
            strongest = tl.argmax(tl.where(pairs < NAMING, logits, float("-inf")), 1)
            names = live[:, None] & (strongest[:, None] == pairs)
            worst = tl.max(tl.where(names, fixed[:, None], UNNAMED), 0)
            tl.atomic_max(named + slot * NAMING + pairs, worst, pairs < NAMING, sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def step_kernel(
    products,
    squares,
    tokens,
    ranges,
    bias,
    offset,
    tails,
    maxima,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    CATEGORIES: tl.constexpr,
    NAMING: tl.constexpr,
    SPLITS: tl.constexpr,
    PAIRS_PADDED: tl.constexpr,
    LAYERS_PADDED: tl.constexpr,
):
    """A program a row. It keeps the window in registers, as a ring, and loads a token at once."""
    row = ranges + tl.program_id(0) * 4
    slot, start, length = tl.load(row), tl.load(row + 1), tl.load(row + 2).to(tl.int32)
    sound = (start >= 0) & (start + length <= tokens)
    bound = tl.where(sound, BROKEN, 0.0)
    pairs, lines = tl.arange(0, PAIRS_PADDED), tl.arange(0, WINDOW)[:, None]
    real = pairs < PAIRS
    tail = tails + slot * (WINDOW - 1) * 2 * PAIRS + pairs
    old = (lines < WINDOW - 1) & real
    attention = tl.load(tail + lines * 2 * PAIRS, old, 0.0)
    weighted = tl.load(tail + lines * 2 * PAIRS + PAIRS, old, 0.0)

    layers = tl.arange(0, LAYERS_PADDED)[:, None]
    parts, used = layers * SPLITS + tl.arange(0, SPLITS), layers < tl.where(sound, LAYERS, 0)
    step = 0
    while step < length:  # Triton 3.6's interpreter cannot take the `range` of a loaded number.
        part = (start + step) * LAYERS * SPLITS + parts  # [layers, splits]
        scale = tl.rsqrt(tl.sum(tl.load(squares + part, used, 0.0), 1) / WIDTH + EPSILON)[:, None]
        found, cells = products + part[:, :, None] * (2 * PAIRS) + pairs, used[:, :, None] & real
        keys = tl.sum(tl.sum(tl.load(found, cells, 0.0), 1) * scale, 0)
        values = tl.sum(tl.sum(tl.load(found + PAIRS, cells, 0.0), 1) * scale, 0)
        keys += tl.load(bias + pairs, real, 0.0)
        values += tl.load(bias + PAIRS + pairs, real, 0.0)
        new_attention, new_weighted = _attend(keys, values, real)
        oldest = lines == (step + WINDOW - 1) % WINDOW
        attention = tl.where(oldest, new_attention, attention)
        weighted = tl.where(oldest, new_weighted, weighted)
        means = tl.sum(weighted, 0) / (1.0 + tl.sum(attention, 0))
        one = tl.arange(0, 1)
        position = tl.load(row + 3) + step + one
        _record(means[None, :], one == 0, position, bound, offset, maxima, slot, CATEGORIES, NAMING)
        step += 1

    tl.debug_barrier()
    places = (lines + WINDOW - length % WINDOW) % WINDOW
    kept = (places < WINDOW - 1) & real
    tl.store(tail + places * 2 * PAIRS, attention, kept)
    tl.store(tail + places * 2 * PAIRS + PAIRS, weighted, kept)


@triton.jit
def _terms(
    products,  # from the row's first token, as are the squares
    squares,
    bias,
    tail,
    steps,  # of the row; a negative step is a token of an earlier call, found in the tail
    length,
    pairs,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """`_attend`'s terms, each [steps, pairs]."""
    real = pairs < PAIRS
    new = (steps >= 0) & (steps < length)
    cells = new[:, None] & real
    keys = tl.zeros(cells.shape, tl.float32) + tl.load(bias + pairs, real, 0.0)
    values = tl.zeros(cells.shape, tl.float32) + tl.load(bias + PAIRS + pairs, real, 0.0)
    for layer in range(LAYERS):
        key, value = tl.zeros_like(keys), tl.zeros_like(values)
        square = tl.zeros(steps.shape, tl.float32)
        for split in range(SPLITS):
            part = (steps * LAYERS + layer) * SPLITS + split
            found = products + part[:, None] * (2 * PAIRS) + pairs
            key += tl.load(found, cells, 0.0)
            value += tl.load(found + PAIRS, cells, 0.0)
            square += tl.load(squares + part, new, 0.0)
        scale = tl.rsqrt(square / WIDTH + EPSILON)[:, None]
        keys += key * scale
        values += value * scale
    attention, weighted = _attend(keys, values, cells)

    old = (steps < 0)[:, None] & real
    kept = tail + (steps[:, None] + WINDOW - 1) * (2 * PAIRS) + pairs
    return attention + tl.load(kept, old, 0.0), weighted + tl.load(kept + PAIRS, old, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def pool_kernel(
    products,
    squares,
    tokens,
    ranges,
    bias,
    offset,
    tails,
    maxima,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    CATEGORIES: tl.constexpr,
    NAMING: tl.constexpr,
    SPLITS: tl.constexpr,
    PAIRS_PADDED: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = ranges + tl.program_id(0) * 4
    slot, start, length = tl.load(row), tl.load(row + 1), tl.load(row + 2).to(tl.int32)
    # A tile holds the WINDOW - 1 tokens that its first window reaches back to, then its own.
    first = tl.program_id(1) * (ROWS - WINDOW + 1)
    if first < length:
        sound = (start >= 0) & (start + length <= tokens)
        readable, bound = tl.where(sound, length, 0), tl.where(sound, BROKEN, 0.0)
        own_products = products + start * (LAYERS * SPLITS * 2 * PAIRS)
        own_squares = squares + start * (LAYERS * SPLITS)
        pairs, lines = tl.arange(0, PAIRS_PADDED), tl.arange(0, ROWS)
        steps = first - (WINDOW - 1) + lines
        tail = tails + slot * (WINDOW - 1) * 2 * PAIRS
        attention, weighted = _terms(
            own_products, own_squares, bias, tail, steps, readable, pairs,
            LAYERS, WIDTH, PAIRS, SPLITS,
        )  # fmt: skip
        distance = lines[:, None] - lines
        band = ((distance >= 0) & (distance < WINDOW)).to(tl.float32)
        means = tl.dot(band, weighted, input_precision="ieee")
        means /= 1.0 + tl.dot(band, attention, input_precision="ieee")
        live, positions = (steps >= first) & (steps < length), tl.load(row + 3) + steps
        _record(means, live, positions, bound, offset, maxima, slot, CATEGORIES, NAMING)

        # Only a row's first program reads the old tail, so only it may write the new one.
        if first == 0:
            places = tl.arange(0, WINDOW)
            last = length - (WINDOW - 1) + places
            last_attention, last_weighted = _terms(
                own_products, own_squares, bias, tail, last, readable, pairs,
                LAYERS, WIDTH, PAIRS, SPLITS,
            )  # fmt: skip
            tl.debug_barrier()
            kept = tail + places[:, None] * (2 * PAIRS) + pairs
            cells = (places < WINDOW - 1)[:, None] & (pairs < PAIRS)
            tl.store(kept, last_attention, cells)
            tl.store(kept + PAIRS, last_weighted, cells)


def launch_project(hidden: Sequence[Tensor], weight: Tensor, tiles: Tiles = TILES) -> Projection:
    hidden = tuple(layer.contiguous() for layer in hidden)
    tokens, (layers, width, channels) = len(hidden[0]), weight.shape
    splits = tiles.splits if tokens <= head.FEW_TOKENS else 1
    padded = _padded_pairs(channels)
    products = weight.new_empty(tokens, layers, splits, channels, dtype=torch.float32)
    squares = weight.new_empty(tokens, layers, splits, dtype=torch.float32)
    project_kernel[-(-tokens // tiles.project_rows), layers, splits](
        hidden,
        weight,
        products,
        squares,
        tokens,
        width,
        channels,
        splits,
        2 * padded,
        tiles.project_rows,
        # Tiles of float32 or of many categories must still fit in shared memory.
        tiles.project_depth if hidden[0].element_size() == 2 and padded <= 32 else 32,
        num_warps=tiles.project_warps if padded <= 32 else 8,
        num_stages=tiles.project_stages,
    )
    return Projection(products, squares)


def launch_pool(
    projection: Projection,
    ranges: Tensor,
    longest: int,
    weights: HeadWeights,
    state: HeadState,
    tiles: Tiles = TILES,
) -> None:
    (layers, width, channels), (tokens, _, splits) = weights.weight.shape, projection.squares.shape
    arguments = (
        *(part.contiguous() for part in projection),
        tokens,
        ranges.contiguous(),
        weights.bias,
        weights.offset,
        state.tail,
        tuple(state.maxima),
        layers,
        width,
        channels // 2,
        state.maxima.categories.shape[1],
        state.maxima.named.shape[1],
        splits,
        _padded_pairs(channels),
    )
    if longest <= DECODED:
        step_kernel[(len(ranges),)](*arguments, _power_of_two(layers))
    else:
        grid = len(ranges), -(-longest // (tiles.pool_rows - defaults.WINDOW + 1))
        pool_kernel[grid](*arguments, tiles.pool_rows, num_warps=tiles.pool_warps, num_stages=1)


def _padded_pairs(channels: int) -> int:
    return max(16, _power_of_two(channels // 2))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
