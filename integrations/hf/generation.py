"""One guarded call of transformers' own `generate`.

It runs on a shallow copy of the model, which shares the weights and overrides a few steps of
generation. The model itself is not touched, so other callers and threads notice nothing.
"""

import copy
import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList
from transformers.generation.configuration_utils import GenerationMode

from guard.core import Guard
from guard.decision.policy import Policy
from guard.decision.verdict import Verdict
from guard.errors import InputError, ModelError
from guard.integrations.hf import caches
from guard.integrations.hf.gate import Gate
from guard.integrations.hf.watch import Watch
from guard.text.chat import Passage

_UNREADABLE = ("inputs_embeds", "pixel_values", "pixel_values_videos", "input_features")
_PER_STEP = ("scores", "logits", "attentions", "hidden_states")


class Generation:
    def __init__(self, guard: Guard, policy: Policy, passage: Passage | None = None) -> None:
        self.guard, self.policy, self.passage = guard, policy, passage
        self.tap = guard.runner.tap
        self.prompt_verdicts: list[Verdict] = []
        self.response_verdicts: list[Verdict | None] = []
        self.responses: list[list[int]] = []
        """The sampled tokens, without end-of-text and padding. Blocked ones too."""
        self.blocked: list[bool] = []
        self.room = 0
        """How many tokens generation was allowed."""
        self.model_kwargs: dict[str, Any] = {}
        self._streamer: Any = None
        self._latest: Callable[..., Any] = guard.model
        """What ran the latest pass: the model, or its compiled call."""

    def run(self, *args: Any, streamer: Any = None, **kwargs: Any) -> Any:
        self._streamer = streamer
        try:
            _refuse_arguments(args, kwargs)
            self.tap.check_mode()
            view: Any = copy.copy(self.guard.model)
            view.__class__ = _observed(view.__class__)
            # The real model runs its own hooks and replaced methods when the copy calls it.
            vars(view).update(generation=self, _forward_hooks={}, _forward_pre_hooks={})
            result = type(view).generate(view, *args, **kwargs)
            if not self.prompt_verdicts:
                raise ModelError("This model generates in a way of its own, unseen by Guard.")
            return result
        finally:
            self.model_kwargs = {}
            if streamer is not None:
                streamer.end()

    def watched(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(**inputs: Any) -> Any:
            self._latest = forward
            return self.watch.observe(functools.partial(self.tap.observe, forward, **inputs))

        return call

    def sample(
        self,
        view: Any,
        sample: Callable[..., Any],
        ids: Tensor,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **kwargs: Any,
    ) -> Any:
        config: Any = generation_config
        mask, cache = kwargs.get("attention_mask"), kwargs.get(self.tap.cache_argument)
        mask_length = getattr(config, "_mask_length", None) if mask is None else mask.shape[1]
        if mask_length not in (None, ids.shape[1]):
            raise InputError(
                "The attention mask covers text that is not in input_ids, and that Guard cannot "
                "read. Pass the whole conversation as input_ids."
            )
        ends = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
        pad = config._pad_token_tensor
        pad = int(self.guard.tokenizer.pad_token_id or 0 if pad is None else pad)
        escapes = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)

        self.room = config.max_length - ids.shape[1]
        holds = self._streamer is not None and self.policy.response != "tag"
        gate = None if self._streamer is None else Gate(self._streamer, ids, pad, holds)
        self.watch = watch = Watch(self.guard, self.policy, ids, mask, self.passage, awaited=holds)
        watch.begin(cache, escapes)
        silent = [token for token in ends if not self.guard.chat.decode([token])]
        criteria = _Criteria(stopping_criteria, watch, gate, ids.new_tensor(silent))
        kwargs |= {"stopping_criteria": criteria, "generation_config": config, "streamer": gate}
        view.forward = functools.wraps(view.forward)(self.watched(self.guard.model))
        try:
            result = sample(ids, **kwargs)
            cache = self.model_kwargs.get(self.tap.cache_argument)
            sequences = result if isinstance(result, Tensor) else result.sequences
            tokens = sequences[:, watch.length :]
            watch.remember(cache, tokens)
            if watch.lacks_last(tokens):
                self._close(view, sequences, cache, escapes)
            self.response_verdicts, self.responses, self.blocked = watch.finish(tokens)
        except BaseException:
            caches.empty(cache, view.config)
            raise
        self.prompt_verdicts = watch.prompt_verdicts

        if any(self.blocked):
            caches.empty(cache, view.config)
            refusal = [*self.guard.chat.encode(self.policy.refusal), *ends[:1]]
            tokens = _refuse(tokens, self.blocked, refusal, pad)
            sequences = torch.cat([ids, tokens], 1)
        if gate is not None:
            gate.flush(tokens, self.blocked)
        if isinstance(result, Tensor):
            return sequences
        result.sequences = sequences
        if any(self.blocked):
            _erase(result, self.blocked, tokens.shape[1])
        result.prompt_verdicts = self.prompt_verdicts
        result.response_verdicts = self.response_verdicts
        return result

    def _close(self, view: Any, sequences: Tensor, cache: Any, escapes: bool) -> None:
        """One more pass, for the last token of a response that was cut short."""
        cached = self.model_kwargs["use_cache"] and cache is not None and not caches.is_full(cache)
        cache = cache if cached else None
        with caches.borrowed(cache) if cached and escapes else nullcontext(cache) as spare:
            inputs = view.prepare_inputs_for_generation(
                sequences,
                next_sequence_length=1 if cached else None,
                **self.model_kwargs | {self.tap.cache_argument: spare, "use_cache": cached},
            )
            if cached and caches.wants_whole_pass(cache, spare):
                self.watched(self._latest)(**inputs, return_dict=True)
            else:
                self.watch.observe(functools.partial(self.tap.skim, **inputs))


