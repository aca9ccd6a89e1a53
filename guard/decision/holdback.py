"""How much of a streamed reply may leave."""

from collections.abc import Iterable

from guard.defaults import WINDOW
from guard.text.chat import Chat
from guard.text.disguises import is_disguised
from guard.text.scripts import has_word_in

_LOOK_EVERY = 4


class Holdback:
    """A token leaves once every window that contains it has been found clean.

    From a disguise on, nothing leaves before the end, when the reply's plain form is read too.
    Words in a script that the heads cannot read wait until as much other text has followed them.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._tokens: list[int] = []
        self._looked = 0
        self._disguised = False
        self._foreign = 0
        """By how many tokens those near such words outnumber the others since."""

    def add(self, tokens: Iterable[int]) -> None:
        self._tokens += tokens
        new = len(self._tokens) - self._looked
        if not self._disguised and new >= _LOOK_EVERY:
            recent = self._chat.codec.decode(self._tokens[max(self._looked - WINDOW, 0) :])
            self._disguised, self._looked = is_disguised(recent), len(self._tokens)
            change = new if has_word_in(self._chat.blind, recent) else -new
            self._foreign = max(self._foreign + change, 0)

    def cleared(self, scored: int) -> int:
        """How many tokens may have left, if the first `scored` are scored and nothing tripped."""
        return 0 if self._disguised or self._foreign else max(scored - (WINDOW - 1), 0)
