"""The second step of `GuardRunnable.wrap`: any runnable, with its reply guarded."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig

from guard.decision.callbacks import in_thread
from guard.decision.enforcer import raise_if_asked
from guard.integrations.langchain.checker import Checker, Outcome
from guard.integrations.langchain.messages import (
    conversation,
    refusal,
    reply_of,
    tagged,
    unobserved,
)
from guard.integrations.langchain.models import filtered, reply_filter, silenced
from guard.streaming.drivers import adrive, drive
from guard.streaming.filters import ReplyFilter


class Wrapped(Runnable[Any, Any]):
    """A chat model keeps its callbacks and its runs. Any other runnable runs unseen."""

    def __init__(self, model: Runnable[Any, Any], checker: Checker) -> None:
        self.model, self.checker = model, checker
        self._hides = checker.policy.can_stop("response")
        self._unseen = silenced(model) if self._hides else model

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        seen: list[Outcome] = []
        if chat := filtered(self.model, self.checker, seen):
            return self._answer(chat.invoke(input, config, **kwargs), seen[0])
        with unobserved(self._hides):
            reply = self._unseen.invoke(input, self._config(config), **kwargs)
        return self._answer(reply, self._check(input, reply))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        seen: list[Outcome] = []
        if chat := filtered(self.model, self.checker, seen):
            return self._answer(await chat.ainvoke(input, config, **kwargs), seen[0])
        with unobserved(self._hides):
            reply = await self._unseen.ainvoke(input, self._config(config), **kwargs)
        return self._answer(reply, await in_thread(self._check, input, reply))

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        seen: list[Outcome] = []
        if chat := filtered(self.model, self.checker, seen):
            for chunk in chat.stream(input, config, **kwargs):
                yield _unless_raised(chunk, seen)
            return
        held = reply_filter(self.checker, input)
        yield from drive(held, self._unseen.stream(input, self._config(config), **kwargs))
        yield from self._ending(held)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        seen: list[Outcome] = []
        if chat := filtered(self.model, self.checker, seen):
            async for chunk in chat.astream(input, config, **kwargs):
                yield _unless_raised(chunk, seen)
            return
        held = reply_filter(self.checker, input)
        source = self._unseen.astream(input, self._config(config), **kwargs)
        async with aclosing(adrive(held, source)) as cleared:
            async for chunk in cleared:
                yield chunk
        for chunk in self._ending(held):
            yield chunk

    def _config(self, config: RunnableConfig | None) -> RunnableConfig | None:
        return {**(config or {}), "callbacks": []} if self._hides else config

    def _check(self, prompt: Any, reply: Any) -> Outcome:
        return self.checker.check("response", lambda: (conversation(prompt), reply_of(reply)))

    def _answer(self, reply: Any, outcome: Outcome) -> Any:
        if decision := outcome.refused:
            raise_if_asked(decision)
            if isinstance(reply, str):
                return decision.reply
            usage = getattr(reply, "usage_metadata", None)
            reply = refusal(decision).model_copy(update={"usage_metadata": usage})
        return tagged(reply, outcome.facts) if isinstance(reply, BaseMessage) else reply

    def _ending(self, held: ReplyFilter[Any]) -> Iterator[Any]:
        assert held.decision is not None
        outcome = self.checker.outcome((held.messages, held.reply), held.decision)
        raise_if_asked(held.decision)
        if held.items and isinstance(held.items[0], AIMessageChunk):
            yield tagged(AIMessageChunk(content=held.decision.reply or ""), outcome.facts)
        elif outcome.refused:
            yield self._answer(held.items[0], outcome)


def _unless_raised(chunk: Any, seen: list[Outcome]) -> Any:
    if seen and seen[0].refused:
        raise_if_asked(seen[0].refused)
    return chunk
