"""What the launcher tells vLLM's other processes, through `additional_config`."""

from typing import Any

from pydantic import BaseModel

from guard.decision.policy import Policy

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
