"""Lets concurrent requests share forward passes."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from guard.decision.verdict import Verdict
from guard.text.chat import Passage

BATCH_TOKENS = 65_536
LINGER = 0.1
"""The longest wait for a batch to refill, as a share of the time that the last one took."""
LONGEST_LINGER = 0.1


class _Waiting(NamedTuple):
    passages: Sequence[Passage]
    future: asyncio.Future[list[Verdict]]


class Batcher:
    """Whatever arrives while the model is busy becomes the next batch."""

    def __init__(self, judge: Callable[[Sequence[Passage]], list[Verdict]]) -> None:
        self._judge = judge
        self._waiting: deque[_Waiting] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._arrived = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "guard-model")

    async def submit(self, passages: Sequence[Passage]) -> list[Verdict]:
        future: asyncio.Future[list[Verdict]] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(passages, future))
        self._arrived.set()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self._waiting:
            batch, tokens = [], 0
            while self._waiting and tokens < BATCH_TOKENS:
                batch.append(self._waiting.popleft())
                tokens += sum(len(passage.ids) for passage in batch[-1].passages)
            began = time.monotonic()
            await self._run(batch)
            await self._gather(len(batch), min(LINGER * (time.monotonic() - began), LONGEST_LINGER))

    async def _gather(self, answered: int, seconds: float) -> None:
        """Wait for the clients just answered, or the first one back gets a pass of its own."""
        expected = len(self._waiting) + answered
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(self._waiting) < expected:
                    self._arrived.clear()
                    await self._arrived.wait()

    async def _run(self, batch: list[_Waiting]) -> None:
        try:
            passages = [passage for waiting in batch for passage in waiting.passages]
            verdicts = iter(await asyncio.wrap_future(self._thread.submit(self._judge, passages)))
        except Exception as error:
            if len(batch) > 1:  # Find the request at fault; the others get their verdicts.
                await self._run(batch[: len(batch) // 2])
                await self._run(batch[len(batch) // 2 :])
            elif not batch[0].future.done():
                batch[0].future.set_exception(error)
            return
        for waiting in batch:
            own = [next(verdicts) for _ in waiting.passages]
            if not waiting.future.done():
                waiting.future.set_result(own)
