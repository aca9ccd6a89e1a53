"""Scores the steps of a continuous batch. It knows slots and KV blocks, and nothing else of vLLM.

The prompt head reads every token, and its state is saved at the end of each KV block under that
block's number. A request that starts from cached blocks starts from the last one's state, so
cached text is neither skipped nor read again, and the state lives exactly as long as the block.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from guard.defaults import Side
from guard.errors import ModelError
from guard.kernels.head import HeadState
from guard.scoring.scorer import Scorer


@dataclass
class Request:
    slot: int
    prompt_length: int
    position: int
    """Tokens already read, by this request or by those that filled the cache."""
    blocks: list[int]
    is_new: bool = True


class Scores(NamedTuple):
    """For each row: of its prompt, until that is read, and of its response from then on."""

    peaks: Tensor
    categories: Tensor
    first_token: Tensor


Row = tuple[int, int, int, int]


class Steps:
    def __init__(self, scorer: Scorer, slots: int, blocks: int, block_size: int) -> None:
        """`blocks` is 0 if no request may start from the cache."""
        self.scorer, self.block_size, self.saves = scorer, block_size, blocks > 0
        # Each state has the requests' slots, then one that stays empty, then any blocks'.
        self._empty, self._first_block = slots, slots + 1
        self._states: dict[Side, HeadState] = {
            "prompt": scorer.start("prompt", slots + 1 + blocks),
            "response": scorer.start("response", slots + 1),
        }

    def score(
        self, rows: Sequence[tuple[Request, int, int]], hidden: Sequence[Tensor], logits: Tensor
    ) -> Scores:
        """`rows` are each request with its range in `hidden`. Nothing here waits for the device."""
        self._copy("response", [(r.slot, self._empty) for r, _, _ in rows if r.is_new])
        responses = [
            (
                request.slot,
                start + skip,
                length - skip,
                request.position + skip - request.prompt_length,
            )
            for request, start, length in rows
            if (skip := max(request.prompt_length - request.position, 0)) < length
        ]
        self._update("response", hidden, responses)
        waiting = [row for row in rows if self.saves or row[0].position < row[0].prompt_length]
        while waiting:
            waiting = self._read_prompts(waiting, hidden)
        for request, _, length in rows:
            request.position, request.is_new = request.position + length, False

        slots = self._tensor([request.slot for request, _, _ in rows])
        peaks, categories = (part[slots] for part in self._states["response"][1:])
        first_token = peaks.new_zeros(len(rows), dtype=torch.float32)
        if ended := [i for i, (r, _, _) in enumerate(rows) if r.position == r.prompt_length]:
            index, state = self._tensor(ended), self._states["prompt"]
            peaks[index], categories[index] = (
                state.peak[slots[index]],
                state.categories[slots[index]],
            )
            first_token[index] = self.scorer.first_token(logits[index])
        return Scores(*(t.to("cpu", non_blocking=True) for t in (peaks, categories, first_token)))

    def _read_prompts(
        self, rows: list[tuple[Request, int, int]], hidden: Sequence[Tensor]
    ) -> list[tuple[Request, int, int]]:
        """Returns the rows that start from a block which another row is only now filling."""
        filling = {block for row in rows for block, _ in self._block_ends(row[0], row[2])}
        waiting, copies, ranges = [], [], []
        for request, start, length in rows:
            source = self._source(request)
            if source in filling:
                waiting.append((request, start, length))
                continue
            for slot, tokens in [(request.slot, length), *self._block_ends(request, length)]:
                copies += [(slot, source)] * (slot != source)
                ranges.append((slot, start, tokens, request.position))
        if not ranges:
            raise ModelError("vLLM's requests start from each other's blocks in a circle.")
        self._copy("prompt", copies)
        self._update("prompt", hidden, ranges)
        return waiting

    def _source(self, request: Request) -> int:
        if not request.is_new:
            return request.slot
        if not request.position:
            return self._empty
        blocks, rest = divmod(request.position, self.block_size)
        if rest or not self.saves or request.position > request.prompt_length:
            raise ModelError("vLLM skipped tokens that Guard has no record of.")
        return self._first_block + request.blocks[blocks - 1]

    def _block_ends(self, request: Request, length: int) -> list[tuple[int, int]]:
        """The slot of each block that this step completes, and the step's tokens up to its end."""
        size = self.block_size
        completed = range(request.position // size, (request.position + length) // size)
        return [
            (self._first_block + request.blocks[index], (index + 1) * size - request.position)
            for index in (completed if self.saves else ())
        ]

    def _copy(self, side: Side, pairs: list[tuple[int, int]]) -> None:
        if pairs:
            targets, sources = self._tensor(pairs).T
            for part in self._states[side]:
                part[targets] = part[sources]

    def _update(self, side: Side, hidden: Sequence[Tensor], ranges: list[Row]) -> None:
        if ranges:
            end = max(start + length for _, start, length, _ in ranges)
            longest, used = max(row[2] for row in ranges), [layer[:end] for layer in hidden]
            self.scorer.update(side, self._states[side], used, self._tensor(ranges), longest)

    def _tensor(self, values: Sequence[object]) -> Tensor:
        device = self.scorer.device
        return torch.tensor(values, pin_memory=device.type == "cuda").to(device, non_blocking=True)
