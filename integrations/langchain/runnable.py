"""`GuardRunnable`: a step before, after or around any model in a chain."""

import copy
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import (
    Runnable,
    RunnableBranch,
    RunnableConfig,
    RunnableSequence,
    RunnableSerializable,
)
from langchain_core.tracers._streaming import _StreamingCallbackHandler

from guard.core import Guard
from guard.decision.callbacks import in_thread
from guard.decision.enforcer import raise_if_asked
from guard.decision.policy import Action, Policy
from guard.decision.verdict import Decision
from guard.defaults import Side
from guard.errors import Blocked, GuardError, InputError
from guard.integrations.langchain.checker import Checker, Exchange, Outcome
from guard.integrations.langchain.messages import conversation, refusal, tagged, text_in
from guard.integrations.langchain.models import runs_a_model
from guard.integrations.langchain.wrapped import Wrapped
from guard.text.chat import NO_PROMPT


class _Refused(NamedTuple):
    message: AIMessage


class GuardRunnable(Runnable[Any, Any]):
    """Passes clean input on as it is. An `AIMessage` is a response; anything else is a prompt.

    `side="response"` is for a model that returns strings. In `guard | llm`, a blocked prompt
    skips the model and gives the refusal. Anywhere else nothing can skip the next step, so a
    blocked prompt raises `Blocked`. From a list of documents, only the blocked ones are dropped.
    """

    def __init__(
        self,
        guard: Guard,
        action: Action | None = None,
        policy: Policy | None = None,
        side: Side | None = None,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        self.guard, self.side = guard, side
        self._checker = Checker(guard, action, policy, record)
        self.policy = self._checker.policy
        self._can_skip, self._records_prompts = False, True

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self.batch([input], config)[0]

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await in_thread(self.invoke, input, config)

    def batch(
        self,
        inputs: list[Any],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        if not inputs:
            return []
        return self._batch_with_config(
            self._judge, inputs, config, return_exceptions=return_exceptions
        )

    async def abatch(
        self,
        inputs: list[Any],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        return await in_thread(self.batch, inputs, config, return_exceptions=return_exceptions)

    async def atransform(
        self, input: AsyncIterator[Any], config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """A sequence starts its last step first, so no earlier one has run yet."""
        handlers = getattr((config or {}).get("callbacks"), "handlers", ())
        shows_events = any(isinstance(h, _StreamingCallbackHandler) for h in handlers)
        stops = self.side != "prompt" and not self._can_skip and self.policy.can_stop("response")
        if shows_events and stops and runs_a_model(list(_steps_before(input))):
            raise InputError(
                "These events would show the model's reply before Guard has judged it. "
                "In place of `llm | step`, use `step.wrap(llm)`."
            )
        async for output in super().atransform(input, config, **kwargs):
            yield output

    def __or__(self, other: Any) -> RunnableSerializable[Any, Any]:
        return self._before(other, records=True)

    def wrap(self, model: Runnable[Any, Any]) -> Runnable[Any, Any]:
        """Guard both sides of `model`. No callback or event sees its reply before it is cleared."""
        return self._before(Wrapped(model, self._checker), records=False)

    def _before(self, other: Any, records: bool) -> RunnableSerializable[Any, Any]:
        screen = copy.copy(self)
        screen._can_skip, screen._records_prompts = True, records
        return RunnableSequence(screen, RunnableBranch((_is_refused, _refusal_of), other))

    def _judge(self, inputs: Sequence[Any]) -> list[Any]:
        """A bad or blocked input becomes its own exception, and its batch-mates go on."""
        parts = [list(self._parts(value)) for value in inputs]
        asked = [part for own in parts for part in own]
        outcomes = iter(self._checker.check_all(asked, self._records_prompts))
        results = []
        for value, own in zip(inputs, parts, strict=True):
            try:
                results.append(self._answer(value, list(islice(outcomes, len(own)))))
            except GuardError as error:
                results.append(error)
        return results

    def _parts(self, value: Any) -> Iterator[tuple[Side, Callable[[], Exchange]]]:
        """What to judge of a value, in the order in which `_rebuilt` goes through it."""
        if isinstance(value, dict):
            for item in value.values():
                yield from self._parts(item if _is_known(item) else text_in(item))
        elif _are_documents(value):
            for document in value:
                yield "prompt", partial(_exchange, document, "prompt")
        else:
            side = self.side or ("response" if isinstance(value, AIMessage) else "prompt")
            yield side, partial(_exchange, value, side)

    def _answer(self, value: Any, found: list[Outcome | InputError]) -> Any:
        outcomes = []
        for outcome in found:
            if isinstance(outcome, InputError):
                raise outcome
            if outcome.decision:
                raise_if_asked(outcome.decision)
            outcomes.append(outcome)
        try:
            return _rebuilt(value, iter(outcomes))
        except _PromptRefused as stop:
            if not self._can_skip:
                raise Blocked(stop.decision.verdict) from None
            return _Refused(tagged(refusal(stop.decision), stop.facts))


class _PromptRefused(Exception):
    def __init__(self, decision: Decision, facts: dict[str, Any]) -> None:
        self.decision, self.facts = decision, facts


def _rebuilt(value: Any, outcomes: Iterator[Outcome]) -> Any:
    if isinstance(value, dict):
        return {key: _rebuilt(item, outcomes) for key, item in value.items()}
    if _are_documents(value):
        return [
            document.model_copy(update={"metadata": document.metadata | outcome.facts})
            if outcome.decision is None or outcome.decision.action
            else document
            for document, outcome in zip(value, outcomes, strict=False)
            if not outcome.refused
        ]
    outcome = next(outcomes)
    if decision := outcome.refused:
        if decision.verdict.side == "prompt":
            raise _PromptRefused(decision, outcome.facts)
        if isinstance(value, str):
            return decision.reply
        value = refusal(decision)
    return tagged(value, outcome.facts) if isinstance(value, BaseMessage) else value


def _exchange(value: Any, side: Side) -> Exchange:
    if isinstance(value, Document):
        # Its metadata may go into a prompt too. Ids and file names there are no text.
        notes = [line for line in text_in(value.metadata).splitlines() if " " in line]
        value = "\n".join([value.page_content, *notes])
    messages = conversation(value)
    return (messages, None) if side == "prompt" else (messages[:-1] or [NO_PROMPT], messages[-1])


def _are_documents(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Document) for item in value)


def _is_known(value: Any) -> bool:
    is_chat = isinstance(value, list) and all(isinstance(item, BaseMessage) for item in value)
    return (
        is_chat or _are_documents(value) or isinstance(value, str | dict | BaseMessage | Document)
    )


def _steps_before(stream: Any) -> Iterator[Any]:
    """LangChain tells a step nothing of those before it, but their generators hold their owners."""
    while frame := getattr(stream, "ag_frame", None):
        yield frame.f_locals.get("self")
        stream = frame.f_locals.get("input")


def _is_refused(value: Any) -> bool:
    return isinstance(value, _Refused)


def _refusal_of(refused: _Refused) -> AIMessage:
    return refused.message
