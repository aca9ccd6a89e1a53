"""What `Guard.filter` and `afilter` return."""

from collections.abc import AsyncIterable, Iterable
from typing import Self

from guard.decision.enforcer import raise_if_asked
from guard.decision.verdict import Decision
from guard.streaming.drivers import adrive, drive
from guard.streaming.filters import TextFilter


class _Stream:
    _held: TextFilter

    @property
    def decision(self) -> Decision | None:
        """About the whole reply, or as much as had come when it was blocked. None until then."""
        return self._held.decision

    def _checked(self, text: str | bytes) -> str:
        if self.decision:
            raise_if_asked(self.decision)
        return str(text)


class FilteredText(_Stream):
    """The text that is cleared, and then the refusal if the reply is blocked."""

    def __init__(self, held: TextFilter, chunks: Iterable[str | bytes]) -> None:
        self._held, self._texts = held, drive(held, chunks)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return self._checked(next(self._texts))

    def close(self) -> None:
        self._texts.close()


class AsyncFilteredText(_Stream):
    """As `FilteredText`."""

    def __init__(self, held: TextFilter, chunks: AsyncIterable[str | bytes]) -> None:
        self._held, self._texts = held, adrive(held, chunks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        return self._checked(await anext(self._texts))

    async def aclose(self) -> None:
        await self._texts.aclose()
