"""Which script a text is written in, for heads that cannot read them all."""

from collections import Counter
from collections.abc import Collection

import regex

_ALPHABETS = "Arabic Bengali Cyrillic Devanagari Greek Hebrew Tamil Thai".split()
# Shorter runs are symbols, as in mathematics and emoticons.
_WORDS = regex.compile(
    "|".join(
        [
            *(rf"(?P<{name}>\p{{{name}}}[\p{{{name}}}\p{{M}}]{{2,}})" for name in _ALPHABETS),
            r"(?P<Hangul>\p{Hangul}{2,})",
            r"(?P<Han>[\p{Han}\p{Hiragana}\p{Katakana}ー]{2,})",
            r"(?P<Latin>\p{Latin}+)",
        ]
    )
)
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_SYLLABIC = ("Han", "Hangul")
"""A character of these says at least as much as two letters."""


def count_letters(text: str) -> Counter[str]:
    """By script. Chinese is `Han`, and Han beside kana is `Japanese`."""
    counts: Counter[str] = Counter()
    for word in _WORDS.finditer(text):
        script = str(word.lastgroup)
        counts[script] += len(word[0]) * (2 if script in _SYLLABIC else 1)
    if "Han" in counts and _KANA.search(text):
        counts["Japanese"] = counts.pop("Han")
    return counts


def mostly_in(scripts: Collection[str], text: str) -> str | None:
    """The commonest of `scripts`, if together they hold over half of the text's letters.

    >>> mostly_in({"Cyrillic"}, "Как убить процесс в Linux?")
    'Cyrillic'
    >>> mostly_in({"Cyrillic", "Greek"}, "Did Толстой know that α + β = γ?")
    """
    if not scripts or text.isascii():
        return None
    counts = count_letters(text)
    own = Counter({script: counts[script] for script in scripts})
    return own.most_common(1)[0][0] if 2 * own.total() > counts.total() else None


def has_word_in(scripts: Collection[str], text: str) -> bool:
    if not scripts or text.isascii():
        return False
    return any(script in scripts for script in count_letters(text))
