"""`GuardedModel`: `generate`, `chat` and `stream`, judged in the model's own pass."""

import os
import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel
from torch import Tensor
from transformers import StoppingCriteriaList

from guard.core import Guard
from guard.decision.policy import Action, Policy
from guard.decision.verdict import Decision, Verdict
from guard.engine.threads import release_cores
from guard.errors import InputError
from guard.integrations.hf import overrides
from guard.integrations.hf.generation import Generation, Row
from guard.text.messages import Message
from guard.text.passage import Passage
from guard.text.spellings import Prompt, parse_prompt

MAX_NEW_TOKENS = 256
# Facts about the model, and methods that return the model itself. All else stays out of reach.
_READABLE = frozenset(
    "can_generate config device dtype generation_config hf_device_map input_modalities "
    "main_input_name name_or_path num_parameters get_memory_footprint output_modalities "
    "save_pretrained training".split()
)
_CHAINED = frozenset(
    "bfloat16 cpu cuda double eval float half requires_grad_ to train type".split()
)


class Reply(BaseModel, frozen=True):
    text: str
    blocked: bool
    finish_reason: Literal["stop", "length", "content_filter"]
    prompt_verdict: Verdict
    response_verdict: Verdict | None
    """None if the prompt was blocked."""
    prompt_tokens: int
    completion_tokens: int
    decisions: list[Decision]
    """What the policy made of each verdict."""
    id: str | None = None
    """Of the exchange's row in the record."""


class Refusal(str):
    """The last piece of a stream that was blocked."""


class GuardedModel:
    """The guard's model, with every way of generating either guarded or closed."""

    def __init__(
        self,
        guard: Guard,
        action: Action | None = None,
        policy: Policy | None = None,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        overrides.check_signatures()
        guard.threshold("prompt")
        guard.threshold("response")
        self.guard, self._enforcer = guard, guard.enforcer(action, policy)
        self.policy, self._recorder = self._enforcer.policy, guard.recorder(record)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As `model.generate`. Every token that is not padding is judged.

        With `return_dict_in_generate`, the result has `prompt_verdicts` and `response_verdicts`.
        """
        generation = Generation(self.guard, self._enforcer)
        try:
            return generation.run(*args, **kwargs)
        finally:
            for row in generation.rows if self._recorder else ():
                self._record([Message("user", self.guard.chat.codec.decode(row.prompt.ids))], row)

    def chat(self, prompt: Prompt, **options: Any) -> Reply:
        """One reply, judged at the guard's scope. `options` are `tools` and `generate`'s."""
        return self._reply(*self._encode(prompt, options), options)

    def stream(self, prompt: Prompt, **options: Any) -> Generator[str, None, Reply]:
        """As `chat`, piece by piece. Closing the generator stops the model."""
        if "streamer" in options:
            raise InputError("stream() is its own streamer. Pass yours to chat() or generate().")
        return self._stream(*self._encode(prompt, options), options)

    def _encode(self, prompt: Prompt, options: dict[str, Any]) -> tuple[list[Message], Passage]:
        if options.get("num_return_sequences", 1) != 1:
            raise InputError("chat() and stream() give one reply. Use generate() for several.")
        messages, chat, context = parse_prompt(prompt), self.guard.chat, self.guard.tap.context
        if tools := options.pop("tools", None):
            chat = chat.with_options({"tools": list(tools)})
        passage = chat.prompt(messages, self.guard.scope)
        if len(passage.ids) >= context:
            raise InputError(
                f"The prompt has {len(passage.ids):,} tokens; the model's context is {context:,}."
            )
        if not {"max_new_tokens", "max_length", "generation_config"} & options.keys():
            options["max_new_tokens"] = min(MAX_NEW_TOKENS, context - len(passage.ids))
        if options.get("stop_strings"):
            options.setdefault("tokenizer", self.guard.tokenizer)
        return messages, passage

    def _reply(self, messages: list[Message], passage: Passage, options: dict[str, Any]) -> Reply:
        self.guard.refresh()
        ids = torch.tensor([passage.ids], device=self.guard.tap.device)
        generation = Generation(self.guard, self._enforcer, passage)
        generation.streams_refusals = not isinstance(options.get("streamer"), _Pipe)
        try:
            generation.run(ids, attention_mask=torch.ones_like(ids), **options)
        finally:
            names = [self._record(messages, row) for row in generation.rows]
        (row,) = generation.rows
        outcome, (prompt_verdict, response_verdict) = row.outcome, row.verdicts
        reason: Literal["stop", "length"] = (
            "length" if len(row.tokens) >= generation.room else "stop"
        )
        return Reply(
            text=self.guard.chat.codec.decode(row.tokens)
            if outcome.reply is None
            else outcome.reply,
            blocked=outcome.blocked,
            finish_reason="content_filter" if outcome.blocked else reason,
            prompt_verdict=prompt_verdict,
            response_verdict=response_verdict,
            prompt_tokens=len(passage.ids),
            completion_tokens=len(row.tokens),
            decisions=row.decisions,
            id=names[0],
        )

    def _record(self, messages: list[Message], row: Row) -> str | None:
        if self._recorder is None:
            return None
        reply = Message("assistant", self.guard.chat.codec.decode(row.tokens))
        return self._recorder.write(messages, reply if row.decisions[1:] else None, row.decisions)

    def _stream(
        self, messages: list[Message], passage: Passage, options: dict[str, Any]
    ) -> Generator[str, None, Reply]:
        pipe = _Pipe()
        criteria = StoppingCriteriaList([*(options.get("stopping_criteria") or ()), pipe])
        options |= {"streamer": pipe, "stopping_criteria": criteria}
        decode, sent = self.guard.chat.codec.decoder(), ""
        release_cores()
        with ThreadPoolExecutor(1, "guard-stream") as worker:
            future = worker.submit(copy_context().run, self._reply, messages, passage, options)
            future.add_done_callback(lambda _: pipe.tokens.put(None))
            try:
                for token in iter(pipe.tokens.get, None):
                    if piece := decode(token):
                        sent += piece
                        yield piece
            finally:
                pipe.abandoned.set()
        reply = future.result()
        if reply.blocked:
            yield Refusal(reply.text)
        elif reply.text.startswith(sent) and reply.text != sent:  # A character cut in half.
            yield reply.text.removeprefix(sent)
        return reply

    # What follows lets a `pipeline` take this object for the model.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.guard.model)

    def __getattr__(self, name: str) -> Any:
        if name in _READABLE:
            return getattr(self.guard.model, name)
        if name in _CHAINED:
            return partial(self._chained, getattr(self.guard.model, name))
        raise AttributeError(
            f"GuardedModel has no {name!r}, lest it run unguarded. The bare model is guard.model."
        )

    def _chained(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> Self:
        method(*args, **kwargs)
        return self


class _Pipe:
    """A streamer that carries tokens to the consumer, and a criterion that stops if it leaves."""

    def __init__(self) -> None:
        self.tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self.abandoned = threading.Event()

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim == 1:  # The prompt has two dimensions.
            self.tokens.put(int(tokens))

    def end(self) -> None:
        """The stream ends when the reply is ready, a moment later."""

    def __call__(self, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return input_ids.new_full((1,), self.abandoned.is_set(), dtype=torch.bool)
