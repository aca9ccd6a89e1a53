"""Holds the engine's tokens back from vLLM's detokeniser until they are scored.

A token arrives with the scores of all tokens before it: the first with the prompt's, and each
later one with the response's so far. What the gate does not pass on exists nowhere downstream.
"""

import asyncio
import uuid
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from msgspec import structs
from vllm import SamplingParams
from vllm.v1.engine import FinishReason

from guard.console import log
from guard.decision.enforcer import Enforcer
from guard.decision.holdback import Holdback
from guard.decision.verdict import Decision
from guard.errors import GuardError, InputError
from guard.integrations.vllm import reports
from guard.integrations.vllm.settings import RESPONSE_START
from guard.scoring.scorer import Score, Scorer, highest
from guard.text.chat import Chat
from guard.text.passage import Passage


class _Held(NamedTuple):
    output: Any
    logprobs: Any
    index_: int


@dataclass
class Choice:
    """One sequence of one HTTP request."""

    prompt: Passage
    max_tokens: int | None
    holdback: Holdback | None
    tokens: list[int] = field(default_factory=list)
    held: deque[_Held] = field(default_factory=deque)
    reports: deque[bytes] = field(default_factory=deque)
    """One for each held token that is scored."""
    released: bytes | None = None
    """The report on the last token that was passed on."""
    decisions: list[Decision] = field(default_factory=list)
    """The prompt's, and the response's once that is final."""
    extras: dict[Passage, Score] = field(default_factory=dict)
    waiting: list[_Held] | None = None
    """The outputs that have come while the engine reads an extra passage."""

    @property
    def blocked(self) -> bool:
        return any(decision.blocked for decision in self.decisions)

    @property
    def sent(self) -> int:
        return len(self.tokens) - len(self.held)


@dataclass
class Exchange:
    """The choices of one HTTP request, by their index in its response."""

    streams: bool
    several_prompts: bool
    choices: dict[int, Choice] = field(default_factory=dict)


exchange: ContextVar[Exchange | list[bytes]] = ContextVar("guard_exchange")
"""A list collects the reports on a request of the gate's own."""


