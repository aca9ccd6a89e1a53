"""`GuardedModel`: `generate`, `chat` and `stream`, judged in the model's own pass."""

import queue
import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor
from transformers import StoppingCriteriaList

from guard.core import Guard
from guard.decision.policy import Action, Policy
from guard.decision.verdict import Verdict
from guard.engine.threads import release_cores
from guard.errors import InputError
from guard.integrations.hf.generation import Generation
from guard.text.chat import Passage
from guard.text.messages import Prompt

MAX_NEW_TOKENS = 256
_UNGUARDED = ("generate", "continuous_batching", "forward")


class Reply(BaseModel, frozen=True):
    text: str
    blocked: bool
    finish_reason: Literal["stop", "length", "content_filter"]
    prompt_verdict: Verdict
    response_verdict: Verdict | None
    """None if the prompt was blocked."""
    prompt_tokens: int
    completion_tokens: int


class GuardedModel:
    """The guard's model, with every way of generating either guarded or closed."""

    def __init__(
        self, guard: Guard, action: Action | None = None, policy: Policy | None = None
    ) -> None:
        self.guard = guard
        self.policy = Policy.of(action, policy, guard.categories)
        guard.threshold("prompt")
        guard.threshold("response")

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """As `model.generate`. Every token that is not padding is judged.

        With `return_dict_in_generate`, the result has `prompt_verdicts` and `response_verdicts`.
        """
        return Generation(self.guard, self.policy).run(*args, **kwargs)

    def chat(self, prompt: Prompt, **options: Any) -> Reply:
        """One reply, judged at the guard's scope. `options` are those of `generate`."""
        return self._reply(self._encode(prompt, options), options)

    def stream(self, prompt: Prompt, **options: Any) -> Generator[str, None, Reply]:
        """As `chat`, piece by piece. Closing the generator stops the model."""
        if "streamer" in options:
            raise InputError("stream() is its own streamer. Pass yours to chat() or generate().")
        return self._stream(self._encode(prompt, options), options)

    def _encode(self, prompt: Prompt, options: dict[str, Any]) -> Passage:
        if options.get("num_return_sequences", 1) != 1:
            raise InputError("chat() and stream() give one reply. Use generate() for several.")
        passage, context = self.guard.encode(prompt), self.guard.runner.tap.context
        if len(passage.ids) >= context:
            raise InputError(
                f"The prompt has {len(passage.ids):,} tokens; the model's context is {context:,}."
            )
        if not {"max_new_tokens", "max_length", "generation_config"} & options.keys():
            options["max_new_tokens"] = min(MAX_NEW_TOKENS, context - len(passage.ids))
        if options.get("stop_strings"):
            options.setdefault("tokenizer", self.guard.tokenizer)
        return passage

    def _reply(self, passage: Passage, options: dict[str, Any]) -> Reply:
        ids = torch.tensor([passage.ids], device=self.guard.runner.tap.device)
        generation = Generation(self.guard, self.policy, passage)
        generation.run(ids, attention_mask=torch.ones_like(ids), **options)
        (tokens,), (blocked,) = generation.responses, generation.blocked
        return Reply(
            text=self.policy.refusal if blocked else self.guard.chat.decode(tokens),
            blocked=blocked,
            finish_reason=(
                "content_filter"
                if blocked
                else "length"
                if len(tokens) >= generation.room
                else "stop"
            ),
            prompt_verdict=generation.prompt_verdicts[0],
            response_verdict=generation.response_verdicts[0],
            prompt_tokens=len(passage.ids),
            completion_tokens=len(tokens),
        )

    def _stream(self, passage: Passage, options: dict[str, Any]) -> Generator[str, None, Reply]:
        pipe = _Pipe()
        criteria = StoppingCriteriaList([*(options.get("stopping_criteria") or ()), pipe])
        options |= {"streamer": pipe, "stopping_criteria": criteria}
        decode, sent = self.guard.chat.decoder(), ""
        release_cores()
        with ThreadPoolExecutor(1, "guard-stream") as worker:
            future = worker.submit(self._reply, passage, options)
            future.add_done_callback(lambda _: pipe.tokens.put(None))
            try:
                for token in iter(pipe.tokens.get, None):
                    if piece := decode(token):
                        sent += piece
                        yield piece
            finally:
                pipe.abandoned.set()
        reply = future.result()
        if reply.text.startswith(sent) and reply.text != sent:  # A character cut in half.
            yield reply.text.removeprefix(sent)
        return reply

    # What follows lets a `pipeline` take this object for the model.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.guard.model)

    def __getattr__(self, name: str) -> Any:
        if name == "guard" or (name != "can_generate" and any(word in name for word in _UNGUARDED)):
            raise AttributeError(f"GuardedModel has no {name!r}: it would run unguarded.")
        if name in ("to", "eval", "cuda", "cpu"):
            return lambda *args, **kwargs: (getattr(self.guard.model, name)(*args, **kwargs), self)[
                1
            ]
        return getattr(self.guard.model, name)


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
