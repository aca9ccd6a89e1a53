"""Scores the steps of a continuous batch. It knows slots and KV blocks, and nothing else of vLLM.

The prompt head reads every token, and its state is saved at the end of each KV block under that
block's number. A request that starts from cached blocks starts from the last one's state, so
cached text is neither skipped nor read again, and the state lives exactly as long as the block.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from guard.defaults import WINDOW, Side
from guard.errors import ModelError
from guard.integrations.vllm import reports
from guard.kernels.head import HeadState, Maxima, Projection, Range, pool, project
from guard.scoring.scorer import Scorer

Array = NDArray[np.int64]
Rows = Range[Array]
_LENGTH = Range._fields.index("length")


class Steps:
    """A decode step's work on the host is a few array operations, however many rows it has."""

    def __init__(
        self,
        scorer: Scorer,
        tripped: Callable[[Maxima], Tensor],
        slots: int,
        blocks: int,
        block_size: int,
    ) -> None:
        """`blocks` is 0 if no request may start from the cache."""
        self.scorer, self._tripped = scorer, tripped
        self._size, self._saves = block_size, blocks > 0
        # Each state has the requests' slots, then one that stays empty, then any blocks'.
        self._empty, self._first_block = slots, slots + 1
        self._prompts = scorer.start("prompt", slots + 1 + blocks)
        self._responses = scorer.start("response", slots + 1)
        self._scratch = Maxima(*map(torch.empty_like, self._prompts.maxima))
        self.prompt_lengths, self.positions = np.zeros((2, slots), np.int64)
        self.blocks: list[list[int]] = [[] for _ in range(slots)]
        self._is_new = np.zeros(slots, bool)

    def add(self, slot: int, prompt_length: int, cached: int, blocks: Sequence[int]) -> None:
        """A request whose first `cached` tokens were read by those that filled the cache."""
        if cached and (cached % self._size or not self._saves or cached > prompt_length):
            raise ModelError("vLLM skipped tokens that Guard has no record of.")
        self.prompt_lengths[slot], self.positions[slot] = prompt_length, cached
        self.blocks[slot], self._is_new[slot] = list(blocks), True

    def score(
        self, slots: Array, starts: Array, lengths: Array, hidden: Sequence[Tensor], logits: Tensor
    ) -> Tensor:
        """Each row's report: of its prompt when that ends, and of its response from then on.

        Nothing here waits for the device.
        """
        rows = Range(slots, starts, lengths, self.positions[slots])
        unread = self.prompt_lengths[slots] - rows.position
        if len(new := slots[self._is_new[slots]]):
            self._copy(self._responses, new, np.full_like(new, self._empty))

        skip = np.maximum(unread, 0)
        replies = _where(Range(slots, starts + skip, lengths - skip, skip - unread), lengths > skip)
        if len(replies.slot):
            projection = self._project("response", hidden, replies)
            self._pool("response", self._responses, projection, np.array(replies).T)
        waiting = rows if self._saves else _where(rows, unread > 0)
        if len(waiting.slot):
            projection = self._project("prompt", hidden, waiting)
        while len(waiting.slot):
            waiting = self._read_prompts(waiting, projection)
        self.positions[slots] += lengths
        self._is_new[new] = False

        index = self._upload(slots)
        maxima = Maxima(*(part.index_select(0, index) for part in self._responses.maxima))
        tripped, first_token = self._tripped(maxima), maxima.categories.new_zeros(len(slots))
        if len(ended := np.flatnonzero(unread == lengths)):
            places = self._upload(ended)
            for part, prompts in zip(maxima, self._prompts.maxima, strict=True):
                part[places] = prompts[index[places]]
            first_token[places] = self.scorer.first_token(logits[places])
        return reports.pack(maxima, first_token, tripped).to("cpu", non_blocking=True)

    def _read_prompts(self, rows: Rows, projection: Projection) -> Rows:
        """Returns the rows that start from a block which another row is only now filling."""
        sources, waits = rows.slot.copy(), np.zeros(len(rows.slot), bool)
        if len(new := np.flatnonzero(self._is_new[rows.slot])):
            sources[new] = [self._saved(rows.slot[i], rows.position[i]) for i in new]
            waits = np.isin(sources, self._completed(rows))
            if waits.all():
                raise ModelError("vLLM's requests start from each other's blocks in a circle.")
            self._copy(self._prompts, rows.slot[new], sources[new])
        ready = _where(rows, ~waits) if len(new) else rows

        table, ends = np.array(ready).T, ready.position + ready.length
        crosses = (ends - 1) // self._size > ready.position // self._size
        if self._saves and crosses.any():
            self._read_in_segments([Range(*row) for row in table[crosses].tolist()], projection)
            table = table[~crosses]
        self._pool("prompt", self._prompts, projection, table)
        if self._saves:
            full = ends % self._size == 0
            slots = ready.slot[full]
            saved = list(map(self._saved, slots.tolist(), ends[full].tolist()))
            self._copy(self._prompts, np.array(saved, np.int64), slots)
        return _where(rows, waits)

    def _read_in_segments(self, rows: list[Range[int]], projection: Projection) -> None:
        """For rows that run over the end of a block: each block's tokens are pooled once."""
        segments, leads, chains = [], [], []
        for slot, start, length, position in rows:
            cuts = [0, *range(self._size - position % self._size, length, self._size), length]
            chains.append([*(self._saved(slot, position + cut) for cut in cuts[1:-1]), slot])
            for target, (first, end) in zip(chains[-1], pairwise(cuts), strict=True):
                segments.append(Range(target, start + first, end - first, position + first))
                lead = min(first, WINDOW - 1)
                leads.append(Range(target, start + first - lead, lead, position=0))
        pairs = np.array([(target, chain[-1]) for chain in chains for target in chain[:-1]])
        self._copy(self._prompts, *pairs.T)
        # The tokens just before a segment give it its tail. Their windows count for nothing.
        self._pool("prompt", self._prompts._replace(maxima=self._scratch), projection, leads)
        self._pool("prompt", self._prompts, projection, segments)
        most = max(map(len, chains))
        index = self._upload([chain + chain[-1:] * (most - len(chain)) for chain in chains])
        for part in self._prompts.maxima:
            part[index] = part[index].cummax(1).values

    def _saved(self, slot: int, position: int) -> int:
        """Where the state after a request's first `position` tokens is kept."""
        if not position:
            return self._empty
        return self._first_block + self.blocks[slot][position // self._size - 1]

    def _completed(self, rows: Rows) -> list[int]:
        """The slots of the blocks that these rows fill to their end."""
        size, ends = self._size, rows.position + rows.length
        crossing = np.flatnonzero(ends // size > rows.position // size) if self._saves else ()
        return [
            self._saved(rows.slot[i], end)
            for i in crossing
            for end in range((rows.position[i] // size + 1) * size, ends[i] + 1, size)
        ]

    def _project(self, side: Side, hidden: Sequence[Tensor], rows: Rows) -> Projection:
        end = int((rows.start + rows.length).max())
        return project([layer[:end] for layer in hidden], self.scorer.weights(side).weight)

    def _pool(self, side: Side, state: HeadState, projection: Projection, ranges: Any) -> None:
        if len(table := np.ascontiguousarray(ranges, np.int64)):
            longest = max(int(table[:, _LENGTH].max()), 1)
            pool(projection, self._upload(table), longest, self.scorer.weights(side), state)

    def _copy(self, state: HeadState, targets: Array, sources: Array) -> None:
        if len(targets):
            to, origin = self._upload([targets, sources]).unbind()
            for part in state.tensors:
                part.index_copy_(0, to, part.index_select(0, origin))

    def _upload(self, values: Any) -> Tensor:
        tensor, device = torch.from_numpy(np.asarray(values, np.int64)), self.scorer.device
        return (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
        )


def _where(rows: Rows, chosen: NDArray[np.bool_]) -> Rows:
    return rows if chosen.all() else Range(*(column[chosen] for column in rows))
