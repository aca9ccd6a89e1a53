"""Copies of the user's runnables that show their callbacks no reply before it is cleared."""

import functools
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from langchain_core.language_models import BaseChatModel, BaseLanguageModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableBinding
from pydantic import BaseModel

from guard.decision.callbacks import in_thread
from guard.integrations.langchain.checker import Checker, Outcome
from guard.integrations.langchain.messages import conversation, reply_of, tagged, unobserved
from guard.streaming.drivers import adrive, drive
from guard.streaming.filters import ReplyFilter
from guard.text.messages import Message
from guard.text.spellings import parse_response


def filtered(model: Runnable[Any, Any], checker: Checker, seen: list[Outcome]) -> Any:
    """A chat model of the same class, whose runs and callbacks get only cleared text.

    The outcome of each reply is added to `seen`. None if `model` is no chat model, bound or not.
    """
    if isinstance(model, RunnableBinding):
        bound = filtered(model.bound, checker, seen)
        return bound and model.model_copy(update={"bound": bound})
    if not isinstance(model, BaseChatModel):
        return None
    copy = model.model_copy(update={"cache": False})  # A cache would answer for the filter too.
    object.__setattr__(copy, "__class__", _filtering(type(model)))
    vars(copy)["_guarded"] = _Guarded(model, checker, seen)
    return copy


def silenced(value: Any) -> Any:
    """A runnable without the callbacks that are attached to it or to its parts."""
    if isinstance(value, list):
        return list(map(silenced, value))
    if isinstance(value, dict):
        return {
            key: silenced(item)
            for key, item in value.items()
            if key != "callbacks" or isinstance(item, Runnable)
        }
    if not isinstance(value, Runnable) or not isinstance(value, BaseModel):
        return value
    update = {name: None if name == "callbacks" else silenced(item) for name, item in value}
    return value.model_copy(update=update)


def runs_a_model(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(runs_a_model, value.values() if isinstance(value, dict) else value))
    if isinstance(value, BaseLanguageModel):
        return True
    return (
        isinstance(value, Runnable) and isinstance(value, BaseModel) and runs_a_model(dict(value))
    )


def reply_filter(checker: Checker, prompt: object) -> ReplyFilter[Any]:
    """For a stream of strings, message chunks, or anything else, which then waits for its end."""
    return ReplyFilter(checker.guard, checker.enforcer, conversation(prompt), _text_of, _reply_of)


def _text_of(chunk: Any) -> str | None:
    if isinstance(chunk, str):
        return chunk
    if not isinstance(chunk, AIMessageChunk) or chunk.tool_call_chunks:
        return None
    # The last chunk must wait for the verdict, which may change how the reply ends.
    if chunk.chunk_position == "last" or chunk.response_metadata.get("finish_reason"):
        return None
    piece = parse_response(chunk)
    text = chunk.text + piece.reasoning
    return text if not piece.media and all(other in text for other in piece.strings()) else None


def _reply_of(chunks: list[Any]) -> Message:
    if all(isinstance(chunk, str) for chunk in chunks):
        return reply_of("".join(chunks))
    if all(isinstance(chunk, AIMessageChunk) for chunk in chunks):
        return reply_of(add_ai_message_chunks(*chunks))
    if len(chunks) == 1:
        return reply_of(chunks[0])
    # A parser's chunks may each repeat all before them.
    texts = dict.fromkeys(text for chunk in chunks for text in reply_of(chunk).strings())
    return reply_of(list(texts))


