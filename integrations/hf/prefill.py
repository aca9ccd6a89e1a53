"""Scores the prompts of one call of `generate`, from the passes that read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from guard.core import Guard
from guard.errors import InputError, ModelError
from guard.kernels.head import HeadState, Projection, Projector, Range, pool
from guard.scoring.scorer import Score, Tally
from guard.text.passage import Passage

Pass = Callable[[Callable[[Tensor], None]], Any]
"""Runs the model, shows each tapped layer to its argument, and returns the model's output."""


@dataclass
class Seen:
    """Kept on a cache that leaves `generate`: what it holds, and the prompt head's state there."""

    heads: str
    ids: Tensor  # [rows, cached tokens], -1 at padding
    state: HeadState


class Prefill:
    """`observe` each pass before the first token is sampled, and then ask for the `scores`."""

    def __init__(self, guard: Guard, ids: Tensor, prompts: Sequence[Passage], cache: Any) -> None:
        """`ids` is [rows, length] on the CPU, with -1 at all that is not in `prompts`."""
        self.guard, self.ids, self.prompts = guard, ids, prompts
        self.state = guard.scorer.start("prompt", len(ids))
        self._judged = (ids >= 0) & (torch.arange(ids.shape[1]) >= prompts[0].start)
        self._first_token: Tensor | None = None
        self._logits: Any = None
        self._column = 0 if cache is None else int(cache.get_seq_length())
        if self._column >= ids.shape[1]:
            raise InputError(
                "The cache holds text that Guard cannot read. Pass the whole conversation as "
                "input_ids, with at least one token that is not in the cache."
            )

        seen: Seen | None = None if cache is None else vars(cache).pop("guard_seen", None)
        if self._differs_from_check():
            self._first_token, self._column = self._read_again(ids.shape[1]), ids.shape[1]
        elif seen and self._continues(seen):
            self.state = seen.state.clone()
        elif self._column:
            self._read_again(self._column)

    def observe(self, run: Pass) -> Any:
        if self._column < self.ids.shape[1]:
            projector = Projector(self.guard.scorer.weights("prompt").weight)
            output = run(projector.add)
            self._take(projector.result())
        else:
            output = run(lambda _: None)
        self._logits = output.logits
        return output

    def scores(self) -> list[Score]:
        scorer, first_token = self.guard.scorer, self._first_token
        if self._logits is None or self._column != self.ids.shape[1]:
            raise ModelError("This model reads prompts in a way of its own, unseen by Guard.")
        if first_token is None:
            first_token = scorer.first_token(self._logits[:, -1].to(scorer.device))
        self._logits = None
        scores = scorer.finish("prompt", self.state.maxima, first_token)
        return scorer.add_extras(self.guard.runner.read, self.prompts, scores)

    def _differs_from_check(self) -> bool:
        """The last logits follow padding, or positions are encoded unlike a lone row's."""
        tap, length = self.guard.tap, self.ids.shape[1]
        shortest = self._column or min(len(prompt.ids) for prompt in self.prompts)
        crosses = tap.long_rope is not None and shortest <= tap.long_rope < length
        return bool((self.ids[:, -1] < 0).any()) or length > tap.context or crosses

    def _continues(self, seen: Seen) -> bool:
        same = seen.heads == self.guard.version and seen.ids.equal(self.ids[:, : self._column])
        return same and self.prompts[0].start == 0

    def _take(self, projection: Projection) -> None:
        rows, device = len(self.ids), self.guard.scorer.device
        width = len(projection.squares) // rows
        judged = self._judged[:, self._column : self._column + width]
        lengths, positions = judged.sum(1), self._judged[:, : self._column].sum(1)
        starts = torch.arange(rows) * width + judged.long().argmax(1)
        if ((judged[:, 1:] & ~judged[:, :-1]).sum(1) + judged[:, 0] > 1).any():
            # Padding between turns: close the gaps.
            kept = judged.flatten().to(device)
            projection = Projection(*(part[kept] for part in projection))
            starts = lengths.cumsum(0) - lengths
        ranges = torch.stack(Range(torch.arange(rows), starts, lengths, positions), 1)
        pool(projection, ranges.to(device), width, self.guard.scorer.weights("prompt"), self.state)
        self._column += width

    def _read_again(self, columns: int) -> Tensor:
        ends = (self.ids[:, :columns] >= 0).sum(1).tolist()
        passages = [
            Passage(prompt.ids[:end], min(prompt.start, end), end, "prompt")
            for prompt, end in zip(self.prompts, ends, strict=True)
        ]
        tally = Tally(self.guard.scorer, passages)
        for activations in self.guard.runner.read(passages):
            tally.add(activations)
        self.state = tally.states["prompt"]
        return tally.first_token
