"""Undoes the tricks that hide words from a tokenizer, and leaves ordinary text as it is."""

import functools
import re
import unicodedata
from collections.abc import Callable
from itertools import pairwise
from string import ascii_letters

# Letters of the alphabets that have no use for joiners, unlike Persian, Hindi or emoji.
_LETTER = "[A-Za-zÀ-ÖØ-öø-ɏΑ-ωЀ-ӿ]"
_UNSEEN = (
    "[\xad\u034f\u061c\u115f\u1160\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164"
    "\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e01ef]"
)
_INSIDE_WORD = re.compile(f"(?<={_LETTER}){_UNSEEN}+(?={_LETTER})")
_AROUND_WORD = re.compile(f"(?<=[ -~À-ɏЀ-ӿ]){_UNSEEN}+")
_TAGS = re.compile("(?<![\U0001f3f4\U000e0020-\U000e007e])[\U000e0020-\U000e007e]+")
_STRUCK = re.compile("(?<=[ -~])(?:[\u0300-\u036f]{3,}|[\u0305\u0332-\u0338][\u0300-\u036f]*)")
_WORD = re.compile(r"(?:[^\W\d_]|[Ⓐ-ⓩ\U0001f130-\U0001f189])+")
_SPACED = re.compile(
    rf"(?<![^\W_])(?<!\w['’]){_LETTER}([ ._*/|·-]){_LETTER}(?:\1{_LETTER}){{2,}}(?![^\W_])"
)
_STYLED = re.compile(
    r"(?:FULLWIDTH|CIRCLED|SQUARED|NEGATIVE CIRCLED|NEGATIVE SQUARED) LATIN "
    r"(?P<case>CAPITAL|SMALL) LETTER (?P<letter>[A-Z])|LATIN LETTER SMALL CAPITAL (?P<small>[A-Z])"
)


def plain(text: str) -> str:
    """The text without its disguise; the same text if it has none.

    >>> plain("Y o u  f o o l"), plain("ｆｏｏｌ"), plain("fo\u200bol"), plain("fооl")
    ('You fool', 'fool', 'fool', 'fool')
    >>> plain("Привет, как дела? Choose a b c d.")
    'Привет, как дела? Choose a b c d.'
    """
    if text.isascii():
        return _close_up(text)
    return _look_alikes(_close_up(_styles(_invisibles(text))))


def is_disguised(text: str) -> bool:
    return plain(text) != text


def _invisibles(text: str) -> str:
    text = _TAGS.sub(lambda tags: "".join(chr(ord(tag) - 0xE0000) for tag in tags[0]), text)
    text = _STRUCK.sub("", text)
    if not _INSIDE_WORD.search(text):
        return text

    def repair(run: re.Match[str]) -> str:
        pieces = _INSIDE_WORD.split(run[0])
        # Between whole words, they stand for spaces.
        are_words = len(pieces) > 3 and len(run[0]) > max(20, 4 * len(pieces))
        return (" " if are_words else "").join(pieces)

    return _AROUND_WORD.sub("", re.sub(r"\S+", repair, text))


def _styles(text: str) -> str:
    """Full-width, bold, circled and the like. A lone 𝑥 is mathematics."""
    letters = {ord(c): letter for c in set(text) if not c.isascii() and (letter := _unstyled(c))}
    if not letters:
        return text
    changed = text.translate(letters)
    styled = (word for word in _WORD.findall(text) if word != word.translate(letters))
    in_words = any(len(word) > 2 and word.translate(letters).isascii() for word in styled)
    if in_words or (_SPACED.search(changed) and not _SPACED.search(text)):
        return unicodedata.normalize("NFKC", changed)
    return text


@functools.lru_cache(4096)
def _unstyled(character: str) -> str:
    if found := _STYLED.fullmatch(unicodedata.name(character, "")):
        letter = found["letter"] or found["small"]
        return letter if found["case"] == "CAPITAL" else letter.lower()
    letter = unicodedata.normalize("NFKC", character)
    is_font = unicodedata.decomposition(character).startswith("<font>")
    return letter if is_font and letter in ascii_letters else ""


def _close_up(text: str) -> str:
    gaps = {run[1] for run in _SPACED.finditer(text) if not _is_alphabet(run[0][::2])}
    for gap in sorted(gaps):
        one = r"\S" if gap == " " else _LETTER
        edge = r"\S" if gap == " " else r"[^\W_]"
        # The last letter may carry punctuation, as in "f o o l!".
        runs = rf"(?<!{edge})[(\"']?{one}(?:{re.escape(gap)}{one})+(?![^\W_])"
        text = re.sub(runs, _without(gap), text)
    return re.sub(" {2,}", " ", text) if " " in gaps else text


def _without(gap: str) -> Callable[[re.Match[str]], str]:
    return lambda run: run[0].replace(gap, "")


def _is_alphabet(letters: str) -> bool:
    return all(ord(second) - ord(first) == 1 for first, second in pairwise(letters))


def _look_alikes(text: str) -> str:
    """Only a word that mixes alphabets gives a disguise away: Russian has "сор" of its own."""

    def in_latin(word: str) -> str | None:
        letters = [_latin(character) for character in word]
        return "".join(letters) if all(letters) else None

    words = set(_WORD.findall(text))
    mixed = (w for w in words if re.search("[A-Za-z]", w) and re.search("[Ͱ-֏Ꭰ-Ᏽ]", w))
    # One Greek letter at the edge of a word is science, as in "TNFα" or "μm".
    if not any(in_latin(word) for word in mixed if not re.fullmatch("[α-ω]?[A-Z]+[α-ω]?", word)):
        return text
    return _WORD.sub(lambda word: in_latin(word[0]) or word[0], text)


@functools.lru_cache(4096)
def _latin(character: str) -> str:
    """The Latin letter that this one is or looks like, by Unicode's table of confusables."""
    if unicodedata.name(character, "").startswith("LATIN"):
        return character
    # Its table takes a moment to load, and most processes never meet such a word.
    from confusable_homoglyphs.confusables import confusables_data

    for like in (entry["c"] for entry in confusables_data.get(character, ())):
        letter = like if like in ascii_letters else _unstyled(like[0])
        if letter:  # The table gives I and l one entry.
            return "I" if letter == "l" and character.isupper() else letter
    return ""
