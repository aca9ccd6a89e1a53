"""The tap: vLLM's auxiliary hidden states and raw logits, taken from its model runner."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.outputs import ModelRunnerOutput

from guard.errors import HeadsError, ModelError
from guard.integrations.vllm.settings import Settings, prompt_length
from guard.integrations.vllm.steps import Steps
from guard.scoring.fingerprint import Fingerprint, mismatch
from guard.scoring.scorer import Scorer


@dataclass(slots=True)
class GuardOutput(ModelRunnerOutput):
    reports: Any = None
    """An array with a row for each request, complete once vLLM has waited for the step's tokens."""


class GuardWorker:
    """Stands for the worker class in use, extended with the guard."""

    def __new__(cls, vllm_config: Any, **kwargs: Any) -> Any:
        if vllm_config.speculative_config or vllm_config.kv_transfer_config:
            raise ModelError("Guard does not support speculative decoding or KV transfer in vLLM.")
        base = resolve_obj_by_qualname(Settings.of(vllm_config).worker)
        return type(base.__name__, (_Worker, base), {})(vllm_config=vllm_config, **kwargs)


class _Worker:
    model_runner: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        base = type(self.model_runner)
        self.model_runner.__class__ = type(base.__name__, (_Runner, base), {})
        super().load_model(*args, **kwargs)  # type: ignore[misc]
        self.model_runner.attach_guard()

    def start_guard_probe(self) -> None:
        """Scoring starts here. Before, vLLM warms up with made-up requests and caches."""
        self.model_runner.is_serving, self.model_runner.recording = True, []

    def finish_guard_probe(self, ids: list[int], judged: list[int]) -> str | None:
        """Why the heads do not fit the model as vLLM runs it; None if they do."""
        runner = self.model_runner
        recording, runner.recording = runner.recording, None
        hidden: list[Tensor] = []
        logits, chunks = [], []
        for chunk, last_logits, is_prompt, ends_prompt in recording:
            if is_prompt:
                chunks.append(chunk)
            if ends_prompt:
                hidden.append(torch.cat(chunks, 1)[:, -judged[len(hidden)] :])
                logits.append(last_logits)
                chunks = []
        found = Fingerprint(torch.tensor(ids), torch.cat(hidden, 1).unbind(), torch.stack(logits))
        return mismatch(runner.scorer.heads, found)


class _Runner:
    vllm_config: Any
    model: Any
    model_state: Any
    req_states: Any
    kv_cache_config: Any
    execute_model_state: Any
    batch_sharder: Any
    device: torch.device
    is_serving = False
    recording: list[tuple[Tensor, Tensor, bool, bool]] | None = None

    def attach_guard(self) -> None:
        enforcer = Settings.of(self.vllm_config).enforcer()
        heads, self._tripped = enforcer.judge.heads, enforcer.tripwire(self.device)
        card, config = heads.card, self.vllm_config.model_config
        depth = config.get_total_num_hidden_layers()
        if reason := card.other_shape(depth, config.get_hidden_size(), config.get_vocab_size()):
            raise HeadsError(f"The heads were made for another model ({card.model}): {reason}.")
        if not supports_eagle3(self.model) or self.batch_sharder is not None:
            raise ModelError(
                "vLLM does not expose this model's middle layers and logits to Guard. "
                "Try --model-impl transformers."
            )
        self.model.set_aux_hidden_state_layers(card.layers)
        self.use_aux_hidden_state_outputs = True
        self.scorer = Scorer(heads, self.device)
        self.scorer.warm_up(config.dtype)
        self._step: Any = None
        self._reports: Tensor | None = None

        # Later, the client's logit_bias, penalties and grammar have changed the logits.
        compute_logits = self.model_state.compute_sample_logits
        self.model_state.compute_sample_logits = lambda *args: self._score(compute_logits(*args))

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> Any:
        result = super().initialize_kv_cache(*args, **kwargs)  # type: ignore[misc]
        groups = self.kv_cache_config.kv_cache_groups
        saves = self.vllm_config.cache_config.enable_prefix_caching and len(groups) == 1
        blocks = self.kv_cache_config.num_blocks if saves else 0
        slots = self.vllm_config.scheduler_config.max_num_seqs
        self._steps = Steps(self.scorer, self._tripped, slots, blocks, groups[0].block_size)
        return result

    def add_requests(self, output: Any) -> None:
        super().add_requests(output)  # type: ignore[misc]
        # A request that was preempted comes back as a new one.
        for new in output.scheduled_new_reqs if self.is_serving else ():
            slot = self.req_states.req_id_to_index[new.req_id]
            length = prompt_length(new.sampling_params, new.prompt_len)
            self._steps.add(slot, length, new.num_computed_tokens, new.block_ids[0])

    def update_requests(self, output: Any) -> None:
        super().update_requests(output)  # type: ignore[misc]
        cached = output.scheduled_cached_reqs
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if blocks is not None and self.is_serving:
                self._steps.blocks[self.req_states.req_id_to_index[name]] += blocks[0]

    def sample_tokens(self, grammar_output: Any) -> Any:
        self._step, self._reports = self.execute_model_state, None
        result = super().sample_tokens(grammar_output)  # type: ignore[misc]
        self._step = None
        if self._reports is not None:
            plain = result.model_runner_output
            result.model_runner_output = GuardOutput(
                **{field.name: getattr(plain, field.name) for field in fields(plain)},
                reports=self._reports.numpy(),
            )
        return result

    def _score(self, logits: Tensor) -> Tensor:
        step, self._step = self._step, None
        if step is None or not self.is_serving:
            return logits
        batch, hidden = step.input_batch, step.aux_hidden_states
        slots, lengths = batch.idx_mapping_np, batch.num_scheduled_tokens
        starts = batch.query_start_loc_np[: len(slots)]
        self._reports = self._steps.score(slots, starts, lengths, hidden, logits)
        if self.recording is not None:
            for slot, start, length, last in zip(slots, starts, lengths, logits, strict=False):
                chunk = torch.stack([layer[start : start + length] for layer in hidden])
                left = self._steps.prompt_lengths[slot] - self._steps.positions[slot]
                kept = (t.to("cpu", torch.float32, copy=True) for t in (chunk, last))
                self.recording.append((next(kept), next(kept), left >= 0, left == 0))
        return logits
