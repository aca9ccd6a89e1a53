"""`Guard.filter` beside `check`, and the proxy beside its upstream, on loopback.

The upstream only replays a text, so all the time that the proxy adds is Guard's own.
"""

import asyncio
import json
import statistics
import time
from collections.abc import Iterator
from functools import partial

import httpx
import psutil
import typer

from benchmarks.models import SMALL, never_flagging
from benchmarks.timing import Result, compare
from guard import Guard
from guard.integrations.server.app import create_app
from guard.integrations.server.upstream import Upstream
from tests.integrations.upstream import Scripted, running
from tests.support import BENIGN, PROSE, user

PAUSE = 0.04
"""Between the upstream's chunks of nine characters: about 50 tokens a second."""
STREAMS = 32


def filtering(guard: Guard) -> Iterator[Result]:
    for copies in (1, 5, 30):
        text = PROSE * copies
        chunks = [text[at : at + 4] for at in range(0, len(text), 4)]
        what = f"filter, {len(guard.chat.codec.encode(text)):,} tokens that arrive at once"
        peers = {"check": partial(guard.check, BENIGN, text)}
        yield from compare(what, lambda c=chunks: list(guard.filter(iter(c), BENIGN)), peers, 5)


async def stream(
    client: httpx.AsyncClient, address: str, leaves: bool = False
) -> tuple[float, float]:
    """Seconds to the first text, and to the end."""
    began, first = time.perf_counter(), None
    body = {"model": "far", "messages": [user(BENIGN)], "stream": True}
    async with client.stream("POST", f"{address}/v1/chat/completions", json=body) as response:
        async for line in response.aiter_lines():
            choices = json.loads(line[6:])["choices"] if line.startswith("data: {") else []
            if first is None and choices and choices[0]["delta"].get("content"):
                first = time.perf_counter() - began
                if leaves:
                    break
    assert first is not None
    return first, time.perf_counter() - began


async def proxying(guard: Guard, far: Scripted, direct: str, proxy: str, soak: float) -> None:
    tokens = len(guard.chat.codec.encode(far.replies[0]["content"]))
    print("| Streams | Through | First text, ms | Tokens a second |")
    async with httpx.AsyncClient(timeout=600) as client:
        await stream(client, proxy)
        for count in (1, STREAMS):
            for name, address in (("upstream", direct), ("proxy", proxy)):
                rounds = [
                    await asyncio.gather(*(stream(client, address) for _ in range(count)))
                    for _ in range(5 if count == 1 else 1)
                ]
                first = statistics.median(first for found in rounds for first, _ in found)
                whole = statistics.median(max(end for _, end in found) for found in rounds)
                print(f"| {count} | {name} | {1e3 * first:,.0f} | {count * tokens / whole:,.0f} |")

        far.replies, far.pause = [{"content": PROSE}], PAUSE / 4
        deadline, sizes = time.monotonic() + soak, []
        while time.monotonic() < deadline:
            await asyncio.gather(*(stream(client, proxy, leaves=n % 4 == 0) for n in range(8)))
            far.requests.clear()
            sizes.append(psutil.Process().memory_info().rss / 1e6)
        quarters = [round(sizes[len(sizes) * n // 4 - 1]) for n in range(1, 5)]
        print(f"Soak: {8 * len(sizes)} streams, one in four abandoned. MB by quarter: {quarters}")


def main(model: str = SMALL, soak: float = 120) -> None:
    guard, far = never_flagging(Guard(model)), Scripted()
    print(*filtering(guard), sep="\n")
    far.replies, far.pause = [{"content": PROSE * 3}], PAUSE
    with running(far.app) as direct, running(create_app(guard, upstream=Upstream(direct))) as proxy:
        asyncio.run(proxying(guard, far, direct, proxy, soak))


if __name__ == "__main__":
    typer.run(main)
