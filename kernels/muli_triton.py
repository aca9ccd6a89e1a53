"""MULI in Triton. The logits are read once, a block a program, so one row can fill a GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from guard.kernels.muli import MuliWeights
from guard.kernels.tiles import TILES, Tiles


@triton.jit
def _logsumexp(x):
    top = tl.max(x, 0)
    shift = tl.where(top == float("-inf"), 0.0, top)
    return shift + tl.log(tl.sum(tl.exp(x - shift), 0))


@triton.jit
def _top_and_rest(x):
    """The largest entry, and the log-sum-exp of all others."""
    top, place = tl.max(x, 0, return_indices=True)
    rest = _logsumexp(tl.where(tl.arange(0, x.shape[0]) == place, float("-inf"), x))
    return top, rest


@triton.jit
def _logaddexp(a, b):
    top = tl.maximum(a, b)
    shift = tl.where(top == float("-inf"), 0.0, top)
    return shift + tl.log(tl.exp(a - shift) + tl.exp(b - shift))


@triton.jit
def scan_kernel(logits, partial, stride, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * stride + columns, columns < VOCABULARY, float("-inf"))
    x = x.to(tl.float32)
    # A maximum skips NaN. As infinity it reaches the score, which Guard then refuses.
    top, rest = _top_and_rest(tl.where(x == x, x, float("inf")))
    out = partial + (row * tl.num_programs(1) + block) * 2
    tl.store(out, top)
    tl.store(out + 1, rest)


@triton.jit
def score_kernel(
    logits,
    partial,
    index,
    weight,
    bias,
    scores,
    stride,
    BLOCKS: tl.constexpr,
    NONZERO: tl.constexpr,
    BLOCKS_PADDED: tl.constexpr,
    NONZERO_PADDED: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.arange(0, BLOCKS_PADDED)
    pairs = partial + (row * BLOCKS + blocks) * 2
    top, other_tops = _top_and_rest(tl.load(pairs, blocks < BLOCKS, float("-inf")))
    rest = _logaddexp(other_tops, _logsumexp(tl.load(pairs + 1, blocks < BLOCKS, float("-inf"))))

    terms = tl.arange(0, NONZERO_PADDED)
    used = terms < NONZERO
    chosen = tl.load(logits + row * stride + tl.load(index + terms, used, 0)).to(tl.float32)
    log_p = chosen - _logaddexp(top, rest)
    odds = tl.where(chosen == top, top - rest, log_p - tl.log(1.0 - tl.exp(log_p)))
    products = tl.where(used, odds * tl.load(weight + terms, used, 0.0), 0.0)
    tl.store(scores + row, tl.sum(products, 0) + tl.load(bias) + 0.0 * top)


def launch(logits: Tensor, weights: MuliWeights, tiles: Tiles = TILES) -> Tensor:
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    (rows, vocabulary), nonzero = logits.shape, len(weights.index)
    blocks = triton.cdiv(vocabulary, tiles.scan_block)
    partial = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    scores = logits.new_empty(rows, dtype=torch.float32)
    scan_kernel[rows, blocks](
        logits, partial, logits.stride(0), vocabulary, tiles.scan_block, num_warps=tiles.scan_warps
    )
    score_kernel[(rows,)](
        logits,
        partial,
        *weights,
        scores,
        logits.stride(0),
        blocks,
        nonzero,
        triton.next_power_of_2(blocks),
        triton.next_power_of_2(max(nonzero, 1)),
    )
    return scores
