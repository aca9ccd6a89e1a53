"""Reads sequences that are still growing: each token once, and several sequences in one pass."""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from guard.engine.batching import windows
from guard.engine.runner import Runner
from guard.text.passage import Ids

SHARED_CACHE = 16_384
"""Attention is dense within a pass, so it joins sequences only up to this many cached tokens."""


class Cursor:
    """One sequence's cache. Beyond the model's context, it moves through `check`'s windows."""

    def __init__(self, ids: Ids, start: int, take: Callable[[Sequence[Tensor], int], None]) -> None:
        """`take` gets the hidden states of the tokens from `start` on, and the first's number."""
        self.ids, self._start, self._take = list(ids), start, take
        self.read = 0
        """How many of `ids` have been read."""
        self.cached = self._lead = self._end = 0
        self.past: Any = None
        """Keys and values for each layer; or a cache, for a model with layers of other kinds."""
        self._repeated: list[int] = []
        """Tokens that a new window has to read again before any others."""

    def due(self, runner: Runner, most: int) -> list[int]:
        """The tokens for the next pass."""
        if self.past is None:
            self._begin(runner)
        if self.read == self._end:
            first, new, self._end = next(self._windows)
            self._repeated = self.ids[: self._lead] + self.ids[first:new]
            self.past, self.cached = [] if runner.mask_limit else runner.new_cache(), 0
        return (self._repeated + self.ids[self.read : min(self._end, self.read + most)])[:most]

    def advance(self, hidden: Sequence[Tensor]) -> None:
        """Account for a pass over the tokens that were due."""
        count = len(hidden[0])
        again = min(count, len(self._repeated))
        first = max(self.read, self._start)
        skipped = again + first - self.read
        del self._repeated[:again]
        self.cached, self.read = self.cached + count, self.read + count - again
        if skipped < count:
            self._take([layer[skipped:] for layer in hidden], first - self._start)

    def _begin(self, runner: Runner) -> None:
        ids = tuple(self.ids[: self._start])
        opening = runner.opening(ids)
        self._lead = runner.lead(ids, opening)
        self._windows = windows(sys.maxsize, runner.tap.context, self._lead)
        self._end = next(self._windows)[2]
        self.past = [] if runner.mask_limit else runner.new_cache()
        if opening.cache and ids[: len(opening.ids)] == opening.ids:
            self.past, self.cached = opening.cache, len(opening.ids)
            self.read = self.cached


def read_some(runner: Runner, cursors: Sequence[Cursor]) -> int:
    """One pass, shared fairly by as many of the first cursors as it holds. Returns how many."""
    share = max(runner.budget // len(cursors), 64)
    due = [cursors[0].due(runner, share)]
    if not runner.mask_limit:
        cursors[0].advance(runner.extend(cursors[0].past, tuple(due[0]), [0])[0])
        return 1
    cached, tokens = cursors[0].cached, len(due[0])
    for cursor in cursors[1:] if cached + tokens <= runner.mask_limit else ():
        more = cursor.due(runner, share)
        cached, tokens = cached + cursor.cached, tokens + len(more)
        too_long = cursor.cached + len(more) > runner.mask_limit
        if too_long or cached > SHARED_CACHE or tokens > runner.budget:
            break
        due.append(more)
    _read_in_one_row(runner, cursors[: len(due)], due)
    return len(due)


def _read_in_one_row(runner: Runner, cursors: Sequence[Cursor], due: list[list[int]]) -> None:
    """All caches, and then all new tokens, under a mask that shows each token only its own."""
    tap, device, lengths = runner.tap, runner.tap.device, list(map(len, due))
    pasts = [cursor.past for cursor in cursors if cursor.past]
    cache = DynamicCache(
        tuple(torch.cat(parts, 2) for parts in zip(*layers, strict=True))
        for layers in zip(*pasts, strict=False)
    )
    inputs: dict[str, Any] = {tap.cache_argument: cache, "use_cache": True}
    if len(cursors) > 1:
        counts = torch.tensor([cursor.cached for cursor in cursors] + lengths)
        owners = torch.arange(len(cursors)).repeat(2).repeat_interleave(counts).to(device)
        places = torch.arange(len(owners), device=device)
        new = places[-sum(lengths) :, None]
        hidden_from = (owners != owners[new]) | (places > new)
        mask = hidden_from.to(tap.model.dtype) * torch.finfo(tap.model.dtype).min
        positions = [
            c.cached + n for c, size in zip(cursors, lengths, strict=True) for n in range(size)
        ]
        inputs["attention_mask"] = mask[None, None]
        inputs["position_ids"] = torch.tensor([positions], device=device)
    ids = torch.tensor([[token for tokens in due for token in tokens]], device=device)
    hidden, _ = tap.run(ids, ids[0, :0], **inputs)

    # The pass ended at the last tapped layer, so later layers have not grown, and are not kept.
    old = sum(cursor.cached for cursor in cursors)
    layers = [layer[:2] for layer in cache if layer[0] is not None and layer[0].shape[2] > old]
    olds = pairwise(accumulate((cursor.cached for cursor in cursors), initial=0))
    news = pairwise(accumulate(lengths, initial=0))
    for cursor, (first, last), (start, end) in zip(cursors, list(olds), news, strict=True):
        own = (slice(first, last), slice(old + start, old + end))
        cursor.past = (
            layers
            if len(cursors) == 1
            else [
                tuple(torch.cat([part[:, :, span] for span in own], 2) for part in layer)
                for layer in layers
            ]
        )
        cursor.advance([layer[start:end] for layer in hidden])
