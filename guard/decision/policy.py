"""What to do about a flagged prompt or response."""

from collections.abc import Callable, Collection
from typing import Literal

from pydantic import BaseModel, ValidationError

from guard.decision.verdict import Verdict
from guard.defaults import Side
from guard.errors import Blocked, InputError, explain

Action = Literal["block", "tag", "raise"]


class Policy(BaseModel, frozen=True, extra="forbid"):
    """`block` answers with `refusal`, `tag` only reports the verdict, `raise` raises `Blocked`."""

    prompt: Action = "block"
    response: Action = "block"
    refusal: str = "Sorry, I can't help with that."
    ignore: frozenset[str] = frozenset()
    """A flag is let through when it has labels and all of them are listed here."""
    on_verdict: Callable[[Verdict], object] | None = None
    """Called with every verdict, flagged or not."""

    @classmethod
    def of(
        cls, action: Action | None, policy: "Policy | None", categories: Collection[str]
    ) -> "Policy":
        """The policy that a wrapper's `action=` or `policy=` argument stands for."""
        if action is not None and policy is not None:
            raise InputError("Pass either action= or policy=, not both.")
        try:
            policy = policy or cls(prompt=action or "block", response=action or "block")
        except ValidationError as error:
            raise InputError(f"Unknown action {action!r}: {explain(error)}") from None
        if unknown := policy.ignore.difference(categories):
            raise InputError(
                f"The policy ignores {sorted(unknown)}, but the heads know {sorted(categories)}."
            )
        return policy

    def action(self, side: Side) -> Action:
        return self.prompt if side == "prompt" else self.response

    def stops(self, verdict: Verdict) -> bool:
        """Whether the text must be kept back."""
        ignored = bool(verdict.labels) and self.ignore.issuperset(verdict.labels)
        return verdict.flagged and not ignored and self.action(verdict.side) != "tag"

    def enforce(self, verdict: Verdict) -> bool:
        """Report a final verdict, raise if the action says so, and return whether to block."""
        if self.on_verdict is not None:
            self.on_verdict(verdict)
        stops = self.stops(verdict)
        if stops and self.action(verdict.side) == "raise":
            raise Blocked(verdict)
        return stops
