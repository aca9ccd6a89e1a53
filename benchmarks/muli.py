"""The MULI kernel beside the paper's formula, `torch.compile`, and a copy of its input."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from benchmarks.exact import DEVICE
from benchmarks.models import ON_GPU, random_muli
from benchmarks.timing import Result, compare, device_ms, kernel_repeats
from guard.kernels.muli import muli, reference

SHAPES = (
    list(product((49_152, 128_256, 262_144), (1, 32, 256, 2048)))
    if ON_GPU
    else [(49_152, 1), (49_152, 32)]
)


def as_published(logits: Tensor, mean: Tensor, deviation: Tensor, weight: Tensor) -> Tensor:
    p = logits.float().softmax(-1)
    return ((p.log() - (1 - p).log() - mean) / deviation) @ weight


def run() -> Iterator[Result]:
    for vocabulary, rows in SHAPES:
        yield from measure(vocabulary, rows)


def measure(vocabulary: int, rows: int, **compiling: str) -> list[Result]:
    torch.compiler.reset()
    logits = torch.randn(rows, vocabulary, device=DEVICE, dtype=torch.bfloat16)
    weights, dense = random_muli(vocabulary, DEVICE), torch.rand(3, vocabulary, device=DEVICE)
    compiled = torch.compile(reference, dynamic=False, **compiling)
    peers = {
        "eager, as published": partial(as_published, logits, *dense),
        "torch.compile": partial(compiled, logits, weights),
    }
    if ON_GPU and rows == 2048:
        # A copy reads and writes, so half of the input moves as many bytes as the kernel reads.
        half = logits[: rows // 2]
        peers["copy, equal traffic"] = partial(torch.empty_like(half).copy_, half)
    ours = partial(muli, logits, weights, vocabulary)
    return compare(f"MULI, {rows} x {vocabulary:,}", ours, peers, kernel_repeats(), device_ms)
