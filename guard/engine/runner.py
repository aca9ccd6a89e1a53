"""Runs the model over passages, for callers who have no forward pass of their own."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from guard.engine.batching import Tree, batches, build_trees, common_length, windows
from guard.engine.tap import Tap
from guard.errors import ModelError
from guard.scoring.activations import Activations
from guard.scoring.fingerprint import Fingerprint, take_fingerprint
from guard.text.chat import Chat, Ids, Passage

KEY_VALUE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class _Request(NamedTuple):
    passage: int
    start: int
    end: int
    wants_logits: bool


class _Opening(NamedTuple):
    ids: Ids
    cache: list[tuple[Tensor, Tensor]]
    hidden: tuple[Tensor, ...]


class Runner:
    """Reads passages in as few forward passes as their common beginnings allow."""

    def __init__(self, tap: Tap, chat: Chat) -> None:
        self.tap, self.chat = tap, chat
        self.budget = 768 if tap.device.type == "cpu" else 16_384
        self._share_limit = _share_limit(tap)
        self._opening = _Opening((), [], ())
        self._lock = threading.Lock()

    def read(self, passages: Sequence[Passage]) -> Iterator[Activations]:
        requests: dict[Ids, list[_Request]] = defaultdict(list)
        for index, passage in enumerate(passages):
            if passage.start < passage.end:
                wants_logits = passage.side == "prompt"
                requests[passage.ids].append(
                    _Request(index, passage.start, passage.end, wants_logits)
                )
        if not requests:
            return
        opening = self._read_opening()
        fitting = [ids for ids in requests if len(ids) <= self.tap.context]
        trees = build_trees(fitting, opening.ids, self._share_limit)
        for batch in batches(trees, self.budget, self._share_limit):
            yield from self._read_batch(batch, requests, opening)
        for ids in requests:
            if len(ids) > self.tap.context:
                yield from self._read_windows(ids, requests[ids], opening)

    def fingerprint(self) -> Fingerprint:
        chat = self.chat.timeless()
        return take_fingerprint(Runner(self.tap, chat).read, chat)

    def _read_opening(self) -> _Opening:
        """The template's opening, read again only when it changes, as one with a date does."""
        ids = self.chat.opening()
        with self._lock:
            if ids != self._opening.ids:
                self._opening = _Opening(ids, [], ())
                if 0 < len(ids) < self._share_limit:
                    cache = DynamicCache()
                    hidden, _ = self.tap.run(
                        self._tensor([ids]), self._tensor([0]), **{self.tap.cache_argument: cache}
                    )
                    self._opening = _Opening(ids, [layer[:2] for layer in cache], hidden)
            return self._opening

    def _read_windows(
        self, ids: Ids, requests: list[_Request], opening: _Opening
    ) -> Iterator[Activations]:
        lead = min(common_length(ids, opening.ids), self.tap.context // 4)
        for first, new, end in windows(len(ids), self.tap.context, lead):
            shift = first - lead
            inside = [
                _Request(
                    request.passage,
                    max(request.start, new) - shift,
                    min(request.end, end) - shift,
                    request.wants_logits and request.end <= end,
                )
                for request in requests
                if request.start < end and request.end > new
            ]
            if inside:
                window = ids[:lead] + ids[first:end]
                yield from self._read_batch(build_trees([window], (), 0), {window: inside}, opening)

    def _read_batch(
        self, batch: list[Tree], requests: dict[Ids, list[_Request]], opening: _Opening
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
        self, batch: list[Tree], requests: dict[Ids, list[_Request]], opening: _Opening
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

    def _inputs(self, batch: list[Tree], opening: _Opening) -> dict[str, Any]:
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


def _share_limit(tap: Tap) -> int:
    """The longest row for which a plain cache and a tree mask are exact; 0 if they never are."""
    config = tap.model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if (
        not tap.model._supports_attention_backend
        or config._attn_implementation not in ("sdpa", "eager")
        or not kinds <= {"full_attention", "sliding_attention"}
        or not all(type(layer) in KEY_VALUE_LAYERS for layer in DynamicCache(config=config).layers)
    ):
        return 0
    return min(8192, tap.context, getattr(config, "sliding_window", None) or 8192)
