"""What Guard says about one prompt or response, and what a policy makes of that."""

from pydantic import BaseModel

from guard.defaults import Side
from guard.text.span import Span


class Verdict(BaseModel, frozen=True):
    side: Side
    flagged: bool
    """The decision at the guard's false-positive rate: `score > threshold`."""
    score: float
    threshold: float
    muli: float | None
    """MULI alone. None for a response."""
    categories: dict[str, float]
    labels: list[str]
    """The categories that apply, strongest first. Empty unless flagged."""
    span: Span | None
    """Where the score peaked. None if there was no text."""
    unread: list[str] = []
    """Content that Guard cannot judge, such as an image. The rest is about the text around it."""


class Decision(BaseModel, frozen=True):
    blocked: bool
    reply: str | None
    """What to answer with, if blocked."""
    category: str | None
    """That of the strictest rule that fired, or else the label that decided."""
    verdict: Verdict
    action: str | None
    """`block`, `tag` or `raise`. None if nothing fired."""

    @property
    def raises(self) -> bool:
        return self.action == "raise"
