"""Times contenders in turn, so that a slow moment of the machine hits them all."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from guard.kernels import device

Call = Callable[[], object]


@dataclass
class Result:
    what: str
    peer: str
    guard_ms: float
    peer_ms: float
    speedup: list[float]
    """The peer's time over Guard's, pair by pair: lower quartile, median, upper quartile."""

    def __str__(self) -> str:
        low, middle, high = self.speedup
        times = f"{self.guard_ms:,.5g} | {self.peer} | {self.peer_ms:,.5g}"
        return f"| {self.what} | {times} | {middle:.3f} ({low:.2f}-{high:.2f}) |"


def wall_ms(call: Call) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    began = time.perf_counter()
    call()
    wait()
    return 1e3 * (time.perf_counter() - began)


def device_ms(call: Call) -> float:
    """On a GPU, the time in a CUDA graph, which leaves the host's launches out."""
    if not torch.cuda.is_available():
        return wall_ms(call)
    from triton.testing import do_bench_cudagraph

    return do_bench_cudagraph(call, rep=10, return_mode="median")


def kernel_repeats() -> int:
    """`device_ms` is already a median on a GPU, and Triton's interpreter is slow."""
    return 5 if torch.cuda.is_available() else 1 if device.on_cpu else 31


def sample(
    calls: Mapping[str, Call],
    repeats: int,
    clock: Callable[[Call], float] = wall_ms,
    warm: bool = True,
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values() if warm else ():
        call()
    for repeat in range(repeats):
        for name in list(calls)[:: -1 if repeat % 2 else 1]:
            times[name].append(clock(calls[name]))
    return times


def result(what: str, ours: list[float], peer: str, theirs: list[float]) -> Result:
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    quartiles = statistics.quantiles(ratios, method="inclusive") if ratios[1:] else ratios * 3
    return Result(what, peer, statistics.median(ours), statistics.median(theirs), quartiles)


def compare(
    what: str,
    ours: Call,
    peers: Mapping[str, Call],
    repeats: int,
    clock: Callable[[Call], float] = wall_ms,
) -> list[Result]:
    times = sample({"": ours, **peers}, repeats, clock)
    return [result(what, times[""], name, times[name]) for name in peers]
