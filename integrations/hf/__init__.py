"""Guarded generation for transformers."""

from guard.errors import Blocked
from guard.integrations.hf.model import GuardedModel, Reply
from guard.policy import Policy

__all__ = ["Blocked", "GuardedModel", "Policy", "Reply"]
