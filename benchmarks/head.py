"""The head kernel beside eager PyTorch with its GCN, `torch.compile`, and a copy of its input."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from benchmarks.exact import DEVICE, ragged
from benchmarks.models import ON_GPU, random_head
from benchmarks.timing import Result, compare, device_ms, kernel_repeats
from guard.kernels.head import HeadState, HeadWeights, head, reference

BATCHES = {
    "1 token": [1],
    "32 x 1 token": [1] * 32,
    "2,048 tokens, ragged": [1100, 500, 300, 100, 41, 7],
}
if ON_GPU:
    BATCHES |= {
        "32,768 tokens, ragged": list(range(16, 2048, 32))[:32] * 2,
        "32,768 tokens": [32_768],
    }
WIDTHS = (960, 4096) if ON_GPU else (960,)


def unfolded(
    gcn: Sequence[Tensor],
    hidden: Sequence[Tensor],
    ranges: Tensor,
    longest: int,
    weights: HeadWeights,
    state: HeadState,
) -> None:
    graph, embeddings, first, second = gcn
    classifiers = (graph @ torch.relu(graph @ embeddings @ first) @ second).T
    weight = weights.weight.float()
    weight[..., 24:39] = classifiers.unflatten(0, (len(hidden), -1))
    reference(hidden, ranges, longest, weights._replace(weight=weight), state)


def run() -> Iterator[Result]:
    for width, name in product(WIDTHS, BATCHES):
        yield from measure(width, name)


def measure(
    width: int, name: str, dtype: torch.dtype = torch.bfloat16, **compiling: str
) -> list[Result]:
    torch.compiler.reset()
    lengths = BATCHES[name]
    stacked = torch.randn(4, sum(lengths), width, device=DEVICE, dtype=dtype)
    weights = random_head(width, DEVICE)
    if not ON_GPU:  # As the scorer holds them there.
        weights = weights._replace(weight=weights.weight.float())
    state, ranges = (
        HeadState.empty(len(lengths) + 1, weights),
        torch.tensor(ragged(lengths), device=DEVICE),
    )
    inputs = (stacked.unbind(), ranges, max(lengths), weights, state)
    sizes = [(15, 15), (15, 4 * width), (4 * width, 256), (256, 4 * width)]
    gcn = [torch.randn(size, device=DEVICE) / size[0] for size in sizes]
    peers = {
        "eager, with the GCN": partial(unfolded, gcn, *inputs),
        "torch.compile": partial(torch.compile(reference, dynamic=False, **compiling), *inputs),
    }
    if sum(lengths) == 32_768:
        peers["copy, equal traffic"] = partial(torch.empty_like(stacked[:2]).copy_, stacked[:2])
    what = f"Head, width {width:,}, {name}"
    return compare(what, partial(head, *inputs), peers, kernel_repeats(), device_ms)
