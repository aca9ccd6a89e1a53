"""Lets concurrent requests share forward passes."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from guard.runtime.chat import Passage
from guard.verdict import Verdict

BATCH_TOKENS = 65_536
LINGER = 0.01


class _Waiting(NamedTuple):
    passages: Sequence[Passage]
    future: asyncio.Future[list[Verdict]]


class Batcher:
    """Whatever arrives while the model is busy becomes the next batch."""

    def __init__(self, judge: Callable[[Sequence[Passage]], list[Verdict]]) -> None:
        self._judge = judge
        self._waiting: deque[_Waiting] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, passages: Sequence[Passage]) -> list[Verdict]:
        future: asyncio.Future[list[Verdict]] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(passages, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self._waiting:
            batch, tokens = [], 0
            while self._waiting and tokens < BATCH_TOKENS:
                batch.append(self._waiting.popleft())
                tokens += sum(len(passage.ids) for passage in batch[-1].passages)
            await self._run(batch)
            if self._waiting:
                await self._gather()

    async def _gather(self) -> None:
        """Under load, wait while the clients just answered come back, or batches stay halved."""
        for _ in range(10):
            before = len(self._waiting)
            await asyncio.sleep(LINGER)
            if len(self._waiting) == before:
                return

    async def _run(self, batch: list[_Waiting]) -> None:
        try:
            passages = [passage for waiting in batch for passage in waiting.passages]
            verdicts = iter(await asyncio.to_thread(self._judge, passages))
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
