"""Tokenises a text as it grows, in time that is linear in its length."""

import re
from collections.abc import Collection

from guard.text.codec import Codec, Place

_OVERLAP = 8
"""Tokens to tokenise again as context, since a text's first token may be a special case."""
_LAST_WORD = re.compile(r"\s*\S{,24}\Z")


class GrowingText:
    """`ids` are the tokens that more text is very unlikely to change."""

    def __init__(self, codec: Codec, markup: Collection[str]) -> None:
        self._codec, self._markup = codec, markup
        self.ids: list[int] = []
        self.ends: list[int] = []
        """For each token, how many characters are complete with it."""
        self._tail: list[str] = []
        self._dropped = 0

    def add(self, text: str) -> None:
        self._tail.append(text)

    def settle(self, is_whole: bool = False) -> list[int]:
        """The tokens that have become settled."""
        tail, done = "".join(self._tail), (self.ends[-1] if self.ends else 0) - self._dropped
        ids, origins = self._codec.tokenize(tail, [Place(0, 0, len(tail))], self._markup)
        starts = [*origins[:, 1].tolist(), len(tail)]
        if done not in starts:  # A settled token would now be joined to the next. It stays.
            self._tail, self._dropped = [tail[done:]], self._dropped + done
            return self.settle(is_whole) if done else []
        first = last = starts.index(done)
        word = _LAST_WORD.search(tail, max(len(tail) - 64, 0))
        limit = len(tail) if is_whole or word is None else word.start()
        # One character may take several tokens, which settle together.
        for index in range(first + 1, len(starts)):
            if starts[index - 1] < starts[index] <= limit:
                last = index
        self.ids += ids[first:last]
        self.ends += [self._dropped + start for start in starts[first + 1 : last + 1]]
        keep = starts[max(last - _OVERLAP, 0)]
        self._tail, self._dropped = [tail[keep:]], self._dropped + keep
        return list(ids[first:last])