class Gate:
    def __init__(self, engine: Any, enforcer: Enforcer, chat: Chat) -> None:
        """Takes the place of two methods of the engine's output processor."""
        self.engine, self.enforcer, self.chat = engine, enforcer, chat
        self._scorer = Scorer(enforcer.judge.heads, torch.device("cpu"))
        self._can_stop = enforcer.policy.can_stop("response")
        self._tasks: set[asyncio.Task[None]] = set()
        self._processor = processor = engine.output_processor
        self._add, processor.add_request = processor.add_request, self.add_request
        self._process, processor.process_outputs = processor.process_outputs, self.process_outputs

    def add_request(
        self, request: Any, prompt: Any, parent: Any = None, index: int = 0, queue: Any = None
    ) -> None:
        current = exchange.get(None)
        if current is None or request.prompt_token_ids is None:
            raise InputError("This request did not come through a guarded route.")
        self._add(request, prompt, parent, index, queue)
        # Kept on vLLM's own record of the request, so that it goes when that does.
        state = self._processor.request_states[request.request_id]
        if isinstance(current, list):
            state.guard = current
            return
        if current.several_prompts:
            index += int(request.external_req_id.rpartition("-")[2]) * (parent.n if parent else 1)
        media = tuple({feature.modality: None for feature in request.mm_features or ()})
        passage = self.chat.from_ids(request.prompt_token_ids)
        passage = replace(passage, unread=passage.unread + media)
        holdback = Holdback(self.chat) if current.streams and self._can_stop else None
        choice = Choice(passage, request.sampling_params.max_tokens, holdback)
        state.guard = current.choices[index] = choice

    def process_outputs(
        self,
        outputs: list[Any],
        *args: Any,
        packed_logprobs: Any = None,
        first_output_idx: int = 0,
        **kwargs: Any,
    ) -> Any:
        arrived = [_Held(o, packed_logprobs, i) for i, o in enumerate(outputs, first_output_idx)]
        return self._dispatch(arrived, args, kwargs)

    async def settle(self, choice: Choice) -> None:
        """Decide on what was passed on of a choice that has finished, as at a stop string."""
        if len(choice.decisions) == 1 and not choice.blocked:
            passage = self._response(choice, choice.sent)
            await self._read_extras(choice, passage)
            choice.decisions.append(self._decide(choice, passage, choice.released))

    def _dispatch(self, arrived: list[_Held], args: Any, kwargs: dict[str, Any]) -> Any:
        plain, one_by_one, aborted = [], [], []
        for held in arrived:
            name = held.output.request_id
            state = self._processor.request_states.get(name)
            if state is None:
                continue
            wants_logprobs = state.logprobs_processor.num_logprobs is not None
            try:
                ready = self._admit(state.guard, held)
            except GuardError:  # Scores that are not finite.
                ready = [_ending(held, FinishReason.ERROR)]
            if ready and ready[-1].output.finished and not held.output.finished:
                aborted.append(name)
            if wants_logprobs or len(ready) > 1:
                one_by_one += [h if wants_logprobs else h._replace(logprobs=None) for h in ready]
            else:
                plain += [item.output for item in ready]

        result = self._process(plain, *args, **kwargs)
        for output, logprobs, index in one_by_one:
            more = self._process(
                [output], *args, packed_logprobs=logprobs, first_output_idx=index, **kwargs
            )
            result.reqs_to_abort += more.reqs_to_abort
        result.reqs_to_abort += aborted
        return result

    def _admit(self, choice: Choice | list[bytes], held: _Held) -> list[_Held]:
        """The outputs that may go on, now that this one has come."""
        output = held.output
        if not output.new_token_ids:  # An error or an abort: what is held stays unsent.
            return [held] if output.finished or output.error else []
        report: bytes = output.kv_transfer_params["guard"]
        if isinstance(choice, list):
            choice.append(report)
            return [held]
        if self._must_wait(choice, held):
            return []
        output.kv_transfer_params = None

        if not choice.decisions:
            choice.decisions.append(self._decide(choice, choice.prompt, report))
        else:
            choice.reports.append(report)
            if reports.is_tripped(report) or (output.finished and choice.holdback):
                decision = self._decide(choice, self._response(choice), report)
                if decision.blocked:
                    choice.decisions.append(decision)
        if choice.blocked:
            return [_ending(choice.held[0] if choice.held else held, FinishReason.STOP)]

        ready, cleared = [], len(choice.tokens)
        if choice.holdback and not output.finished:
            cleared = choice.holdback.cleared(cleared)
            choice.holdback.add(output.new_token_ids)
        while choice.sent < cleared:
            choice.released = choice.reports.popleft()
            ready.append(choice.held.popleft())
        if not output.finished:
            choice.tokens += output.new_token_ids
            choice.held.append(held)
        elif len(choice.tokens) == choice.max_tokens:
            ready.append(_ending(held, FinishReason.LENGTH))
        elif self.chat.codec.decode(output.new_token_ids):  # No step has scored a last token.
            ready.append(_ending(held, output.finish_reason, output.stop_reason))
        else:
            ready.append(held)
        return ready

    def _must_wait(self, choice: Choice, held: _Held) -> bool:
        """Before a prompt's verdict and a stream's last tokens, any plain form has to be read."""
        if choice.waiting is None:
            if not choice.decisions:
                passage = choice.prompt
            elif held.output.finished and choice.holdback:
                passage = self._response(choice)
            else:
                return False
            if all(extra in choice.extras for extra in passage.extras):
                return False
            choice.waiting = []
            self._tasks.add(task := asyncio.create_task(self._resume(choice, passage)))
            task.add_done_callback(self._tasks.discard)
        choice.waiting.append(held)
        return True

    async def _resume(self, choice: Choice, passage: Passage) -> None:
        assert choice.waiting
        try:
            await self._read_extras(choice, passage)
            waiting, aborted = choice.waiting, []
        except Exception as error:
            log.warning(f"A disguised text's plain form failed with {type(error).__name__}.")
            waiting = [_ending(choice.waiting[0], FinishReason.ERROR)]
            aborted = [waiting[0].output.request_id]
        choice.waiting = None
        for held in waiting:
            aborted += self._dispatch([held], (), {}).reqs_to_abort
        await self.engine.engine_core.abort_requests_async(aborted)

    async def _read_extras(self, choice: Choice, passage: Passage) -> None:
        for extra in passage.extras:
            if extra in choice.extras:
                continue
            start = {RESPONSE_START: extra.start} if extra.side == "response" else None
            params, name = SamplingParams(max_tokens=1, extra_args=start), uuid.uuid4().hex
            found: list[bytes] = []
            token = exchange.set(found)
            try:
                async for _ in self.engine.generate(
                    {"prompt_token_ids": [*extra.ids]}, params, name
                ):
                    pass
            finally:
                exchange.reset(token)
            choice.extras[extra] = reports.unpack(found[0], extra.side, self._scorer)

    def _response(self, choice: Choice, length: int | None = None) -> Passage:
        return self.chat.from_ids(choice.prompt.ids, choice.tokens[:length])

    def _decide(self, choice: Choice, passage: Passage, report: bytes | None) -> Decision:
        if report is None:
            (own,) = self._scorer.finish(passage.side, self._scorer.start(passage.side, 1).maxima)
        else:
            own = reports.unpack(report, passage.side, self._scorer)
        score = highest([own, *(choice.extras[e] for e in passage.extras if e in choice.extras)])
        span = self.chat.span(passage, score.peak, score.part)
        return self.enforcer.decide(self.enforcer.judge.verdict(score, span, passage.unread))


def _ending(held: _Held, reason: Any, stop_reason: Any = None) -> _Held:
    """An output that ends its request, without its token."""
    ending = {"new_token_ids": [], "finish_reason": reason, "stop_reason": stop_reason}
    output = structs.replace(held.output, **ending)
    output.kv_transfer_params = output.new_sampling_mask = output.routed_experts = None
    return _Held(output, None, 0)
