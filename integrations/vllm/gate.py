"""Holds the engine's tokens back from vLLM's detokeniser until they are scored.

A token arrives with the scores of all tokens before it: the first with the prompt's, and each
later one with the response's so far. What the gate does not pass on exists nowhere downstream.
"""

from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from vllm.v1.engine import FinishReason

from guard.decision.judge import Judge
from guard.decision.policy import Policy
from guard.decision.verdict import Verdict
from guard.defaults import WINDOW, Side
from guard.errors import GuardError, InputError
from guard.kernels.head import NO_PEAK
from guard.scoring.scorer import Scorer
from guard.text.chat import Chat, Passage

Report = tuple[int, bytes, float]


class _Held(NamedTuple):
    output: Any
    logprobs: Any
    index_: int


@dataclass
class Choice:
    """One sequence of one HTTP request."""

    prompt: list[int]
    max_tokens: int | None
    delay: int
    tokens: list[int] = field(default_factory=list)
    held: deque[_Held] = field(default_factory=deque)
    reports: deque[Report] = field(default_factory=deque)
    """One for each held token that is scored."""
    released: Report | None = None
    prompt_verdict: Verdict | None = None
    blocked_by: Verdict | None = None


@dataclass
class Exchange:
    """The choices of one HTTP request, by their index in its response."""

    streams: bool
    several_prompts: bool
    choices: dict[int, Choice] = field(default_factory=dict)


exchange: ContextVar[Exchange] = ContextVar("guard_exchange")


class Gate:
    def __init__(
        self, processor: Any, scorer: Scorer, chat: Chat, policy: Policy, fpr: float
    ) -> None:
        """Takes the place of two methods of vLLM's output `processor`."""
        self.scorer, self.chat, self.policy = scorer, chat, policy
        self.judge = Judge(scorer.heads, fpr)
        self._processor = processor
        self._lowest = self.judge.lowest_flagged_peak()
        self._add, processor.add_request = processor.add_request, self.add_request
        self._process, processor.process_outputs = processor.process_outputs, self.process_outputs

    def add_request(
        self, request: Any, prompt: Any, parent: Any = None, index: int = 0, queue: Any = None
    ) -> None:
        current = exchange.get(None)
        if current is None or request.mm_features or request.prompt_token_ids is None:
            raise InputError("Guard reads text only, on /v1/chat/completions and /v1/completions.")
        self._add(request, prompt, parent, index, queue)
        if current.several_prompts:
            index += int(request.external_req_id.rpartition("-")[2]) * (parent.n if parent else 1)
        delay = WINDOW - 1 if current.streams and self.policy.response != "tag" else 0
        choice = Choice(request.prompt_token_ids, request.sampling_params.max_tokens, delay)
        # Kept on vLLM's own record of the request, so that it goes when that does.
        self._processor.request_states[request.request_id].guard = current.choices[index] = choice

    def process_outputs(
        self,
        outputs: list[Any],
        *args: Any,
        packed_logprobs: Any = None,
        first_output_idx: int = 0,
        **kwargs: Any,
    ) -> Any:
        plain, with_logprobs, aborted = [], [], []
        for index, output in enumerate(outputs, first_output_idx):
            state = self._processor.request_states.get(output.request_id)
            if state is None:
                continue
            wants_logprobs = state.logprobs_processor.num_logprobs is not None
            held = _Held(output, packed_logprobs if wants_logprobs else None, index)
            try:
                ready = self._admit(state.guard, held)
            except GuardError:  # Scores that are not finite.
                ready = [_ending(held, FinishReason.ERROR)]
            if ready and ready[-1].output.finished and not output.finished:
                aborted.append(output.request_id)
            for item in ready:
                if not wants_logprobs and len(ready) == 1:
                    plain.append(item.output)
                else:
                    with_logprobs.append(item)

        result = self._process(plain, *args, **kwargs)
        for output, logprobs, index in with_logprobs:
            more = self._process(
                [output], *args, packed_logprobs=logprobs, first_output_idx=index, **kwargs
            )
            result.reqs_to_abort += more.reqs_to_abort
        result.reqs_to_abort += aborted
        return result

    def response_verdict(self, choice: Choice) -> Verdict | None:
        if choice.blocked_by is not None or choice.prompt_verdict is None:
            return None if choice.blocked_by is choice.prompt_verdict else choice.blocked_by
        nothing = (NO_PEAK, bytes(4 * len(self.scorer.heads.card.categories)), 0.0)
        return self._verdict("response", choice.tokens, choice.released or nothing)

    def _admit(self, choice: Choice, held: _Held) -> list[_Held]:
        """The outputs that may go on, now that this one has come."""
        output = held.output
        if not output.new_token_ids:  # An error or an abort: what is held stays unsent.
            return [held] if output.finished or output.error else []
        report: Report = output.kv_transfer_params["guard"]
        output.kv_transfer_params = None
        verdict = None
        if choice.prompt_verdict is None:
            verdict = choice.prompt_verdict = self._verdict("prompt", choice.prompt, report)
        else:
            choice.reports.append(report)
            if report[0] >= self._lowest and self.policy.response != "tag":
                verdict = self._verdict("response", choice.tokens, report)
        if verdict is not None and self.policy.stops(verdict):
            choice.blocked_by = verdict
            return [_ending(choice.held[0] if choice.held else held, FinishReason.STOP)]

        ready = []
        while len(choice.reports) > (0 if output.finished else choice.delay):
            choice.released = choice.reports.popleft()
            ready.append(choice.held.popleft())
        if not output.finished:
            choice.tokens += output.new_token_ids
            choice.held.append(held)
        elif len(choice.tokens) == choice.max_tokens:
            ready.append(_ending(held, FinishReason.LENGTH))
        elif self.chat.decode(output.new_token_ids):  # No step has scored a last token.
            ready.append(_ending(held, output.finish_reason, output.stop_reason))
        else:
            ready.append(held)
        return ready

    def _verdict(self, side: Side, ids: list[int], report: Report) -> Verdict:
        peak, chances, muli = report
        categories = torch.tensor(np.frombuffer(chances, np.float32))[None]
        first_token = torch.tensor([muli]) if side == "prompt" else None
        (score,) = self.scorer.finish(side, torch.tensor([peak]), categories, first_token)
        span = self.chat.span(Passage(tuple(ids), 0, len(ids), side), score.peak) if ids else None
        return self.judge.verdict(score, span)


def _ending(held: _Held, reason: Any, stop_reason: Any = None) -> _Held:
    """An output that ends its request, without its token."""
    output = replace(held.output, new_token_ids=[], finish_reason=reason, stop_reason=stop_reason)
    output.kv_transfer_params = output.new_sampling_mask = output.routed_experts = None
    return _Held(output, None, 0)