class _Guarded:
    def __init__(self, model: BaseChatModel, checker: Checker, seen: list[Outcome]) -> None:
        self.model, self.checker, self.seen = model, checker, seen

    def judged(self, messages: list[BaseMessage], result: ChatResult) -> ChatResult:
        generations, blocked = [], False
        for generation in result.generations:
            message = generation.message
            outcome = self.checker.check(
                "response", functools.partial(_exchange, messages, message)
            )
            self.seen.append(outcome)
            info = generation.generation_info
            if outcome.refused:
                usage, info, blocked = getattr(message, "usage_metadata", None), None, True
                message = AIMessage(outcome.refused.reply or "", usage_metadata=usage)
            generations.append(
                ChatGeneration(message=tagged(message, outcome.facts), generation_info=info)
            )
        return ChatResult(
            generations=generations, llm_output=None if blocked else result.llm_output
        )

    def last_chunk(self, held: ReplyFilter[Any]) -> ChatGenerationChunk:
        """Chunks with numbers in their metadata cannot be merged, so one carries the verdict."""
        assert held.decision is not None
        self.seen.append(
            outcome := self.checker.outcome((held.messages, held.reply), held.decision)
        )
        chunk = AIMessageChunk(content=held.decision.reply or "", chunk_position="last")
        return ChatGenerationChunk(message=tagged(chunk, outcome.facts))


def _exchange(messages: list[BaseMessage], reply: BaseMessage) -> tuple[list[Message], Message]:
    return conversation(messages), reply_of(reply)


def _with_info(chunk: ChatGenerationChunk) -> BaseMessage:
    facts = (chunk.generation_info or {}) | chunk.message.response_metadata
    return chunk.message.model_copy(update={"response_metadata": facts})


def _as_generation(message: AIMessageChunk) -> ChatGenerationChunk:
    return ChatGenerationChunk(message=message.model_copy(update={"chunk_position": None}))


@functools.cache
def _filtering(base: type[BaseChatModel]) -> type[BaseChatModel]:
    """The real model does the work, without a run manager, which it would show its tokens to."""

    class Filtering(base):  # type: ignore[misc,valid-type]
        if TYPE_CHECKING:
            _guarded: _Guarded

        # A provider's own event stream would pass `_stream` by.
        _stream_chat_model_events = _astream_chat_model_events = property(lambda self: None)

        def _should_stream(self, **kwargs: Any) -> bool:
            return bool(self._guarded.model._should_stream(**kwargs))

        def _should_use_protocol_streaming(self, **kwargs: Any) -> bool:
            streams = self._should_stream(**kwargs | {"stream": kwargs.get("stream", True)})
            return streams and bool(super()._should_use_protocol_streaming(**kwargs))

        def _generate(self, messages: Any, stop: Any = None, **kwargs: Any) -> ChatResult:
            with unobserved(True):
                result = self._guarded.model._generate(messages, stop=stop, **kwargs)
            return self._guarded.judged(messages, result)

        async def _agenerate(self, messages: Any, stop: Any = None, **kwargs: Any) -> ChatResult:
            with unobserved(True):
                result = await self._guarded.model._agenerate(messages, stop=stop, **kwargs)
            return await in_thread(self._guarded.judged, messages, result)

        def _stream(
            self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
        ) -> Iterator[ChatGenerationChunk]:
            def source() -> Iterator[BaseMessage]:
                with unobserved(True):
                    yield from map(
                        _with_info, self._guarded.model._stream(messages, stop=stop, **kwargs)
                    )

            held = reply_filter(self._guarded.checker, messages)
            yield from map(_as_generation, drive(held, source()))
            yield self._guarded.last_chunk(held)

        async def _astream(
            self, messages: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
        ) -> AsyncIterator[ChatGenerationChunk]:
            async def source() -> AsyncIterator[BaseMessage]:
                with unobserved(True):
                    async for chunk in self._guarded.model._astream(messages, stop=stop, **kwargs):
                        yield _with_info(chunk)

            held = reply_filter(self._guarded.checker, messages)
            async with aclosing(adrive(held, source())) as cleared:
                async for chunk in cleared:
                    yield _as_generation(chunk)
            yield self._guarded.last_chunk(held)

    # Traces name the class.
    Filtering.__name__, Filtering.__module__ = base.__name__, base.__module__
    return Filtering
