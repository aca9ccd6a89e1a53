"""Toxicity detection read from the forward pass that a language model runs anyway."""

from typing import TYPE_CHECKING

from guard.decision.policy import Policy, Rule
from guard.decision.verdict import Decision, Verdict
from guard.errors import Blocked, GuardError, HeadsError, InputError, ModelError
from guard.text.span import Span

if TYPE_CHECKING:
    from guard.core import Guard

__version__ = "0.1.0"
__all__ = [
    "Blocked",
    "Decision",
    "Guard",
    "GuardError",
    "HeadsError",
    "InputError",
    "ModelError",
    "Policy",
    "Rule",
    "Span",
    "Verdict",
]


def __getattr__(name: str) -> "type[Guard]":
    # Guard imports torch, which takes seconds that `guard --help` should not pay.
    if name == "Guard":
        from guard.core import Guard

        return Guard
    raise AttributeError(f"module 'guard' has no attribute {name!r}")
