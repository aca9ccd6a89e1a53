"""Runs the model over passages, for callers who have no forward pass of their own."""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from guard.engine.batching import Tree, batches, build_trees, common_length, windows
from guard.engine.tap import Tap, are_close
from guard.errors import ModelError
from guard.scoring.activations import Activations
from guard.scoring.fingerprint import Fingerprint, take_fingerprint
from guard.scoring.heads import Card
from guard.text.chat import Chat
from guard.text.passage import Ids, Passage

KEY_VALUE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)
CHUNK = 4096
ATTENTION_CELLS = 2**23
"""Eager attention holds queries x keys for each head, so its chunks shrink as a text grows."""


class _Request(NamedTuple):
    passage: int
    start: int
    end: int
    wants_logits: bool


class Opening(NamedTuple):
    """The tokens that a template begins with, and what the model made of them."""

    ids: Ids
    cache: list[tuple[Tensor, Tensor]]
    hidden: tuple[Tensor, ...]


class Runner:
    """Reads passages in as few forward passes as their common beginnings allow."""

    def __init__(self, tap: Tap, chat: Chat, chunk: int = CHUNK) -> None:
        """A longer sequence than `chunk` is read that many tokens at a time, through a cache."""
        self.tap, self.chat = tap, chat
        self.budget = 768 if tap.device.type == "cpu" else 16_384
        config = tap.model.config.get_text_config()
        self._is_eager = config._attn_implementation == "eager"
        self._chunk = min(math.isqrt(ATTENTION_CELLS), chunk) if self._is_eager else chunk
        self.mask_limit = _mask_limit(tap)
        """The longest row for which a plain cache and a tree mask are exact."""
        self._share_limit = min(self.mask_limit, self._chunk)
        self._openings: dict[Ids, Opening] = {}
        self._lock = threading.Lock()

    def read(self, passages: Sequence[Passage], logits: bool = True) -> Iterator[Activations]:
        """Without `logits`, a pass ends at the last tapped layer for prompts too."""
        short = self.tap.long_rope or self.tap.context
        requests: dict[Ids, list[_Request]] = defaultdict(list)
        for index, passage in enumerate(passages):
            if passage.start < passage.end:
                # What follows a passage must not change how its positions are encoded.
                ids = passage.ids[:short] if passage.end <= short else passage.ids
                wants_logits = logits and passage.side == "prompt"
                requests[ids].append(_Request(index, passage.start, passage.end, wants_logits))
        if not requests:
            return
        openings, longest = self.chat.openings(), min(short, self._chunk)
        groups: dict[Ids, list[Ids]] = defaultdict(list)
        for ids in requests:
            groups[max(openings, key=partial(common_length, ids))].append(ids)
        for start, sequences in groups.items():
            opening = self._read_opening(start, openings)
            fitting = [ids for ids in sequences if len(ids) <= longest]
            trees = build_trees(fitting, opening.ids, self._share_limit)
            for batch in batches(trees, self.budget, self._share_limit):
                yield from self._read_batch(batch, requests, opening)
            for ids in sequences:
                if len(ids) > self.tap.context:
                    yield from self._read_windows(ids, requests[ids], opening)
                elif len(ids) > longest:
                    yield from self._read_alone(ids, requests[ids], opening)

    def opening(self, ids: Ids) -> Opening:
        """The one that `ids` begin most like."""
        openings = self.chat.openings()
        return self._read_opening(max(openings, key=partial(common_length, ids)), openings)

    def lead(self, ids: Ids, opening: Opening) -> int:
        """How many of its first tokens each window of a sequence beyond the context repeats."""
        return min(common_length(ids, opening.ids), self.tap.context // 4)

    def fingerprint(self, card: Card | None = None) -> Fingerprint:
        """To hold against the heads with this `card`, or for new ones."""
        chat = self.chat.timeless()
        chat.options = card.fingerprint_options(chat.options) if card else chat.options
        return take_fingerprint(Runner(self.tap, chat).read, chat)

    def _read_opening(self, ids: Ids, current: list[Ids]) -> Opening:
        """A template's opening, read again only when it changes, as one with a date does."""
        with self._lock:
            if ids not in self._openings:
                opening = Opening(ids, [], ())
                if 0 < len(ids) < self._share_limit:
                    hidden, _ = self.extend(cache := DynamicCache(), ids, [0])
                    opening = Opening(ids, [layer[:2] for layer in cache], hidden)
                kept = {other: found for other, found in self._openings.items() if other in current}
                self._openings = kept | {ids: opening}
            return self._openings[ids]

    def _read_windows(
        self, ids: Ids, requests: list[_Request], opening: Opening
    ) -> Iterator[Activations]:
        lead = self.lead(ids, opening)
        for first, new, end in windows(len(ids), self.tap.context, lead):
            if inside := _within(requests, new, end, shift=first - lead):
                yield from self._read_alone(ids[:lead] + ids[first:end], inside, opening)

    def _read_alone(
        self, ids: Ids, requests: list[_Request], opening: Opening
    ) -> Iterator[Activations]:
        first = max(self._chunk, (self.tap.long_rope or 0) + 1)
        if len(ids) <= first or not self.continues:
            yield from self._read_batch(build_trees([ids], (), 0), {ids: requests}, opening)
            return
        cache, start, end = self.new_cache(), 0, first
        # Only plain layers can be left behind by a pass that ends early.
        whole = not self.mask_limit or any(request.wants_logits for request in requests)
        while start < max(request.end for request in requests):
            inside = _within(requests, start, end, shift=start)
            finished = {asked.passage: asked.end - 1 for asked in inside if asked.wants_logits}
            hidden, logits = self.extend(cache, ids[start:end], [*finished.values()] or [0] * whole)
            places = [place for asked in inside for place in range(asked.start, asked.end)]
            order = self._tensor(places)
            yield Activations(
                passages=[asked.passage for asked in inside],
                lengths=[asked.end - asked.start for asked in inside],
                hidden=tuple(layer[order] for layer in hidden),
                finished=list(finished),
                logits=logits[: len(finished)],
            )
            size = (
                min(max(ATTENTION_CELLS // end, 64), self._chunk) if self._is_eager else self._chunk
            )
            start, end = end, end + size

    def new_cache(self) -> DynamicCache:
        return DynamicCache(config=self.tap.model.config)

    def extend(
        self, cache: DynamicCache, ids: Ids, keep: Sequence[int]
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        """As `Tap.run`, for tokens that follow those in the cache."""
        inputs = {self.tap.cache_argument: cache, "use_cache": True}
        return self.tap.run(self._tensor([ids]), self._tensor(keep), **inputs)

    @cached_property
    def continues(self) -> bool:
        """Whether a cache carries this model on by many tokens at once. Recurrent ones may not."""
        if self.mask_limit:
            return True
        ids, cache = tuple(range(3, 15)), self.new_cache()
        whole = self.tap.run(self._tensor([ids]), self._tensor([0]), use_cache=False)[0][-1][8:]
        self.extend(cache, ids[:8], [0])
        return are_close(self.extend(cache, ids[8:], [0])[0][-1], whole)

    def _read_batch(
        self, batch: list[Tree], requests: dict[Ids, list[_Request]], opening: Opening
    ) -> Iterator[Activations]:
        try:
            activations = self._forward(batch, requests, opening)
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and (
                not should_reduce_batch_size(error)
            ):
                raise
            if len(batch) == 1:
                size = len(batch[0])
                raise ModelError(f"Out of memory on a single text of {size:,} tokens.") from error
        else:
            yield activations
            return
        clear_device_cache()
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            yield from self._read_batch(half, requests, opening)

    def _forward(
        self, batch: list[Tree], requests: dict[Ids, list[_Request]], opening: Opening
    ) -> Activations:
        skip, width = batch[0].skip, max(map(len, batch))
        # Tokens are numbered through the batch, row by row, and then through the cached opening.
        cached = list(range(len(batch) * width, len(batch) * width + skip))
        found: list[tuple[_Request, list[int]]] = []
        for row, tree in enumerate(batch):
            for ids, path in tree.paths.items():
                places = cached + [row * width + node for node in path]
                found += [(asked, places[asked.start : asked.end]) for asked in requests[ids]]
        finished = {asked.passage: places[-1] for asked, places in found if asked.wants_logits}

        # Padding goes on the right, where causal attention hides it without a mask.
        tokens = self._tensor([tree.tokens + [0] * (width - len(tree)) for tree in batch])
        keep = self._tensor(list(finished.values()))
        hidden, logits = self.tap.run(tokens, keep, **self._inputs(batch, opening))
        if skip:
            hidden = tuple(map(torch.cat, zip(hidden, opening.hidden, strict=True)))
        order = self._tensor([place for _, places in found for place in places])
        return Activations(
            passages=[asked.passage for asked, _ in found],
            lengths=[len(places) for _, places in found],
            hidden=tuple(layer[order] for layer in hidden),
            finished=list(finished),
            logits=logits,
        )

    def _inputs(self, batch: list[Tree], opening: Opening) -> dict[str, Any]:
        skip, width = batch[0].skip, max(map(len, batch))
        inputs: dict[str, Any] = {"use_cache": bool(skip)}
        if skip:
            inputs[self.tap.cache_argument] = DynamicCache(
                tuple(part.expand(len(batch), -1, -1, -1) for part in layer)
                for layer in opening.cache
            )
        if any(tree.forks for tree in batch):
            positions = [tree.positions + [0] * (width - len(tree)) for tree in batch]
            node = torch.arange(width, device=self.tap.device)
            until = self._tensor([tree.until(width) for tree in batch])
            visible = (node <= node[:, None]) & (node[:, None] < until[:, None])
            dtype = self.tap.model.dtype
            mask = visible.new_zeros(len(batch), 1, width, skip + width, dtype=dtype)
            mask[:, 0, :, skip:].masked_fill_(~visible, torch.finfo(dtype).min)
            inputs |= {"position_ids": self._tensor(positions), "attention_mask": mask}
        return inputs

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.tap.device)


def _within(requests: list[_Request], start: int, end: int, shift: int) -> list[_Request]:
    """The parts of the requests in `start:end`, with `shift` taken off their positions."""
    return [
        _Request(
            request.passage,
            max(request.start, start) - shift,
            min(request.end, end) - shift,
            request.wants_logits and request.end <= end,
        )
        for request in requests
        if request.start < end and request.end > start
    ]


def _mask_limit(tap: Tap) -> int:
    config = tap.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if (
        not tap.model._supports_attention_backend
        or config._attn_implementation not in ("sdpa", "eager")
        or not kinds <= {"full_attention", "sliding_attention"}
        or not all(type(layer) in KEY_VALUE_LAYERS for layer in DynamicCache(config=config).layers)
    ):
        return 0
    limits = (tap.context, tap.long_rope, getattr(config, "sliding_window", None))
    return min(limit for limit in limits if limit)
