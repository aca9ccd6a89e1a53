"""Sorts a stream's chunks by choice, filters each choice, and puts them together again."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from guard.decision.verdict import Decision
from guard.integrations.openai.completions import finish_choice
from guard.integrations.openai.deltas import Entry, with_whole_calls
from guard.integrations.server.failures import UpstreamError
from guard.streaming.drivers import adrive
from guard.streaming.filters import ReplyFilter

Chunk = dict[str, Any]


class ChoiceStreams:
    def __init__(
        self,
        choices: range,
        new_filter: Callable[[], ReplyFilter[Entry]],
        decisions_of: Callable[[ReplyFilter[Entry]], list[Decision]],
    ) -> None:
        """`choices` are those asked for. Some servers give only the first."""
        self._asked, self._new_filter, self._decisions_of = choices, new_filter, decisions_of
        self._inboxes: dict[int, asyncio.Queue[Entry]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._outbox: asyncio.Queue[Chunk | asyncio.Task[None]] = asyncio.Queue()
        """Chunks for the client, and tasks as they end."""
        self._header: Chunk = {}
        self._usage: Any = None
        self._finished: set[int] = set()
        self._stopped: set[int] = set()
        """The choices that were blocked."""

    async def run(self, chunks: AsyncIterable[Chunk]) -> AsyncGenerator[Chunk, None]:
        self._start(self._sort(chunks))
        try:
            # Once every choice is blocked, the upstream need not go on.
            while not self._outbox.empty() or (self._tasks and self._stopped != {*self._asked}):
                if isinstance(found := await self._outbox.get(), dict):
                    yield found
                else:
                    self._tasks.remove(found)
                    found.result()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._usage:
            yield self._header | {"choices": [], "usage": self._usage}

    def _start(self, work: Any) -> None:
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(self._outbox.put_nowait)

    async def _sort(self, chunks: AsyncIterable[Chunk]) -> None:
        async for chunk in chunks:
            entries, self._usage = chunk.pop("choices"), chunk.pop("usage", None) or self._usage
            self._header = chunk if entries else self._header
            for entry in entries:
                if (index := entry.setdefault("index", 0)) not in self._asked:
                    raise UpstreamError(502, "The upstream sent a choice that was not asked for.")
                if index not in self._inboxes:
                    self._inboxes[index] = asyncio.Queue()
                    self._start(self._filter(index))
                if index not in self._finished | self._stopped:
                    self._inboxes[index].put_nowait(entry)
                if entry.get("finish_reason"):
                    self._finished.add(index)
        if not self._inboxes or self._inboxes.keys() - self._finished - self._stopped:
            raise UpstreamError(502, "The upstream's stream ended before its reply did.")

    async def _entries(self, index: int) -> AsyncIterator[Entry]:
        while not (entry := await self._inboxes[index].get()).get("finish_reason"):
            yield entry
        yield entry

    async def _filter(self, index: int) -> None:
        held, last = self._new_filter(), []
        async with aclosing(adrive(held, self._entries(index))) as cleared:
            async for entry in cleared:
                if held.decision is None and not entry.get("finish_reason"):
                    self._outbox.put_nowait(self._header | {"choices": [entry]})
                else:
                    last.append(entry)
        decisions = self._decisions_of(held)
        if decisions[-1].blocked:
            last = [{"index": index, "delta": {}}]
            self._stopped.add(index)
        elif held.holds:
            last = with_whole_calls(last)
        chunks = [self._header | {"choices": [entry]} for entry in last]
        finish_choice(chunks[-1], last[-1], decisions)
        for chunk in chunks:
            self._outbox.put_nowait(chunk)
