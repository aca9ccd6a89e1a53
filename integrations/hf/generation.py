"""One guarded call of transformers' own `generate`."""

import functools
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList

from guard.core import Guard
from guard.decision.enforcer import Enforcer, raise_if_asked
from guard.decision.holdback import Holdback
from guard.decision.verdict import Decision, Verdict
from guard.errors import InputError, ModelError
from guard.integrations.hf import caches, outputs, overrides
from guard.integrations.hf.decoding import Decoding, History
from guard.integrations.hf.prefill import Prefill, Seen
from guard.integrations.hf.streamer import HeldStreamer
from guard.text.passage import Passage

_MEDIA = {
    "image": re.compile(
        r"pixel_values|image_(embeds|features|patches|hidden_states)|mm_encoder_outputs"
    ),
    "video": re.compile(r"pixel_values_videos"),
    "audio": re.compile(r"input_(features|values)|audio_(embeds|values)"),
}
"""The arguments of `generate` that bring each kind."""


@dataclass
class Row:
    prompt: Passage
    decisions: list[Decision] = field(default_factory=list)
    """The prompt's, and then the response's unless the prompt was blocked."""
    tokens: list[int] = field(default_factory=list)
    """Those sampled, without end-of-text and padding. Blocked ones too."""

    @property
    def outcome(self) -> Decision:
        return self.decisions[-1]

    @property
    def verdicts(self) -> tuple[Verdict, Verdict | None]:
        prompt, *response = (decision.verdict for decision in self.decisions)
        return prompt, next(iter(response), None)


