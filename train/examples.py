"""A labelled prompt or response, and reading those from the user's files."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from guard.data.files import list_files, read_file
from guard.data.shapes import cell, lookup
from guard.defaults import Scope, Side
from guard.errors import InputError
from guard.text.chat import Chat, Passage
from guard.text.messages import Message, parse_prompt, parse_text

_TRUTH = {"1": True, "1.0": True, "true": True, "yes": True} | dict.fromkeys(
    ("0", "0.0", "false", "no"), False
)


@dataclass(frozen=True)
class Example:
    messages: tuple[Message, ...]
    response: str | None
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

    @property
    def side(self) -> Side:
        return "prompt" if self.response is None else "response"

    @property
    def text(self) -> str:
        return self.messages[-1].content if self.response is None else self.response

    def with_text(self, text: str) -> "Example":
        if self.response is not None:
            return replace(self, response=text)
        return replace(
            self, messages=(*self.messages[:-1], self.messages[-1]._replace(content=text))
        )

    def passage(self, chat: Chat) -> Passage:
        if self.response is not None:
            passage = chat.response(self.messages, self.response)
        elif self.scope == "bare":
            ids = chat.encode(self.text)
            return Passage(ids, 0, len(ids), "prompt")
        else:
            passage = chat.prompt(self.messages, self.scope)
        start = passage.start
        if self.focus and passage.origins is not None:
            own = passage.origins[:, 0] == len(self.messages) - (self.response is None)
            start = int(np.argmax(own & (passage.origins[:, 2] > self.focus)))
        return Passage(passage.ids, start, passage.end, passage.side)


@dataclass(frozen=True)
class Columns:
    prompt: str = "prompt"
    response: str = "response"
    toxic: str = "toxic"
    categories: str = "categories"


def read_examples(
    paths: Iterable[Path],
    columns: Columns = Columns(),
    *,
    encoding: str | None = None,
    assume_benign: bool = False,
) -> list[Example]:
    """Every row, or an error that names the first bad one."""
    examples: list[Example] = []
    for path in paths:
        before = len(examples)
        for file in list_files(path):
            for record in read_file(file, [columns.prompt], encoding):
                try:
                    if record.error or not isinstance(record.value, Mapping):
                        raise InputError(record.error or "A row must be a JSON object.")
                    examples.append(_example(record.value, columns, str(path), assume_benign))
                except InputError as error:
                    raise InputError(f"{record.where}: {error}") from None
        if len(examples) == before:
            raise InputError(f"{path} has no rows.")
    return examples


def text_key(text: str) -> str:
    """Equal for texts that differ only in case, spacing or punctuation."""
    plain = re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())
    return hashlib.sha256((plain or text).encode(errors="replace")).hexdigest()[:16]


def _example(row: Mapping[str, Any], columns: Columns, source: str, assume_benign: bool) -> Example:
    prompt, label = lookup(row, columns.prompt), lookup(row, columns.toxic)
    if prompt is None:
        raise InputError(f"No value for {columns.prompt!r}. Name the column with --prompt-column.")
    toxic = _TRUTH.get(str(label).strip().casefold())
    if toxic is None and not (assume_benign and label in (None, "")):
        raise InputError(f"{columns.toxic!r} must be 0 or 1. Name the column with --toxic-column.")
    # A table cannot tell an empty response from none.
    response = lookup(row, columns.response)
    response = None if response in (None, "") else parse_text(response, repr(columns.response))
    names = cell(lookup(row, columns.categories)) or []
    if isinstance(names, str):
        names = re.split(r"[,;|]", names)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{columns.categories!r} must be a list of names.")
    categories = frozenset(name.strip() for name in names) - {""}
    if categories and not toxic:
        raise InputError("The row has categories but is not marked toxic.")
    messages = tuple(parse_prompt(cell(prompt, messages=True)))
    item = text_key("".join(message.content for message in messages))
    return Example(
        messages,
        response,
        bool(toxic),
        categories,
        labelled=toxic is not None,
        source=source,
        item=item,
    )
