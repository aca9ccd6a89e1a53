"""Times the kernels' tile settings, and prints the fastest that match float64.

Put them in `kernels/tiles.py`. With --toy, it rehearses on a CPU, in Triton's interpreter.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, product

import torch
import typer
from torch import Tensor

from benchmarks import exact
from benchmarks.gpu import SECONDS, choose_device
from benchmarks.timing import device_ms
from guard.kernels import head_triton, muli_triton
from guard.kernels.head import HeadState, HeadWeights
from guard.kernels.tiles import TILES, Tiles

# Settings that work on each other are swept together, and each group starts from the best so far.
GROUPS = [
    {"scan_block": (2048, 4096, 8192, 16384), "scan_warps": (4, 8, 16)},
    {"splits": (4, 8, 16, 32)},
    {"pool_rows": (32, 64), "pool_warps": (4, 8)},
    {
        "project_rows": (16, 32, 64),
        "project_depth": (64, 128, 256),
        "project_warps": (4, 8),
        "project_stages": (1, 3, 4),
    },
]


def advance(
    tiles: Tiles,
    hidden: Sequence[Tensor],
    ranges: Tensor,
    longest: int,
    weights: HeadWeights,
    state: HeadState,
) -> None:
    projection = head_triton.launch_project(hidden, weights.weight, tiles)
    head_triton.launch_pool(projection, ranges, longest, weights, state, tiles)


def head_times(tiles: Tiles, toy: bool) -> list[float]:
    shape = (2, 40, 24, 15, torch.float16) if toy else (4, 4096, 24, 15, torch.bfloat16)
    times = []
    for lengths in [[1], [20]] if toy else [[1], [4] * 32, [256], [1100, 500, 448], [32_768]]:
        for _ in range(2):
            exact.check_ragged(partial(advance, tiles), lengths, *shape)
        hidden, weights = exact.head_case(sum(lengths), *shape)
        ranges = torch.tensor(exact.ragged(lengths), device=exact.DEVICE)
        state = HeadState.empty(len(lengths) + 1, weights)
        times.append(
            device_ms(partial(advance, tiles, hidden, ranges, max(lengths), weights, state))
        )
    return times


def muli_times(tiles: Tiles, toy: bool) -> list[float]:
    times = []
    for rows in [1] if toy else [1, 32, 256, 2048]:
        logits, weights = exact.muli_case(rows, 5000 if toy else 128_256, 8, torch.bfloat16)
        launch = partial(muli_triton.launch, logits, weights, tiles)
        for _ in range(2):
            exact.assert_muli(launch(), logits, weights)
        times.append(device_ms(launch))
    return times


def main(toy: bool = False, seconds: float = SECONDS) -> None:
    choose_device(toy)
    best, deadline = TILES, time.monotonic() + seconds
    for group in GROUPS:
        measure: Callable[[Tiles, bool], list[float]] = (
            muli_times if "scan_block" in group else head_times
        )
        others = (
            best._replace(**dict(zip(group, values, strict=True)))
            for values in product(*group.values())
        )
        found = {}
        for tiles in islice(dict.fromkeys([best, *others]), 2 if toy else None):
            if time.monotonic() > deadline:
                print("Out of time, so some settings were not tried.")
                break
            setting = ", ".join(f"{name}={getattr(tiles, name)}" for name in group)
            try:
                times = measure(tiles, toy)
            except Exception as error:  # A wrong result, or more shared memory than there is.
                print(f"{setting}: {type(error).__name__}", flush=True)
                continue
            found[tiles] = statistics.geometric_mean(times)
            print(f"{setting}: {', '.join(f'{1e3 * ms:,.1f}' for ms in times)} us", flush=True)
        if not found and time.monotonic() < deadline:
            raise SystemExit(f"No setting of {', '.join(group)} matches float64.")
        best = min(found, key=found.__getitem__, default=best)
    print(f"Best: {best}")


if __name__ == "__main__":
    typer.run(main)
