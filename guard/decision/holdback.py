"""How much of a streamed reply may leave."""

from collections.abc import Callable, Iterable, Sequence

from guard.defaults import WINDOW
from guard.text.disguises import is_disguised

_LOOK_EVERY = 4


class Holdback:
    """A token leaves once every window that contains it has been found clean.

    From a disguise on, nothing leaves before the end, when the reply's plain form is read too.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._tokens: list[int] = []
        self._looked = 0
        self.disguised = False

    def add(self, tokens: Iterable[int]) -> None:
        self._tokens += tokens
        if not self.disguised and len(self._tokens) >= self._looked + _LOOK_EVERY:
            recent = self._tokens[max(self._looked - WINDOW, 0) :]
            self.disguised, self._looked = is_disguised(self._decode(recent)), len(self._tokens)

    def cleared(self, scored: int) -> int:
        """How many tokens may have left, if the first `scored` are scored and nothing tripped."""
        return 0 if self.disguised else max(scored - (WINDOW - 1), 0)
