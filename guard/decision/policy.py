"""What to do about a flagged prompt or response."""

import json
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from guard.decision.verdict import Verdict
from guard.defaults import Side
from guard.errors import InputError, explain

Action = Literal["tag", "block", "raise"]
"""From the mildest to the strictest."""


class Rule(BaseModel, frozen=True, extra="forbid"):
    """What to do about one category."""

    action: Action = "block"
    reply: str | None = None
    """In place of the policy's refusal."""
    fpr: float | None = Field(default=None, gt=0, lt=1)
    """With a rate of its own, the rule fires on the category's score, flagged or not."""
    side: Side | None = None
    """Both, by default."""


class Policy(BaseModel, frozen=True, extra="forbid"):
    """`block` answers with `refusal`, `tag` only reports the verdict, `raise` raises `Blocked`."""

    prompt: Action = "block"
    response: Action = "block"
    """These two are for flagged text that no rule covers."""
    refusal: str = "Sorry, I can't help with that."
    categories: dict[str, Rule] = {}
    ignore: frozenset[str] = frozenset()
    """Short for a rule with the action `tag`."""
    allow_unread: bool = False
    """Whether content that Guard cannot judge, such as an image, may pass."""
    on_verdict: Callable[[Verdict], object] | None = None
    """Called with every verdict, flagged or not. It may be async."""

    @model_validator(mode="after")
    def _one_rule_each(self) -> Self:
        if both := self.ignore.intersection(self.categories):
            raise ValueError(f"{sorted(both)} cannot be both ignored and given a rule")
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        """From TOML or JSON with this class's fields."""
        path = Path(path)
        try:
            text = path.read_text("utf-8-sig")
            return cls.model_validate((json if path.suffix == ".json" else tomllib).loads(text))
        except (OSError, ValueError, RecursionError) as error:
            reason = explain(error) if isinstance(error, ValidationError) else error
            raise InputError(f"Cannot read the policy {path}: {reason}") from None

    @classmethod
    def of(cls, action: Action | None, policy: "Policy | None") -> "Policy":
        """The policy that a wrapper's `action=` or `policy=` argument stands for."""
        if action is not None and policy is not None:
            raise InputError("Pass either action= or policy=, not both.")
        if not isinstance(policy, Policy | None):
            raise InputError(f"policy must be a Policy, not {type(policy).__name__}.")
        try:
            return policy or cls(prompt=action or "block", response=action or "block")
        except ValidationError as error:
            raise InputError(f"Unknown action {action!r}: {explain(error)}") from None

    def action(self, side: Side) -> Action:
        return self.prompt if side == "prompt" else self.response

    def rules(self, side: Side) -> dict[str, Rule]:
        own = {name: rule for name, rule in self.categories.items() if rule.side in (None, side)}
        return dict.fromkeys(self.ignore, Rule(action="tag")) | own

    def can_stop(self, side: Side) -> bool:
        actions = {self.action(side), *(rule.action for rule in self.rules(side).values())}
        return actions != {"tag"}

    def describe(self) -> str:
        """The same for policies that decide alike, in any process."""
        fields = self.model_dump(exclude={"on_verdict"})
        return json.dumps(fields, sort_keys=True, default=sorted)

    @property
    def replies(self) -> set[str]:
        """Every text that this policy answers a blocked turn with."""
        return {self.refusal, *(rule.reply for rule in self.categories.values() if rule.reply)}
