"""Calls a user's callback, plain or async, from the thread that runs the model."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

_caller: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("guard_caller", default=None)


async def in_thread[T](function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """As `asyncio.to_thread`. An async callback inside comes back to this loop to be awaited."""
    token = _caller.set(asyncio.get_running_loop())
    try:
        return await asyncio.to_thread(function, *arguments, **keywords)
    finally:
        _caller.reset(token)


def call[T](callback: Callable[[T], object], argument: T) -> None:
    result = callback(argument)
    if not inspect.isawaitable(result):
        return
    if loop := _caller.get():
        asyncio.run_coroutine_threadsafe(_wait(result), loop).result()
    else:  # This thread may be inside a loop, which must not be entered twice.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _wait(result)).result()


async def _wait(result: Awaitable[object]) -> None:
    await result
