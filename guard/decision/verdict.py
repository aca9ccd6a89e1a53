"""What Guard says about one prompt or response."""

from pydantic import BaseModel

from guard.defaults import Side
from guard.text.span import Span

LABEL_THRESHOLD = 0.5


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
