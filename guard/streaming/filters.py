"""What may leave of a reply that is still arriving."""

import codecs
import io
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from guard.decision.enforcer import Enforcer
from guard.decision.holdback import Holdback
from guard.decision.verdict import Decision, Verdict
from guard.engine.cursors import Cursor
from guard.errors import InputError
from guard.kernels.head import Range
from guard.scoring.scorer import highest
from guard.text.growing import GrowingText
from guard.text.messages import Message
from guard.text.passage import Passage
from guard.text.spellings import parse_response
from guard.text.values import check_size, parse_text

if TYPE_CHECKING:
    from guard.core import Guard


class _Reading:
    """The response head's state, and the cache behind it."""

    def __init__(self, guard: "Guard", enforcer: Enforcer, messages: Sequence[Message]) -> None:
        # A template may put a header of its own between the prompt and the reply's text.
        sample = guard.chat.response(messages, Message("assistant", "a"))
        self.scorer, self.start = guard.scorer, sample.start
        self.state = state = self.scorer.start("response", 1)
        scorer, tripwire = self.scorer, enforcer.tripwire(self.scorer.device)
        self.tripped: Callable[[], bool] = lambda: bool(tripwire(state.maxima))

        def take(hidden: Sequence[Tensor], position: int) -> None:
            row = Range(slot=0, start=0, length=len(hidden[0]), position=position)
            scorer.update(
                "response", state, hidden, torch.tensor([row], device=scorer.device), row.length
            )

        self.cursor = Cursor(sample.ids[:-1], sample.start, take)


class ReplyFilter[T]:
    """Holds a reply's items until their text is cleared. `guard.streaming.drivers` runs it.

    Args:
        text_of: An item's text. None for one that may leave only at the end, such as a tool call.
        reply_of: The whole reply that some items make up.
    """

    def __init__(
        self,
        guard: "Guard",
        enforcer: Enforcer,
        messages: Sequence[Message],
        text_of: Callable[[T], str | None],
        reply_of: Callable[[list[T]], Message],
    ) -> None:
        guard.threshold("response")
        self.guard, self.enforcer, self.messages = guard, enforcer, messages
        self._text_of, self._reply_of = text_of, reply_of
        self.holds = enforcer.policy.can_stop("response")
        self.decision: Decision | None = None
        self.items: list[T] = []
        self._ends: deque[float] = deque()
        """For each item that has not left, how much of the text must be cleared first."""
        self._length = self._given = 0
        self._text = GrowingText(guard.chat.codec, guard.chat.template.markup)
        self._holdback = Holdback(guard.chat)
        self._reading: _Reading | None = None
        self._pending: list[Future[Any]] = []
        self._follows = self.holds and guard.runner.continues
        """Whether the model still reads along. If not, what is held waits for the end."""

    def add(self, item: T) -> None:
        text = self._text_of(item)
        self.items.append(item)
        self._length += len(text or "")
        check_size(self._length, "The response")
        self._ends.append(float("inf") if text is None else self._length)
        self._follows &= text is not None
        if self._follows:
            self._text.add(parse_text(text, "A chunk"))

    def read(self) -> Future[None] | None:
        """Start to read what has arrived, if that could let anything leave."""
        if not self._follows:
            return None
        self._holdback.add(new := self._text.settle())
        if not new or not self._holdback.cleared(len(self._text.ids)):
            return None
        return self._catch_up()

    @property
    def tripped(self) -> bool:
        return self._follows and self._reading is not None and self._reading.tripped()

    def take(self) -> list[T]:
        """The items that may now leave."""
        cleared, first = self.cleared(), len(self.items) - len(self._ends)
        while self._ends and self._ends[0] <= cleared:
            self._ends.popleft()
        return self.items[first : len(self.items) - len(self._ends)]

    def cleared(self) -> float:
        """In characters."""
        if self.decision is not None or not self.holds:
            return -1 if self.decision and self.decision.blocked else float("inf")
        if self._reading is None or not self._follows:
            return 0
        unread = len(self._reading.cursor.ids) - self._reading.cursor.read
        tokens = self._holdback.cleared(self._given - unread)
        return self._text.ends[tokens - 1] if tokens else 0

    @property
    def reply(self) -> Message:
        return self._reply_of(self.items)

    def finish(self) -> tuple[list[Future[Any]], Callable[[], Verdict]]:
        """Start to read the rest. Once the futures are done, the function gives the verdict."""
        passage = self.guard.chat.response(self.messages, self.reply)
        reading, scheduler = self._reading if self._follows else None, self.guard.scheduler
        self._follows, self._reading = False, None
        if reading is None or not self._continues(reading, passage):
            self._pending = [whole := scheduler.score([passage])]
            return self._pending, lambda: self.guard.verdict(passage, whole.result()[0])

        def verdict() -> Verdict:
            own = reading.scorer.finish("response", reading.state.maxima)
            scores = [score for future in extras for score in future.result()]
            return self.guard.verdict(passage, highest(own + scores))

        reading.cursor.ids = list(passage.ids)
        extras = [scheduler.score(passage.extras)] if passage.extras else []
        is_behind = reading.cursor.read < len(passage.ids)
        self._pending = [*extras, *([scheduler.catch_up(reading.cursor)] if is_behind else [])]
        return self._pending, verdict

    def close(self) -> None:
        self._follows, self._reading = False, None
        for future in self._pending:
            future.cancel()

    def _catch_up(self) -> Future[None] | None:
        if self._reading is None:
            self._reading = _Reading(self.guard, self.enforcer, self.messages)
        cursor = self._reading.cursor
        cursor.ids += self._text.ids[self._given :]
        self._given = len(self._text.ids)
        if len(cursor.ids) > (self.guard.tap.long_rope or len(cursor.ids)):
            self.close()  # Past that length, every earlier token would be read differently.
            return None
        self._pending = [self.guard.scheduler.catch_up(cursor)]
        return self._pending[0]

    def _continues(self, reading: _Reading, passage: Passage) -> bool:
        read, longest = reading.cursor.read, self.guard.tap.long_rope or len(passage.ids)
        same = passage.start == reading.start and [*passage.ids[:read]] == reading.cursor.ids[:read]
        return same and len(passage.ids) <= longest