class Generation:
    """`passage` is what to judge of every row's prompt; by default, all that is not padding."""

    def __init__(self, guard: Guard, enforcer: Enforcer, passage: Passage | None = None) -> None:
        self.guard, self.enforcer, self.passage = guard, enforcer, passage
        self.rows: list[Row] = []
        self.streams_refusals = True
        self.room = 0
        """How many tokens generation was allowed."""
        self.model_kwargs: dict[str, Any] = {}
        self._streamer: Any = None
        self._media: tuple[str, ...] = ()
        self._phase: Prefill | Decoding
        self._latest: Callable[..., Any] = guard.model
        """What ran the latest pass: the model, or its compiled call."""

    def run(self, *args: Any, streamer: Any = None, **kwargs: Any) -> Any:
        self._streamer = streamer
        given = [name for name, value in kwargs.items() if value is not None]
        self._media = tuple(k for k, names in _MEDIA.items() if any(map(names.fullmatch, given)))
        try:
            overrides.refuse_arguments(args, kwargs)
            self.guard.tap.check_mode()
            self.guard.refresh()
            view = overrides.observed_copy(self.guard.model, self)
            result = type(view).generate(view, *args, **kwargs)
            if not self.rows:
                raise ModelError("This model generates in a way of its own, unseen by Guard.")
            return result
        finally:
            self.model_kwargs = {}
            if streamer is not None:
                streamer.end()

    def watched(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(**inputs: Any) -> Any:
            self._latest = forward
            return self._phase.observe(functools.partial(self.guard.tap.observe, forward, **inputs))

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
        codec, cache = self.guard.chat.codec, kwargs.get(self.guard.tap.cache_argument)
        ends = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
        pad = config._pad_token_tensor
        pad = int(self.guard.tokenizer.pad_token_id or 0 if pad is None else pad)
        escapes = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        self.room = config.max_length - ids.shape[1]
        self._phase = prefill = self._prefill(ids, config, kwargs)

        held = None
        if self._streamer is not None:
            holdbacks = [Holdback(self.guard.chat) for _ in ids if self._is_awaited]
            held = HeldStreamer(self._streamer, ids, pad, holdbacks)
        silent = ids.new_tensor([token for token in ends if not codec.decode([token])])
        step = functools.partial(self._step, escapes)
        criteria = _Criteria(stopping_criteria, step, held, len(ids), silent)
        kwargs |= {"stopping_criteria": criteria, "generation_config": config, "streamer": held}
        view.forward = functools.wraps(view.forward)(self.watched(self.guard.model))
        try:
            result = sample(ids, **kwargs)
            cache = self.model_kwargs.get(self.guard.tap.cache_argument)
            sequences = result if isinstance(result, Tensor) else result.sequences
            self._finish(view, prefill, sequences, cache, escapes)
        except BaseException:
            caches.empty(cache, view.config)
            raise

        tokens, blocked = sequences[:, ids.shape[1] :], [row.outcome.blocked for row in self.rows]
        if any(blocked):
            caches.empty(cache, view.config)
            replies = (row.outcome.reply for row in self.rows)
            refusals = [None if r is None else [*codec.encode(r), *ends[:1]] for r in replies]
            tokens = outputs.refuse(tokens, refusals, pad)
            sequences = torch.cat([ids, tokens], 1)
        if held is not None and (self.streams_refusals or not all(blocked)):
            held.flush(tokens, blocked)
        if isinstance(result, Tensor):
            return sequences
        result.sequences = sequences
        if any(blocked):
            outputs.erase(result, blocked, tokens.shape[1])
        verdicts = zip(*(row.verdicts for row in self.rows), strict=True)
        result.prompt_verdicts, result.response_verdicts = map(list, verdicts)
        return result

    @property
    def _is_awaited(self) -> bool:
        return self._streamer is not None and self.enforcer.policy.can_stop("response")

    def _prefill(self, ids: Tensor, config: Any, kwargs: dict[str, Any]) -> Prefill:
        mask = kwargs.get("attention_mask")
        mask_length = getattr(config, "_mask_length", None) if mask is None else mask.shape[1]
        if mask_length not in (None, ids.shape[1]):
            raise InputError(
                "The attention mask covers text that is not in input_ids, and that Guard cannot "
                "read. Pass the whole conversation as input_ids."
            )
        ids = ids.cpu() if mask is None else ids.cpu().masked_fill(~mask.bool().cpu(), -1)
        if self._media:  # Their placeholders hold no text.
            names = (f"{kind}_token_id" for kind in self._media)
            stand_ins = [getattr(self.guard.model.config, name, None) or -1 for name in names]
            ids = ids.masked_fill(torch.isin(ids, torch.tensor(stand_ins)), -1)
        prompts = [self.passage or self.guard.chat.from_ids(row[row >= 0].tolist()) for row in ids]
        prompts = [replace(prompt, unread=prompt.unread + self._media) for prompt in prompts]
        return Prefill(self.guard, ids, prompts, kwargs.get(self.guard.tap.cache_argument))

    def _step(self, escapes: bool, live: Tensor) -> Tensor:
        if isinstance(prefill := self._phase, Prefill):
            scorer, prompts = self.guard.scorer, prefill.prompts
            verdicts = map(self.guard.verdict, prompts, prefill.scores())
            decisions = [self.enforcer.report(verdict) for verdict in verdicts]
            self.rows = [Row(p, [d]) for p, d in zip(prompts, decisions, strict=True)]
            for decision in decisions:
                raise_if_asked(decision)
            history = None
            if escapes and prompts[0].start == 0:
                history = History(prefill.state, (prefill.ids >= 0).sum(1).to(scorer.device))
            stops = self.enforcer.policy.can_stop("response")
            tripped = self.enforcer.tripwire(scorer.device) if stops else None
            refused = [decision.blocked for decision in decisions]
            self._phase = Decoding(scorer, refused, tripped, self._is_awaited, history)
        assert isinstance(self._phase, Decoding)
        return self._phase.step(live)

    def _finish(
        self, view: Any, prefill: Prefill, sequences: Tensor, cache: Any, escapes: bool
    ) -> None:
        decoding, guard = self._phase, self.guard
        assert isinstance(decoding, Decoding)
        tokens = sequences[:, prefill.ids.shape[1] :].cpu()
        if decoding.history is not None and cache is not None:
            decoding.catch_up()
            cached = torch.cat([prefill.ids, tokens[:, : decoding.sampled - 1]], 1)
            if int(cache.get_seq_length()) == cached.shape[1]:
                cache.guard_seen = Seen(guard.version, cached, decoding.history.state)
        decoding.history = None
        lengths = decoding.lengths.tolist()
        if decoding.sampled == tokens.shape[1] == max(lengths):
            self._close(view, sequences, cache, escapes)

        scores, stopped, answered = decoding.scores(), decoding.stopped.tolist(), {}
        for index, row in enumerate(self.rows):
            row.tokens = tokens[index, : lengths[index]].tolist()
            if not row.outcome.blocked:
                answered[index] = guard.chat.from_ids(row.prompt.ids, row.tokens)
        if guard.tap.long_rope is not None and sequences.shape[1] > guard.tap.long_rope:
            # A row's tokens may have been encoded in the other way, for its batch-mates' sake.
            again = [
                index
                for index, passage in answered.items()
                if passage.start <= guard.tap.long_rope and not stopped[index]
            ]
            found = guard.score([replace(answered[index], extras=()) for index in again])
            for index, score in zip(again, found, strict=True):
                scores[index] = score
        passages = list(answered.values())
        final = guard.scorer.add_extras(guard.runner.read, passages, [scores[i] for i in answered])
        for index, verdict in zip(answered, map(guard.verdict, passages, final), strict=True):
            self.rows[index].decisions.append(self.enforcer.report(verdict))
        for row in self.rows:
            raise_if_asked(row.outcome)

    def _close(self, view: Any, sequences: Tensor, cache: Any, escapes: bool) -> None:
        """One more pass, for the last token of a response that was cut short."""
        tap = self.guard.tap
        cached = self.model_kwargs["use_cache"] and cache is not None and not caches.is_full(cache)
        cache = cache if cached else None
        with caches.borrowed(cache) if cached and escapes else nullcontext(cache) as spare:
            inputs = view.prepare_inputs_for_generation(
                sequences,
                next_sequence_length=1 if cached else None,
                **self.model_kwargs | {tap.cache_argument: spare, "use_cache": cached},
            )
            if cached and caches.wants_whole_pass(cache, spare):
                self.watched(self._latest)(**inputs, return_dict=True)
            else:
                inputs.pop("logits_to_keep", None)
                self._phase.observe(functools.partial(tap.skim, **inputs))


class _Criteria(StoppingCriteriaList):
    """The caller's criteria, and then the guard, which needs to know what they decided."""

    def __init__(
        self,
        criteria: StoppingCriteriaList,
        step: Callable[[Tensor], Tensor],
        held: HeldStreamer | None,
        rows: int,
        silent: Tensor,
    ) -> None:
        super().__init__(criteria)
        self.step, self.held, self.silent = step, held, silent
        # Without an end-of-text token, finished rows go on sampling, and are scored.
        self.pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self.running = silent.new_ones(rows, dtype=torch.bool)

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = super().__call__(input_ids, scores, **kwargs)
        live = self.running
        if self.pads:
            self.running = live & ~done
            live = self.running | live & (input_ids[:, -1:] != self.silent).all(1)
        stopped = self.step(live).to(done.device)
        if self.held is not None:
            self.held.expect(stopped)
        return done | stopped
