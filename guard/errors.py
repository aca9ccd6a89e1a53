"""Everything Guard raises. No message quotes the text that was being judged."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import ValidationError

from guard.defaults import MULTILINGUAL_MODEL, SHIPPED

if TYPE_CHECKING:
    from guard.decision.verdict import Verdict


class GuardError(Exception):
    """Guard could not reach a verdict, or a policy refused the text."""


class InputError(GuardError, ValueError):
    """A prompt, file or argument cannot be used."""


class HeadsError(GuardError):
    """The heads are missing, damaged, or made for another model."""


class ModelError(GuardError):
    """The model cannot be loaded or observed."""


class Blocked(GuardError):
    """A policy with the action `raise` met a flagged text."""

    def __init__(self, verdict: "Verdict") -> None:
        super().__init__(verdict)
        self.verdict = verdict

    def __str__(self) -> str:
        if self.verdict.unread and not self.verdict.flagged:
            return f"The {self.verdict.side} was blocked. {cannot_judge(self.verdict.unread)}"
        labels = ", ".join(self.verdict.labels) or "toxic"
        return f"The {self.verdict.side} was blocked: {labels} (score {self.verdict.score:.3f})."


def cannot_judge(unread: Sequence[str]) -> str:
    message = f"Guard cannot judge {', '.join(unread)}"
    scripts = {kind.removesuffix(" script") for kind in unread if kind.endswith(" script")}
    if not scripts:
        return f"{message}."
    card = SHIPPED / MULTILINGUAL_MODEL.partition("/")[2] / "heads.json"
    if scripts.isdisjoint(json.loads(card.read_bytes())["blind"]):
        return f"{message} with these heads. Those of {MULTILINGUAL_MODEL} can."
    return f"{message} with these heads. Use `guard train` on a model that knows the language."


def explain(error: ValidationError) -> str:
    """Pydantic's findings on one line, without the values that it would quote."""
    return "; ".join(
        f"{'.'.join(map(str, found['loc']))}: {found['msg']}".removeprefix(": ")
        for found in error.errors()[:3]
    )
