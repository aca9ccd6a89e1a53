"""What the launcher tells vLLM's other processes, through `additional_config`."""

from typing import Any

from pydantic import BaseModel

from guard.errors import InputError
from guard.policy import Policy

VLLM_VERSION = "0.36.0"


class Settings(BaseModel, frozen=True):
    heads: str
    layers: tuple[int, ...]
    """Here because `additional_config` is part of the key of vLLM's compile cache."""
    fpr: float
    policy: Policy
    worker: str
    """The worker class that Guard's extends."""

    @classmethod
    def of(cls, config: Any) -> "Settings":
        return cls.model_validate_json(config.additional_config["guard"])


def refuse_unsupported(config: Any) -> None:
    """These features would hide tokens from the guard, or change what its heads read."""
    parallel, model = config.parallel_config, config.model_config
    used = {
        "speculative decoding": config.speculative_config,
        "LoRA adapters": config.lora_config,
        "KV transfer or offloading": config.kv_transfer_config,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.prefill_context_parallel_size > 1,
        "prompt embeddings": model.enable_prompt_embeds,
        "a model that does not generate": model.runner_type != "generate",
        "an encoder-decoder model": model.is_encoder_decoder,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "--skip-tokenizer-init": model.skip_tokenizer_init,
    }
    if found := [name for name, value in used.items() if value]:
        raise InputError(f"Guard does not support {' or '.join(found)} in vLLM.")
