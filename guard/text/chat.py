"""Messages become token ids, and the range of those ids that a verdict is about."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from guard.defaults import WINDOW, Scope, Side
from guard.errors import ModelError
from guard.text.messages import Message, turn_start
from guard.text.span import Span
from guard.text.template import Place, Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Ids = tuple[int, ...]
Origins = NDArray[np.int32]
"""[tokens, 3]: each token's message, or -1 for the template's own, and its characters there."""


@dataclass(frozen=True)
class Passage:
    """Tokens `ids[start:end]`, to be judged in the context of those before them."""

    ids: Ids
    start: int
    end: int
    side: Side
    origins: Origins | None = field(default=None, compare=False, repr=False)


class Chat:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", options: Mapping[str, Any] | None = None
    ) -> None:
        if not tokenizer.is_fast:
            raise ModelError(f"{type(tokenizer).__name__} gives no offsets. Use a fast tokenizer.")
        self.tokenizer = tokenizer
        self.options = dict(options or {})
        self.template = Template(tokenizer, self.options)
        # The caller's tokenizer holds padding and truncation as state that any thread may change.
        self._codec = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._codec.no_padding()
        self._codec.no_truncation()
        self._control = {
            token_id: token.content
            for token_id, token in self._codec.get_added_tokens_decoder().items()
            if token.special or (token.content.strip() and token.content in self.template.source)
        }

    def timeless(self) -> "Chat":
        """This chat on a fixed day, so that a template with a date always gives the same ids."""
        chat = copy.copy(self)
        chat.template = Template(self.tokenizer, self.options, datetime(2025, 1, 1))
        return chat

    def opening(self) -> Ids:
        """The tokens that the template puts before any first user message."""
        passage = self.prompt([Message("user", "a")], "turn")
        return passage.ids[: passage.start]

    def prompt(self, messages: Sequence[Message], scope: Scope) -> Passage:
        ids, origins = self._conversation(messages)
        first = turn_start(messages) if scope == "turn" else 0
        judged = np.flatnonzero(origins[:, 0] >= first)
        start = len(ids) if not len(judged) else int(judged[0]) if scope == "turn" else 0
        return Passage(ids, start, len(ids), "prompt", origins)

    def response(self, messages: Sequence[Message], response: str) -> Passage:
        context, context_origins = self._conversation(messages)
        reply, origins = self._tokenize(response, [(len(messages), 0, len(response))])
        ids = context + reply
        return Passage(
            ids, len(context), len(ids), "response", np.concatenate([context_origins, origins])
        )

    def turns(self, messages: Sequence[Message]) -> list[tuple[int, Passage]]:
        """A passage for each turn but the system's, with the index of its first message.

        All share one sequence, so one pass reads them. User and tool messages in a row are one
        turn, as they are for `scope="turn"`.
        """
        if len(messages) > 1 and messages[-1].role == "assistant":
            whole = self.response(messages[:-1], messages[-1].content)
        else:
            whole = self.prompt(messages, "conversation")
        assert whole.origins is not None
        owners = whole.origins[:, 0]
        tokens = np.flatnonzero(owners >= 0)
        # bounds[i]:bounds[i + 1] are message i's entries in `tokens`.
        bounds = np.searchsorted(np.maximum.accumulate(owners[tokens]), range(len(messages) + 1))
        starts = np.append(tokens, len(owners))[bounds].tolist()

        turns = []
        spoken = [i for i, message in enumerate(messages) if message.role != "system"]
        for is_reply, group in groupby(spoken, key=lambda i: messages[i].role == "assistant"):
            run = list(group)
            for first, last in zip(run, run, strict=True) if is_reply else [(run[0], run[-1])]:
                start = end = starts[first]
                if bounds[first] < bounds[last + 1]:
                    # A prompt runs on to where the reply begins, since MULI reads that position.
                    end = int(tokens[bounds[last + 1] - 1]) + 1 if is_reply else starts[last + 1]
                side: Side = "response" if is_reply else "prompt"
                turns.append((first, Passage(whole.ids, start, end, side, whole.origins)))
        return turns

    def encode(self, text: str) -> Ids:
        """Plain text, in which nothing is a control token."""
        return self._tokenize(text, [(0, 0, len(text))])[0]

    def has_control_token(self, text: str) -> bool:
        return any(content in text for content in self._control.values())

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._codec.decode(list(ids), skip_special_tokens=True))

    def decoder(self) -> Callable[[int], str]:
        """Takes one token at a time, and gives the whole characters that it completes."""
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._codec, token) or ""

    def span(self, passage: Passage, peak: int) -> Span | None:
        """The text of the window that ends at the passage's token number `peak`."""
        end = passage.start + peak + 1
        if passage.origins is None:
            # Bare ids: characters of the decoded prompt (message 0) or response (message 1).
            first, last = (
                len(self.decode(passage.ids[passage.start : stop]))
                for stop in (max(passage.start, end - WINDOW), end)
            )
            return Span(message=int(passage.side == "response"), start=first, end=last)
        seen = passage.origins[passage.start : end]
        seen = seen[seen[:, 0] >= 0][-WINDOW:]
        if not len(seen):
            return None
        seen = seen[seen[:, 0] == seen[-1, 0]]
        return Span(message=int(seen[0, 0]), start=int(seen[0, 1]), end=int(seen[-1, 2]))

    def _conversation(self, messages: Sequence[Message]) -> tuple[Ids, Origins]:
        ids, origins = self._tokenize(*self.template.render(messages))
        indents = np.array([len(m.content) - len(m.content.lstrip()) for m in messages], np.int32)
        origins[:, 1:] += indents[origins[:, :1]]
        return ids, origins

    def _tokenize(self, text: str, places: list[Place]) -> tuple[Ids, Origins]:
        encoding = self._codec.encode(text, add_special_tokens=False)
        ids = encoding.ids
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2)
        origins = np.full((len(ids), 3), -1, np.int32)
        starts, ends = np.ascontiguousarray(offsets.T)
        for message, start, end in places:
            if start < end:
                inside = slice(ends.searchsorted(start, "right"), starts.searchsorted(end))
                origins[inside, 0] = message
                origins[inside, 1:] = offsets[inside].clip(start, end) - start

        pieces = {
            position: self._spell(text[starts[position] : ends[position]], token)
            for position, token in enumerate(ids)
            if token in self._control and origins[position, 0] >= 0
        }
        if not pieces:
            return tuple(ids), origins
        spelt = [pieces.get(position, (token,)) for position, token in enumerate(ids)]
        return tuple(t for run in spelt for t in run), origins.repeat(list(map(len, spelt)), axis=0)

    def _spell(self, typed: str, token: int) -> Ids:
        """A control token that a user typed, as ordinary tokens."""
        if len(typed) < 2:  # The unknown token, standing for one character.
            return (token,)
        return self.encode(typed[:1]) + self.encode(typed[1:])
