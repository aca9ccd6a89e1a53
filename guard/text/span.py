"""A place in a conversation."""

from pydantic import BaseModel


class Span(BaseModel, frozen=True):
    """Characters `start:end` of message number `message`. A response follows the last message."""

    message: int
    start: int
    end: int