class TextFilter(ReplyFilter[str | bytes]):
    """For plain chunks, which may be cut anywhere, inside a character too."""

    def __init__(self, guard: "Guard", enforcer: Enforcer, messages: Sequence[Message]) -> None:
        super().__init__(guard, enforcer, messages, str, _joined)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._half, self._received, self._sent = "", io.StringIO(newline=""), 0

    def add(self, item: str | bytes) -> None:
        if not isinstance(item, str | bytes):
            raise InputError(f"A chunk must be str or bytes, not {type(item).__name__}.")
        text = self._half + (item if isinstance(item, str) else self._utf8.decode(item))
        # JSON from a JavaScript server may be cut between the halves of a surrogate pair.
        self._half = text[-1:] if "\ud800" <= text[-1:] <= "\udbff" else ""
        whole = text.removesuffix(self._half).encode("utf-16-le", "surrogatepass")
        self._add(whole.decode("utf-16-le", "surrogatepass"))

    def finish(self) -> tuple[list[Future[Any]], Callable[[], Verdict]]:
        if not self.tripped:
            self._add(self._half + self._utf8.decode(b"", final=True))
        return super().finish()

    def take(self) -> list[str | bytes]:
        self._received.seek(self._sent)
        text = self._received.read(int(max(min(self.cleared(), self._length) - self._sent, 0)))
        self._sent += len(text)
        refusal = self.decision.reply if self.decision else None
        return list(filter(None, [text, refusal]))

    def _add(self, text: str) -> None:
        self._received.seek(0, io.SEEK_END)
        self._received.write(text)
        super().add(text)


def _joined(texts: list[str | bytes]) -> Message:
    return parse_response("".join(map(str, texts)))
