"""Marks around a caller's strings, which show where a template put each, and which it left out."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from guard.text.codec import Place

# Digits survive JSON's escapes and any change of case. Nobody can guess these, so no text has them.
_SECRET = f"@{secrets.randbelow(10**24):024}"
_MARK = re.compile(rf"{_SECRET}([()])(\d+)@")
_TRIMMED = re.compile(r"\S(?:.*\S)?", re.DOTALL)


class Rendering(NamedTuple):
    text: str
    places: list[Place]
    missed: list[tuple[int, str]]
    """The strings that are not in the text whole, each with its message's index."""


class _Piece(NamedTuple):
    message: int
    text: str
    offset: int
    whole: str


class Marks:
    """For one rendering: `mark` each string, run the template, and `read` what it gives."""

    def __init__(self, control: re.Pattern[str], markup: re.Pattern[str]) -> None:
        self._control, self._markup = control, markup
        self._pieces: list[_Piece] = []
        self.typed = False
        """Whether a string holds a control token that is to stay text."""

    def mark(self, text: str, message: int, offset: int, trusted: bool) -> str:
        """Outer whitespace stays outside the marks, for templates that trim it.

        So does the markup in a `trusted` text, such as `<think>`, which is for the template to see.
        """
        marked, done = [], 0
        for start, end in self._stretches(text, trusted):
            if found := _TRIMMED.search(text, start, end):
                number = len(self._pieces)
                self._pieces.append(_Piece(message, found[0], offset + found.start(), text))
                marked += [text[done : found.start()], f"{_SECRET}({number}@{found[0]}"]
                marked.append(f"{_SECRET}){number}@")
                done = found.end()
        return "".join(marked) + text[done:]

    def read(self, marked: str, real: str | None = None) -> Rendering:
        """`real` is the rendering without marks, which counts if the two differ."""
        first, *rest = _MARK.split(marked)
        text = "".join([first, *rest[2::3]])
        found: list[tuple[int, int, str]] = []
        position, opened = len(first), ""
        for bracket, number, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            if bracket == "(":
                opened, inner = number, (int(number), position, after)
            elif opened == number:
                found.append(inner)
            position += len(after)
        if real is not None and real != text:
            text, found = real, list(_search(real, found))

        places, shown = [], set()
        for index, start, written in found:
            piece = self._pieces[index]
            places.append(Place(piece.message, start, start + len(written), piece.offset))
            if written == piece.text or written in _escaped(piece.text):
                shown.add(index)
        # A string may stand in a message twice, as reasoning does under its several keys.
        read = {self._pieces[index][:2] for index in shown}
        missed = ((p.message, p.whole) for p in self._pieces if p[:2] not in read)
        return Rendering(text, places, list(dict.fromkeys(missed)))

    def _stretches(self, text: str, trusted: bool) -> Iterator[tuple[int, int]]:
        markup = [found.span() for found in self._markup.finditer(text)] if trusted else []
        start = 0
        for end, resume in [*markup, (len(text), 0)]:
            # Marks inside a typed control token hide it from the template.
            for token in self._control.finditer(text, start, end):
                self.typed = True
                yield from [(start, token.start()), (token.start(), token.start() + 1)]
                start = token.start() + 1
            yield start, end
            start = resume


def _search(text: str, pieces: list[tuple[int, int, str]]) -> Iterator[tuple[int, int, str]]:
    position = 0
    for index, _, written in pieces:
        if (start := text.find(written, position)) >= 0:
            yield index, start, written
            position = start + len(written)


def _escaped(text: str) -> tuple[str, str]:
    """As JSON and as Python write it. A model reads both, but not JSON's `\\u0436`."""
    return json.dumps(text, ensure_ascii=False)[1:-1], repr(text)[1:-1]
