"""What the launcher tells vLLM's other processes, through `additional_config`."""

from typing import Any

from pydantic import BaseModel

from guard.decision.enforcer import Enforcer
from guard.decision.judge import Judge
from guard.decision.policy import Policy
from guard.scoring.heads import Heads

VLLM_VERSION = "0.36.0"
RESPONSE_START = "guard_response_start"
"""In the `extra_args` of Guard's own requests, whose ids end in a response that is to be read."""


def prompt_length(sampling_params: Any, tokens: int) -> int:
    return int((sampling_params.extra_args or {}).get(RESPONSE_START, tokens))


class Settings(BaseModel, frozen=True):
    heads: str
    layers: tuple[int, ...]
    """Here because `additional_config` is part of the key of vLLM's compile cache."""
    fpr: float
    policy: Policy
    record: str | None
    worker: str
    """The worker class that Guard's extends."""

    def enforcer(self) -> Enforcer:
        return Enforcer(Judge(Heads.load(self.heads), self.fpr), self.policy)

    @classmethod
    def of(cls, config: Any) -> "Settings":
        return cls.model_validate_json(config.additional_config["guard"])
