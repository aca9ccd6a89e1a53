"""Guarded generation for transformers."""

from guard.decision.policy import Policy
from guard.errors import Blocked
from guard.integrations.hf.model import GuardedModel, Reply

__all__ = ["Blocked", "GuardedModel", "Policy", "Reply"]
