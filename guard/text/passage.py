"""Token ids, and the range of them that a verdict is about."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from guard.defaults import Side

Ids = tuple[int, ...]
Origins = NDArray[np.int32]
"""[tokens, 3]: each token's message, or below 0 if it has none, and its characters there."""


@dataclass(frozen=True)
class Passage:
    """Tokens `ids[start:end]`, to be judged in the context of those before them."""

    ids: Ids
    start: int
    end: int
    side: Side
    origins: Origins | None = field(default=None, compare=False, repr=False)
    extras: tuple["Passage", ...] = ()
    """What else counts: text that the template left out, and the plain form of a disguise."""
    is_aside: bool = False
    """Whether this is text that the template left out."""
    unread: tuple[str, ...] = ()
    """The kinds of content that no passage holds, such as `image`."""

    @property
    def with_extras(self) -> tuple["Passage", ...]:
        return (self, *self.extras)
