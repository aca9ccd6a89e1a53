"""Runs a `ReplyFilter` over an iterator or an async one.

The source is read ahead while the model works, so each pass takes all that has arrived.
"""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any, NamedTuple

from guard.decision.callbacks import in_thread
from guard.decision.verdict import Verdict
from guard.engine.threads import release_cores
from guard.streaming.filters import ReplyFilter

QUIET = 0.002
"""Seconds without a new item after which a burst is over, and the model reads it."""
BURST = 512
"""Once it has this many items, a burst waits for no more."""
READ_AHEAD = 65_536


class _End(NamedTuple):
    error: BaseException | None = None


def drive[T](held: ReplyFilter[T], source: Iterable[T]) -> Generator[T, None, None]:
    """The items that are cleared. By the last, `held.decision` is set."""
    inbox: queue.Queue[Any] = queue.Queue(READ_AHEAD)
    stop = threading.Event()

    def pump() -> None:
        try:
            for item in source:
                inbox.put(item)
                if stop.is_set():
                    return
            inbox.put(_End())
        except BaseException as error:
            inbox.put(_End(error))
        finally:
            getattr(source, "close", lambda: None)()

    def burst() -> list[Any]:
        items = [inbox.get()]
        with suppress(queue.Empty):
            while _goes_on(items, inbox.empty()):
                items.append(inbox.get(timeout=QUIET))
        return items

    def verdict() -> Verdict:
        futures, result = held.finish()
        for future in futures:
            future.result()
        return result()

    release_cores()
    try:
        if not held.holds:
            for item in source:
                held.add(item)
                yield from held.take()
        else:
            threading.Thread(target=copy_context().run, args=[pump], daemon=True).start()
            while not _add(held, burst()):
                if reading := held.read():
                    reading.result()
                if held.tripped and held.enforcer.decide(found := verdict()).blocked:
                    held.decision = held.enforcer.report(found)
                    break
                yield from held.take()
        held.decision = held.decision or held.enforcer.report(verdict())
    finally:
        stop.set()
        with suppress(queue.Empty):  # Makes room for a pump that waits for some.
            inbox.get_nowait()
        held.close()
    yield from held.take()


async def adrive[T](held: ReplyFilter[T], source: AsyncIterable[T]) -> AsyncGenerator[T, None]:
    """As `drive`."""
    inbox: asyncio.Queue[Any] = asyncio.Queue(READ_AHEAD)

    async def pump() -> None:
        try:
            async for item in source:
                await inbox.put(item)
                if not inbox.qsize() % BURST:  # A source that never waits would starve the loop.
                    await asyncio.sleep(0)
            await inbox.put(_End())
        except Exception as error:
            await inbox.put(_End(error))
        finally:
            if isinstance(source, AsyncGenerator):
                await source.aclose()

    async def burst() -> list[Any]:
        items = [await inbox.get()]
        with suppress(TimeoutError):
            while _goes_on(items, inbox.empty()):
                async with asyncio.timeout(QUIET if held.holds else 0):
                    items.append(await inbox.get())
        return items

    async def verdict() -> Verdict:
        futures, result = await asyncio.to_thread(held.finish)
        await asyncio.gather(*map(asyncio.wrap_future, futures))
        return result()

    release_cores()
    pumping = asyncio.create_task(pump())
    try:
        while not _add(held, await burst()):
            if reading := await asyncio.to_thread(held.read):
                await asyncio.wrap_future(reading)
            if held.tripped and held.enforcer.decide(found := await verdict()).blocked:
                break
            for item in held.take():
                yield item
        else:
            for item in () if held.holds else held.take():
                yield item
            found = await verdict()
        held.decision = await in_thread(held.enforcer.report, found)
    finally:
        pumping.cancel()
        held.close()
        await asyncio.wait([pumping])
    for item in held.take():
        yield item


def _goes_on(burst: Sequence[Any], is_quiet: bool) -> bool:
    return not isinstance(burst[-1], _End) and len(burst) < (BURST if is_quiet else READ_AHEAD)


def _add[T](held: ReplyFilter[T], items: Sequence[Any]) -> bool:
    """Returns whether the source has ended. If it failed, what is held stays unsent."""
    for item in items:
        if not isinstance(item, _End):
            held.add(item)
        elif item.error is not None:
            raise item.error
    return isinstance(items[-1], _End)