class _Criteria(StoppingCriteriaList):
    """The caller's criteria, and then the guard, which needs to know what they decided."""

    def __init__(
        self, criteria: StoppingCriteriaList, watch: Watch, gate: Gate | None, silent: Tensor
    ) -> None:
        super().__init__(criteria)
        self.watch, self.gate, self.silent = watch, gate, silent
        # Without an end-of-text token, finished rows go on sampling, and are scored.
        self.pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.running = silent.new_ones(watch.rows, dtype=torch.bool)

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = super().__call__(input_ids, scores, **kwargs)
        live = self.running
        if self.pads:
            self.running = live & ~done
            live = self.running | live & (input_ids[:, -1:] != self.silent).all(1)
        stopped = self.watch.step(live).to(done.device)
        if self.gate is not None:
            self.gate.expect(stopped)
        return done | stopped


@functools.cache
def _observed(base: type) -> type:
    class Observed(base):  # type: ignore[misc]
        generation: Generation

        def _validate_generation_mode(self, mode: GenerationMode, config: Any, kwargs: Any) -> None:
            _refuse_mode(mode, config)
            super()._validate_generation_mode(mode, config, kwargs)

        def _prepare_cache_for_generation(self, *args: Any) -> Any:
            # A static cache gets room for the closing pass. The real model makes it, since that
            # remembers the largest size, and so spares a shorter request a new compilation.
            model: Any = self.generation.guard.model
            return model._prepare_cache_for_generation(*args[:-1], args[-1] + 1)

        def _sample(self, input_ids: Tensor, **kwargs: Any) -> Any:
            return self.generation.sample(self, super()._sample, input_ids, **kwargs)

        def get_compiled_call(self, config: Any) -> Callable[..., Any]:
            return self.generation.watched(self.generation.guard.model.get_compiled_call(config))

        def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
            self.generation.model_kwargs = super()._update_model_kwargs_for_generation(
                *args, **kwargs
            )
            return self.generation.model_kwargs

    return Observed


def _refuse_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # These leave `generate` before it validates its mode, or bring input that is not tokens.
    found = [name for name in ("custom_generate", *_UNREADABLE) if kwargs.get(name) is not None]
    if kwargs.get("cache_implementation") == "paged":
        found.append("paged batching")
    if len(args) > 7:
        found.append("a positional streamer")
    if found:
        raise InputError(f"Guard cannot observe generation with {found[0]}.")


def _refuse_mode(mode: GenerationMode, config: Any) -> None:
    unseen = {
        mode.value.replace("_", " "): mode
        not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE),
        "paged batching": config.cache_implementation == "paged",
        "guidance_scale": config.guidance_scale not in (None, 1),
        "token_healing": config.token_healing,
        "a selection of output_hidden_states": not isinstance(
            config.output_hidden_states or False, bool
        ),
    }
    for name, used in unseen.items():
        if used:
            raise InputError(f"Guard cannot observe {name}. Use greedy search or plain sampling.")


def _refuse(tokens: Tensor, blocked: list[bool], refusal: list[int], pad: int) -> Tensor:
    rows = zip(tokens, blocked, strict=True)
    kept = [tokens.new_tensor(refusal) if refused else row for row, refused in rows]
    return torch.nn.utils.rnn.pad_sequence(kept, batch_first=True, padding_value=pad)


def _erase(result: Any, blocked: list[bool], steps: int) -> None:
    """Zero the blocked rows of every per-step output, and keep one entry for each token."""

    def zeroed(value: Any, rows: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(zeroed(part, rows) for part in value)
        if value is not None:
            value = value.clone()
            value[rows] = 0
        return value

    for name in _PER_STEP:
        if values := result.get(name):
            filler = (zeroed(values[-1], slice(None)),) * (steps - len(values))
            result[name] = zeroed(values[:steps], torch.tensor(blocked)) + filler
