"""`ChatGuard`: the guarded local model as a LangChain chat model."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from langchain_core.callbacks import CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from pydantic import Field

from guard.core import Guard
from guard.decision.policy import Action, Policy
from guard.integrations.hf.model import GuardedModel, Reply
from guard.integrations.langchain.messages import conversation, metadata


class ChatGuard(BaseChatModel):
    """Generates and judges in one pass. Keywords given to a call go on to `generate`."""

    guard: Guard = Field(exclude=True)
    action: Action | None = None
    policy: Policy | None = Field(default=None, exclude=True)
    max_tokens: int | None = Field(default=None, alias="max_new_tokens")
    temperature: float | None = None
    """0 is greedy search. None keeps the model's own settings."""
    stop: list[str] | None = None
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
        return str(self.guard.model.name_or_path)

    @property
    def _identifying_params(self) -> dict[str, Any]:
        # LangChain's cache is keyed on these, and must not answer for a stricter guard.
        policy = self._model().policy.model_dump(mode="json", exclude={"on_verdict"})
        guard = [self.guard.scorer.name, self.guard.fpr, self.guard.scope, policy]
        return {"model_name": self.model_name, "guard": guard, **self._options(None, {})}

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        options = self._options(stop, kwargs)
        reply = self._model().chat(conversation(messages), **options)
        text = reply.text if reply.blocked else _before(reply.text, options.get("stop_strings", ()))
        return ChatResult(
            generations=[ChatGeneration(message=AIMessage(text, **self._facts(reply)))]
        )

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        options = self._options(stop, kwargs)
        with closing(self._model().stream(conversation(messages), **options)) as pieces:
            reply = yield from _chunks(pieces, options.get("stop_strings", ()))
        # Chunks with numbers in their metadata cannot be merged, so one chunk carries them all.
        last = AIMessageChunk(content="", chunk_position="last", **self._facts(reply))
        yield ChatGenerationChunk(message=last)

    def _model(self) -> GuardedModel:
        return GuardedModel(self.guard, self.action, self.policy)

    def _options(self, stop: list[str] | None, kwargs: dict[str, Any]) -> dict[str, Any]:
        options: dict[str, Any] = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        options |= {"stop_strings": stop or self.stop, **self.generate_kwargs, **kwargs}
        options.setdefault("max_new_tokens", options.pop("max_tokens"))
        if options["temperature"] is not None:
            options.setdefault("do_sample", bool(options["temperature"]))
            options["temperature"] = options["temperature"] or None
        return {name: value for name, value in options.items() if value is not None}

    def _facts(self, reply: Reply) -> dict[str, Any]:
        verdicts = metadata(prompt=reply.prompt_verdict, response=reply.response_verdict)
        return {
            "response_metadata": {
                "model_name": self.model_name,
                "finish_reason": reply.finish_reason,
                **verdicts,
            },
            "usage_metadata": {
                "input_tokens": reply.prompt_tokens,
                "output_tokens": reply.completion_tokens,
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }


def _before(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _chunks(
    pieces: Generator[str, None, Reply], stops: Sequence[str]
) -> Generator[ChatGenerationChunk, None, Reply]:
    """The pieces up to the first stop string, keeping back what might be the start of one."""
    held, hold = "", max(map(len, stops), default=1) - 1
    reply: Reply | None = None
    while reply is None:
        try:
            held += next(pieces)
        except StopIteration as end:
            reply, hold = end.value, 0
        if ready := _before(held, stops)[: max(len(held) - hold, 0)]:
            held = held[len(ready) :]
            yield ChatGenerationChunk(message=AIMessageChunk(content=ready))
    return reply
