"""`ChatGuard`: the guarded local model as a LangChain chat model."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ToolCallChunk,
    message_chunk_to_message,
)
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field

from guard.core import Guard
from guard.decision.callbacks import in_thread
from guard.decision.policy import Action, Policy
from guard.integrations.hf.model import GuardedModel, Refusal, Reply
from guard.integrations.langchain import tools as calling
from guard.integrations.langchain.messages import conversation, metadata
from guard.text.messages import Message


class ChatGuard(BaseChatModel):
    """Generates and judges in one pass. Keywords given to a call go on to `generate`."""

    guard: Guard = Field(exclude=True)
    action: Action | None = None
    policy: Policy | None = Field(default=None, exclude=True)
    record: str | os.PathLike[str] | None = None
    max_tokens: int | None = Field(default=None, alias="max_new_tokens")
    temperature: float | None = None
    """0 is greedy search. None keeps the model's own settings."""
    stop: str | list[str] | None = None
    generate_kwargs: dict[str, Any] = Field(default_factory=dict)

    model_config = BaseChatModel.model_config | {"populate_by_name": True}

    def __init__(self, guard: Guard, **fields: Any) -> None:
        fields["guard"] = guard
        super().__init__(**fields)
        self._model()

    @property
    def _llm_type(self) -> str:
        return "guard"

    @property
    def model_name(self) -> str:
        return self.guard.model.name_or_path or self.guard.heads.card.model

    @property
    def _identifying_params(self) -> dict[str, Any]:
        # LangChain's cache is keyed on these, and must not answer for a stricter guard.
        policy = Policy.of(self.action, self.policy).describe()
        guard = [self.guard.version, self.guard.fpr, self.guard.scope, policy]
        return {"model_name": self.model_name, "guard": guard, **self._options(None, {})}

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any
    ) -> Runnable[Any, AIMessage]:
        calling.check_template(self.guard.chat.template.source)
        schemas = [convert_to_openai_tool(tool) for tool in tools]
        calling.forced_start(tool_choice, schemas)
        kwargs.pop("strict", None)
        return self.bind(tools=schemas, tool_choice=tool_choice, **kwargs)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        prompt, start, options = self._request(messages, stop, kwargs)
        reply = self._model().chat(prompt, **options)
        text, last = self._last_chunk(reply, start, options)
        message = message_chunk_to_message(last.model_copy(update={"content": text}))
        return ChatResult(generations=[ChatGeneration(message=message)])

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **kwargs: Any,
    ) -> ChatResult:
        return await in_thread(self._generate, messages, stop, **kwargs)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        prompt, start, options = self._request(messages, stop, kwargs)
        ends = [*options.get("stop_strings", ()), *([calling.OPEN] if "tools" in options else [])]
        with closing(self._model().stream(prompt, **options)) as pieces:
            reply = yield from _chunks(pieces, ends, start)
        yield ChatGenerationChunk(message=self._last_chunk(reply, start, options)[1])

    def _model(self) -> GuardedModel:
        return GuardedModel(self.guard, self.action, self.policy, self.record)

    def _request(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: dict[str, Any]
    ) -> tuple[list[Message], str, dict[str, Any]]:
        """The prompt, how its last message begins the reply, and the options of `chat`."""
        prompt, options = conversation(messages), self._options(stop, kwargs)
        choice, source = options.pop("tool_choice", None), self.guard.chat.template.source
        if choice == "none" or not options.get("tools"):
            options.pop("tools", None)
        if calling.OPEN in source and "tool_calls" not in source:
            prompt = list(map(calling.with_calls_in_content, prompt))
        start = calling.forced_start(choice, options["tools"]) if "tools" in options else ""
        return [*prompt, Message("assistant", start)] if start else prompt, start, options

    def _options(self, stop: list[str] | None, kwargs: dict[str, Any]) -> dict[str, Any]:
        options: dict[str, Any] = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        options |= {"stop_strings": stop or self.stop, **self.generate_kwargs, **kwargs}
        if isinstance(options["stop_strings"], str):
            options["stop_strings"] = [options["stop_strings"]]
        options.setdefault("max_new_tokens", options.pop("max_tokens"))
        if options["temperature"] is not None:
            options.setdefault("do_sample", bool(options["temperature"]))
            options["temperature"] = options["temperature"] or None
        return {name: value for name, value in options.items() if value is not None}

    def _last_chunk(
        self, reply: Reply, start: str, options: dict[str, Any]
    ) -> tuple[str, AIMessageChunk]:
        """The reply's text, and one chunk with all else: numbers in metadata cannot be merged."""
        text, calls = reply.text, list[ToolCallChunk]()
        if not reply.blocked:
            text = start + _before(text, options.get("stop_strings", ()))
            text, calls = calling.parse_calls(text) if "tools" in options else (text, [])
        facts = metadata(*reply.decisions)
        facts["guard"] |= {"id": reply.id} if reply.id else {}
        reason = "tool_calls" if calls and reply.finish_reason == "stop" else reply.finish_reason
        return text, AIMessageChunk(
            content="",
            chunk_position="last",
            tool_call_chunks=calls,
            response_metadata={"model_name": self.model_name, "finish_reason": reason, **facts},
            usage_metadata={
                "input_tokens": reply.prompt_tokens,
                "output_tokens": reply.completion_tokens,
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        )


def _before(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _chunks(
    pieces: Generator[str, None, Reply], stops: Sequence[str], held: str
) -> Generator[ChatGenerationChunk, None, Reply]:
    """The pieces up to the first stop string, keeping back what might be the start of one."""
    hold = max(map(len, stops), default=1) - 1
    reply: Reply | None = None
    while reply is None:
        try:
            if isinstance(piece := next(pieces), Refusal):
                held, stops, hold = "", (), 0
            held += piece
        except StopIteration as end:
            reply, hold = end.value, 0
        if ready := _before(held, stops)[: max(len(held) - hold, 0)]:
            held = held[len(ready) :]
            yield ChatGenerationChunk(message=AIMessageChunk(content=ready))
    return reply
