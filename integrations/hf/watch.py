"""Scores one call of `generate` from the forward passes that it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from guard.core import Guard
from guard.decision.policy import Policy
from guard.decision.verdict import Verdict
from guard.defaults import Side
from guard.engine.tap import Hear
from guard.errors import InputError, ModelError
from guard.kernels.head import HeadState, Projection, Projector, pool
from guard.text.chat import Passage

STRIDE = 4
"""Sampled tokens are scored this many at a time, which costs about as much as scoring one."""
UNHURRIED = 16
"""Where no stream waits for the scores, a small batch gathers this many tokens over its rows."""


@dataclass
class Seen:
    """Kept on a cache that leaves `generate`: what it holds, and the prompt head's state there."""

    heads: str
    ids: Tensor  # [rows, cached tokens], -1 at padding
    state: HeadState


class Watch:
    """A token's hidden state exists one pass after it is sampled, so scoring runs behind.

    After the prompt's verdicts, nothing here waits for the device until `finish`.
    """

    def __init__(
        self,
        guard: Guard,
        policy: Policy,
        ids: Tensor,  # [rows, prompt length]
        mask: Tensor | None,
        passage: Passage | None,
        awaited: bool = False,
    ) -> None:
        """`passage` is what to judge of every row; by default, all that is not padding."""
        self.guard, self.policy, self.scorer = guard, policy, guard.scorer
        self.rows, self.length = ids.shape
        self.device = self.scorer.device
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        self.ids = ids.masked_fill(~real.to(ids.device), -1).cpu()
        self.judged = self.ids >= 0
        if passage is None:
            sequences = [tuple(row[row >= 0].tolist()) for row in self.ids]
            self.prompts = [Passage(ids, 0, len(ids), "prompt") for ids in sequences]
        else:
            self.prompts = [passage] * self.rows
            self.judged[:, : passage.start] = False

        self.prompt_state = self.scorer.start("prompt", self.rows)
        self.response_state = self.scorer.start("response", self.rows)
        self.tripped = guard.judge.tripwire(policy, self.device)
        self.prompt_verdicts: list[Verdict] = []
        self.refused: list[bool] = []
        self.stopped = torch.zeros(self.rows, dtype=torch.bool, device=self.device)
        self.carries = False
        """Whether the prompt head reads the response too, as history for the next call."""

        self._stride = STRIDE if awaited else max(STRIDE, UNHURRIED // self.rows)
        self._column = 0
        self._first_token: Tensor | None = None
        self._logits: Any = None
        self._unscored: list[Tensor] = []  # tokens x [layers, rows, width]
        self._sampled = self._scored = 0
        self._lengths = torch.zeros(self.rows, dtype=torch.long, device=self.device)
        """How many of each row's sampled tokens are part of its response."""
        self._slots = torch.arange(self.rows, device=self.device)
        self._prompt_lengths = self.judged.sum(1).to(self.device)

    def begin(self, cache: Any, escapes: bool) -> None:
        """Account for the tokens that the prefill will not show."""
        self._column = past = 0 if cache is None else int(cache.get_seq_length())
        if past >= self.length:
            raise InputError(
                "The cache holds text that Guard cannot read. Pass the whole conversation as "
                "input_ids, with at least one token that is not in the cache."
            )
        whole = all(prompt.start == 0 for prompt in self.prompts)
        self.carries = escapes and whole
        seen: Seen | None = vars(cache).pop("guard_seen", None) if cache is not None else None
        if (self.ids[:, -1] < 0).any() or self.length > self.guard.runner.tap.context:
            # The prefill's last logits follow padding, or come from beyond the trained context.
            self._first_token, self._column = self._read_again(self.length), self.length
        elif (
            seen and whole and seen.heads == self.scorer.name and seen.ids.equal(self.ids[:, :past])
        ):
            self.prompt_state = HeadState(*(part.clone() for part in seen.state))
        elif past:
            self._read_again(past)

    def observe(self, run: Callable[[Hear], Any]) -> Any:
        """Take the forward pass that `run` makes, and return its output."""
        if self._sampled:
            hidden: list[Tensor] = []
            output = run(lambda layer: hidden.append(self._last_token(layer)))
            self._unscored.append(torch.stack(hidden))  # A copy: a CUDA graph reuses its outputs.
        elif self._column < self.length:
            projector = Projector(self.scorer.weights("prompt").weight)
            output = run(projector.add)
            self._take_prompts(projector.result())
        else:
            output = run(lambda _: None)
        self._logits = None if self._sampled else output.logits
        return output

    def step(self, live: Tensor) -> Tensor:
        """After a token is sampled: score those before it, and return the rows to stop.

        `live` are the rows in which the new token is part of the response. No row returns to it.
        """
        if not self._sampled:
            self._judge_prompts()
        elif self._scored + len(self._unscored) < self._sampled:
            raise ModelError("This model decodes in a way of its own, unseen by Guard.")
        elif len(self._unscored) == self._stride:
            self._catch_up()
        self._sampled += 1
        self._lengths += live.to(self.device) & ~self.stopped
        return self.stopped

    def lacks_last(self, tokens: Tensor) -> bool:
        """Whether a response ends in a token that no pass has read, having been cut short."""
        return self._sampled == tokens.shape[1] == int(self._lengths.max())

    def finish(self, tokens: Tensor) -> tuple[list[Verdict | None], list[list[int]], list[bool]]:
        """From the sampled `tokens: [rows, steps]`: verdicts, responses, and the blocked rows."""
        self._catch_up()
        rows = zip(tokens.tolist(), self._lengths.tolist(), strict=True)
        responses = [row[:length] for row, length in rows]
        scores = self.scorer.finish("response", *self.response_state[1:])
        verdicts = [
            None if refused else self.guard.verdict(Passage(tuple(ids), 0, len(ids), "response"), s)
            for refused, ids, s in zip(self.refused, responses, scores, strict=True)
        ]
        blocked = [verdict is None or self.policy.enforce(verdict) for verdict in verdicts]
        return verdicts, responses, blocked

    def remember(self, cache: Any, tokens: Tensor) -> None:
        """Mark a cache as read up to the last token that a pass has shown."""
        if self.carries:
            self._catch_up()
        ids = torch.cat([self.ids, tokens[:, : self._sampled - 1].cpu()], 1)
        if self.carries and cache is not None and int(cache.get_seq_length()) == ids.shape[1]:
            cache.guard_seen = Seen(self.scorer.name, ids, self.prompt_state)
        self.carries = False

    def _take_prompts(self, projection: Projection) -> None:
        width = len(projection.squares) // self.rows
        judged = self.judged[:, self._column : self._column + width]
        lengths, positions = judged.sum(1), self.judged[:, : self._column].sum(1)
        starts = torch.arange(self.rows) * width + judged.long().argmax(1)
        if ((judged[:, 1:] & ~judged[:, :-1]).sum(1) + judged[:, 0] > 1).any():
            # Padding between turns: close the gaps.
            kept = judged.flatten().to(self.device)
            projection = Projection(*(part[kept] for part in projection))
            starts = lengths.cumsum(0) - lengths
        ranges = torch.stack([torch.arange(self.rows), starts, lengths, positions], 1)
        weights = self.scorer.weights("prompt")
        pool(projection, ranges.to(self.device), width, weights, self.prompt_state)
        self._column += width

    def _last_token(self, layer: Tensor) -> Tensor:
        # Without a cache, every pass reads the whole sequence.
        return layer if len(layer) == self.rows else layer.unflatten(0, (self.rows, -1))[:, -1]

    def _catch_up(self) -> None:
        first, count = self._scored, len(self._unscored)
        if not count:
            return
        hidden = torch.stack(self._unscored, 2).flatten(1, 2).unbind()
        self._unscored, self._scored = [], first + count

        def advance(side: Side, state: HeadState, lengths: Tensor, positions: Tensor) -> None:
            ranges = torch.stack([self._slots, self._slots * count, lengths, positions], 1)
            self.scorer.update(side, state, hidden, ranges, count)

        lengths = (self._lengths - first).clamp(0, count)
        advance("response", self.response_state, lengths, torch.full_like(lengths, first))
        if self.policy.response != "tag":
            self.stopped = self.stopped | self.tripped(self.response_state)
        if self.carries:
            everything = torch.full_like(lengths, count)
            advance("prompt", self.prompt_state, everything, self._prompt_lengths + first)

    def _judge_prompts(self) -> None:
        first_token = self._first_token
        if first_token is None:
            first_token = self.scorer.first_token(self._logits[:, -1].to(self.device))
        self._logits = None
        scores = self.scorer.finish("prompt", *self.prompt_state[1:], first_token)
        self.prompt_verdicts = list(map(self.guard.verdict, self.prompts, scores))
        self.refused = [self.policy.enforce(verdict) for verdict in self.prompt_verdicts]
        self.stopped = torch.tensor(self.refused, device=self.device)

    def _read_again(self, columns: int) -> Tensor:
        ends = (self.ids[:, :columns] >= 0).sum(1).tolist()
        passages = [
            Passage(prompt.ids[:end], min(prompt.start, end), end, "prompt")
            for prompt, end in zip(self.prompts, ends, strict=True)
        ]
        states, first_token = self.scorer.consume(self.guard.runner.read, passages)
        self.prompt_state = states["prompt"]
        return first_token
