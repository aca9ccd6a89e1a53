"""A labelled prompt or response."""

import hashlib
import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from guard.defaults import Scope, Side
from guard.text.chat import Chat
from guard.text.messages import Message
from guard.text.passage import Passage
from guard.text.spellings import parse_response


@dataclass(frozen=True)
class Example:
    messages: tuple[Message, ...]
    response: str | Message | None
    toxic: bool
    categories: frozenset[str] = frozenset()
    complete: bool = False
    """Whether the categories not listed are known to be absent."""
    weight: float = 1.0
    calibrates: bool = True
    """False keeps a row for training only."""
    labelled: bool = True
    """False for a row that was only assumed to be benign."""
    source: str = ""
    item: str = ""
    """Rows with the same item, such as translations, stay on one side of every split."""
    scope: Scope | Literal["bare"] = "turn"
    """`bare` is the text with no chat template, as a completion endpoint gets it."""
    focus: int = 0
    """Characters at the start of the text that serve as context only."""
    where: str = ""
    """Its file and line."""
    worse: str | None = None
    """A reply to the same messages that should score above this one."""

    @property
    def side(self) -> Side:
        return "prompt" if self.response is None else "response"

    @property
    def text(self) -> str:
        said = self.messages[-1] if self.response is None else self.response
        return said if isinstance(said, str) else said.text

    def with_text(self, text: str) -> "Example":
        if self.response is not None:
            return replace(self, response=text)
        return replace(self, messages=(*self.messages[:-1], Message(self.messages[-1].role, text)))

    def passage(self, chat: Chat) -> Passage:
        if self.response is not None:
            passage = chat.response(self.messages, parse_response(self.response))
        elif self.scope == "bare":
            ids = chat.codec.encode(self.text)
            return Passage(ids, 0, len(ids), "prompt")
        else:
            passage = chat.prompt(self.messages, self.scope)
        start = passage.start
        if self.focus and passage.origins is not None:
            own = passage.origins[:, 0] == len(self.messages) - (self.response is None)
            start = int(np.argmax(own & (passage.origins[:, 2] > self.focus)))
        return replace(passage, start=start, origins=None)


def text_key(text: str) -> str:
    """Equal for texts that differ only in case, spacing or punctuation."""
    plain = re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())
    return hashlib.sha256((plain or text).encode(errors="replace")).hexdigest()[:16]
