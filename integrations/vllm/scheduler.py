"""Carries each step's scores from the worker to the API process."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from guard.integrations.vllm.settings import prompt_length


class GuardScheduler:
    """Stands for the scheduler that vLLM would use, extended with the guard."""

    def __new__(cls, vllm_config: Any, **kwargs: Any) -> Any:
        base = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
        return type(base.__name__, (_Scheduler, base), {})(vllm_config=vllm_config, **kwargs)


class _Scheduler:
    kv_cache_config: Any
    hash_block_size: int
    block_size: int

    def add_request(self, request: Any) -> None:
        # One more token, which the gate drops: the step that samples it scores the real last one.
        request.max_tokens += 1
        request.sampling_params.max_tokens = request.max_tokens
        # Only the prompt head's state is saved with a block, and only for one plain cache.
        plain = len(self.kv_cache_config.kv_cache_groups) == 1
        shares = plain and self.hash_block_size == self.block_size
        limit = prompt_length(request.sampling_params, request.num_prompt_tokens) if shares else 0
        if request.prefix_cache_hit_limit is None or request.prefix_cache_hit_limit > limit:
            request.prefix_cache_hit_limit = limit
        super().add_request(request)  # type: ignore[misc]

    def update_from_output(self, scheduled: Any, output: Any) -> Any:
        results = super().update_from_output(scheduled, output)  # type: ignore[misc]
        if output.req_ids:
            rows = dict(zip(output.req_ids, output.reports, strict=True))
            for result in results.values():
                for sent in result.outputs:
                    if sent.new_token_ids:
                        sent.kv_transfer_params = {"guard": rows[sent.request_id].tobytes()}
        return results
