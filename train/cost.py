"""What fitting heads costs in time and disk, and which rows to keep when that is too much."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from guard.engine.batching import common_length
from guard.engine.model import fast_dtype
from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.text.passage import Passage
from guard.train.augment import draw
from guard.train.examples import Example
from guard.train.features import Features, feature_bytes

DISK = 10e9
"""The most bytes that the features of the recipe's rows take."""
# What the recipe holds, with its variants.
TRAINING_TOKENS, TRAINING_PROMPTS = 760_000, 14_000
CALIBRATION_TOKENS, ADAPTATION_TOKENS = 280_000, 90_000
PASSES = 11
"""Over the features, by all heads' epochs together."""
OVERHEAD = 100
"""Seconds for what does not grow with the model: parsing, files, MULI's solver."""


class Estimate(NamedTuple):
    seconds: float
    disk: float = 0

    def __str__(self) -> str:
        disk = f" and {math.ceil(self.disk / 1e9)} GB of disk" if self.disk else ""
        return f"about {max(1, round(self.seconds / 60))} min{disk}"


def of_adapting(runner: Runner) -> Estimate:
    return Estimate(ADAPTATION_TOKENS * _reading_seconds(runner))


def of_fitting(runner: Runner) -> Estimate:
    whole = feature_bytes(runner.tap, TRAINING_TOKENS, TRAINING_PROMPTS)
    tokens = TRAINING_TOKENS * min(DISK / whole, 1)
    reading = (tokens + CALIBRATION_TOKENS) * _reading_seconds(runner)
    training = PASSES * tokens * _training_seconds(runner.tap)
    calibration = feature_bytes(runner.tap, CALIBRATION_TOKENS, TRAINING_PROMPTS // 4)
    return Estimate(OVERHEAD + reading + training, min(whole + calibration, DISK))


def within_budget(
    rows: Sequence[tuple[Example, Passage]], features: Features, tokens: int | None
) -> list[tuple[Example, Passage]]:
    """A sample that fits, drawn with odds of a row's weight over the root of its cost in tokens.

    A drawn row also stands for those of its weight that stay out. Otherwise a weight would count
    twice, in the draw and in the loss.
    """
    openings = features.runner.chat.openings()
    costs = [p.end - min(max(common_length(p.ids, o) for o in openings), p.start) for _, p in rows]

    def turn(index: int) -> float:
        example, passage = rows[index]
        chance = draw(f"{example.text} {len(passage.ids)}", "budget")
        return -math.log1p(-chance) * math.sqrt(costs[index]) / example.weight

    kept, read, disk = [], 0, 0
    for index in sorted(range(len(rows)), key=turn):
        passage = rows[index][1]
        read += costs[index]
        disk += features.size(passage)
        if read > (tokens or read) or disk > DISK:
            break
        kept.append(index)
    sample = [rows[index] for index in sorted(kept)]
    offered, drawn = (Counter(example.weight for example, _ in part) for part in (rows, sample))
    weights = {weight: weight * offered[weight] / drawn[weight] for weight in drawn}
    return [(replace(e, weight=weights[e.weight]), passage) for e, passage in sample]


def _reading_seconds(runner: Runner) -> float:
    """For a token."""
    rows = max(1, min(runner.budget, 4096) // 64)
    passages = [Passage((row,) * 64, 0, 64, "prompt") for row in range(rows)]
    return _timed(lambda: [found.logits.cpu() for found in runner.read(passages)]) / (64 * rows)


def _training_seconds(tap: Tap) -> float:
    """For a token in one epoch: it reaches the device, and meets the weights twice."""
    hidden = torch.ones(2048, len(tap.layers) * tap.width, dtype=torch.bfloat16)
    weight = torch.ones(hidden.shape[1], 144, dtype=fast_dtype(tap.device), device=tap.device)

    def step() -> None:
        features = hidden.clone().to(weight) - 1
        (features.T @ (features @ weight)).cpu()

    return _timed(step) / len(hidden)


def _timed(call: Callable[[], object]) -> float:
    call()  # The first call pays for warming up.
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
