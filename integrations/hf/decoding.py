"""Scores the replies of one call of `generate`, from the passes that sample them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guard.defaults import Side
from guard.errors import ModelError
from guard.integrations.hf.prefill import Pass
from guard.kernels.head import HeadState, Maxima, Range
from guard.scoring.scorer import Score, Scorer

STRIDE = 4
"""Sampled tokens are scored this many at a time, which costs about as much as scoring one."""
UNSTREAMED_TOKENS = 16
"""Where no stream waits for the scores, a small batch gathers this many tokens over its rows."""


class History(NamedTuple):
    """The prompt head, reading the replies too, for a next call with the same cache."""

    state: HeadState
    lengths: Tensor  # [rows], of the prompts


class Decoding:
    """`step` after each sampled token, and `observe` the pass that then reads it.

    Scoring therefore runs behind, and nothing but `scores` waits for the device.
    """

    def __init__(
        self,
        scorer: Scorer,
        refused: list[bool],
        tripped: Callable[[Maxima], Tensor] | None,
        is_awaited: bool,
        history: History | None,
    ) -> None:
        self._scorer, self._tripped, self.history = scorer, tripped, history
        self._state = scorer.start("response", len(refused))
        self.stopped = torch.tensor(refused, device=scorer.device)
        self.lengths = torch.zeros_like(self.stopped, dtype=torch.long)
        """How many of each row's sampled tokens are part of its response."""
        self.sampled = self._scored = 0
        self._stride = STRIDE if is_awaited else max(STRIDE, UNSTREAMED_TOKENS // len(refused))
        self._unscored: list[Tensor] = []  # tokens x [layers, rows, width]

    def observe(self, run: Pass) -> Any:
        rows, hidden = len(self.stopped), []

        def take_last(layer: Tensor) -> None:
            # Without a cache, every pass reads the whole sequence.
            hidden.append(layer if len(layer) == rows else layer.unflatten(0, (rows, -1))[:, -1])

        output = run(take_last)
        self._unscored.append(torch.stack(hidden))  # A copy: a CUDA graph reuses its outputs.
        return output

    def step(self, live: Tensor) -> Tensor:
        """Returns the rows to stop. In the `live` rows, the new token is part of the response.

        A finished row stays finished.
        """
        if self._scored + len(self._unscored) < self.sampled:
            raise ModelError("This model decodes in a way of its own, unseen by Guard.")
        if len(self._unscored) == self._stride:
            self.catch_up()
        self.sampled += 1
        self.lengths += live.to(self.lengths.device) & ~self.stopped
        return self.stopped

    def catch_up(self) -> None:
        first, count = self._scored, len(self._unscored)
        if not count:
            return
        hidden = torch.stack(self._unscored, 2).flatten(1, 2).unbind()
        self._unscored, self._scored = [], first + count
        slots = torch.arange(len(self.stopped), device=self.stopped.device)

        def advance(side: Side, state: HeadState, lengths: Tensor, positions: Tensor) -> None:
            ranges = torch.stack(Range(slots, slots * count, lengths, positions), 1)
            self._scorer.update(side, state, hidden, ranges, count)

        lengths = (self.lengths - first).clamp(0, count)
        advance("response", self._state, lengths, torch.full_like(lengths, first))
        if self._tripped is not None:
            self.stopped = self.stopped | self._tripped(self._state.maxima)
        if self.history is not None:
            everything = torch.full_like(lengths, count)
            advance("prompt", self.history.state, everything, self.history.lengths + first)

    def scores(self) -> list[Score]:
        self.catch_up()
        return self._scorer.finish("response", self._state.maxima)
