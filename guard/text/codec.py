"""Text to token ids and back, so that a control token which a user typed stays text."""

from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from guard.errors import InputError, ModelError
from guard.text.passage import Ids, Origins

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_TOKENS = 2_000_000
NOBODY = -1
"""The origin of the template's own tokens."""
_SAMPLE = 100_000


class Place(NamedTuple):
    """Where a piece of a caller's text stands in a rendered one."""

    message: int
    start: int
    end: int
    offset: int = 0
    """Where the piece starts in the message's content."""


class Codec:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: str) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelError(f"{type(tokenizer).__name__} gives no offsets. Use a fast tokenizer.")
        # The caller's tokenizer holds padding and truncation as state that any thread may change.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        added = self._backend.get_added_tokens_decoder()
        self.special = {token.content for token in added.values() if token.special}
        self.control = {
            token_id: token.content
            for token_id, token in added.items()
            if token.special or (token.content.strip() and token.content in template)
        }
        """Special tokens, and those that only the template gives a meaning, such as `<think>`."""

    def encode(self, text: str) -> Ids:
        """Plain text, in which nothing is a control token."""
        return self.tokenize(text, [Place(0, 0, len(text))])[0]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=True))

    def decoder(self) -> Callable[[int], str]:
        """Takes one token at a time, and gives the whole characters that it completes."""
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._backend, token) or ""

    def runs(self, ids: Ids) -> list[tuple[Ids, str]]:
        """The stretches between control tokens with their text, and those tokens with none."""
        runs = (tuple(run) for _, run in groupby(ids, key=self.control.__contains__))
        return [(run, "" if run[0] in self.control else self.decode(run)) for run in runs]

    def tokenize(
        self, text: str, places: Sequence[Place], markup: Collection[str] = ()
    ) -> tuple[Ids, Origins]:
        """A control token that touches one of the `places` is spelt out, unless it is `markup`."""
        self._refuse_too_long(text)
        if len(text) < _SAMPLE:
            encoding = self._backend.encode(text, add_special_tokens=False)
        else:  # This one lets other threads run meanwhile.
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        ids = encoding.ids
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        origins = np.full((len(ids), 3), NOBODY, np.int32)
        starts, ends = np.ascontiguousarray(offsets.T)
        for message, start, end, offset in places:
            if start < end:
                inside = slice(ends.searchsorted(start, "right"), starts.searchsorted(end))
                origins[inside, 0] = message
                origins[inside, 1:] = offsets[inside].clip(start, end) - start + offset

        pieces = {
            position: self._spell(text[starts[position] : ends[position]], token)
            for position, token in enumerate(ids)
            if token in self.control
            and origins[position, 0] != NOBODY
            and self.control[token] not in markup
        }
        if not pieces:
            return tuple(ids), origins
        spelt = [pieces.get(position, (token,)) for position, token in enumerate(ids)]
        return tuple(t for run in spelt for t in run), origins.repeat(list(map(len, spelt)), axis=0)

    def _spell(self, typed: str, token: int) -> Ids:
        if len(typed) < 2:  # The unknown token, standing for one character.
            return (token,)
        return self.encode(typed[:1]) + self.encode(typed[1:])

    def _refuse_too_long(self, text: str) -> None:
        """Counts in pieces, since a tokenizer that runs out of memory aborts the process."""
        if 4 * len(text) <= MAX_TOKENS:
            return
        tokens = 0
        for start in range(0, len(text), _SAMPLE):
            tokens += len(self._backend.encode_batch_fast([text[start : start + _SAMPLE]])[0])
            if tokens > MAX_TOKENS:
                raise InputError(f"The text has over {MAX_TOKENS:,} tokens. Check it in parts.")
