"""What all routes share: limits, fair use of the model, decisions and metrics.

Nothing here logs or echoes the text of a request.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from guard.core import Guard
from guard.decision.callbacks import in_thread
from guard.decision.enforcer import Enforcer
from guard.decision.record import Recorder
from guard.decision.verdict import Decision
from guard.engine.scheduler import count_tokens
from guard.integrations.server.metrics import Metrics
from guard.text.messages import Message
from guard.text.passage import Passage

SMALL_BODY = 16_384
"""Smaller bodies are tokenised on the event loop, which is quicker than waking a thread."""


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 4 * 2**20
    requests: int = 256
    """Uploading, waiting or running at once."""
    tokens: int = 250_000
    """In one request."""
    large_requests: int = 32
    """Those with a body that is not small, at once. This bounds the memory of bodies and ids."""
    upload_seconds: float = 20


class Service:
    def __init__(
        self,
        guard: Guard,
        enforcer: Enforcer,
        recorder: Recorder | None,
        limits: Limits,
        trusts_history: bool,
    ) -> None:
        self.guard, self.enforcer, self.recorder, self.limits = guard, enforcer, recorder, limits
        self._trusts_history = trusts_history
        self.active = 0
        self._large: set[int] = set()
        self.metrics = Metrics(lambda: self.active)
        guard.scheduler.on_batch = self.metrics.batches.observe

    @property
    def is_full(self) -> bool:
        return self.active >= self.limits.requests

    async def admit(self, request: Request) -> AsyncIterator[None]:
        """A dependency that counts a request until its response has ended."""
        if self.is_full:
            raise HTTPException(429, "The queue is full. Try again shortly.")
        self.active += 1
        try:
            with self.metrics.seconds.time():
                yield
        finally:
            self.active -= 1
            self._large.discard(id(request))

    async def parse[T](self, request: Request, encode: Callable[[Any], T]) -> T:
        """What `encode` makes of the request's JSON."""
        body = await self._body(request)

        def run() -> T:
            # Python's parser, unlike pydantic's, takes the lone surrogates that JavaScript sends.
            try:
                fields = json.loads(body)
            except (ValueError, RecursionError):
                raise HTTPException(400, "The body is not valid JSON.") from None
            return encode(fields)

        return run() if len(body) < SMALL_BODY else await asyncio.to_thread(run)

    def encode_prompt(self, messages: Sequence[Message]) -> Passage:
        """A lone user message has no history to forge, so it gets the verdict of `check`."""
        is_alone = len(messages) == 1 and messages[0].role == "user"
        trusted = self._trusts_history or is_alone
        return self.guard.chat.prompt(messages, self.guard.scope if trusted else "conversation")

    async def decide(self, passages: Sequence[Passage], limited: bool = True) -> list[Decision]:
        if limited and (tokens := count_tokens(passages)) > self.limits.tokens:
            raise HTTPException(
                413, f"The request has {tokens:,} tokens; the limit is {self.limits.tokens:,}."
            )
        scores = await asyncio.wrap_future(self.guard.scheduler.score(passages))
        verdicts = list(map(self.guard.verdict, passages, scores))
        if self.enforcer.policy.on_verdict is None:
            decisions = list(map(self.enforcer.decide, verdicts))
        else:
            decisions = await in_thread(lambda: list(map(self.enforcer.report, verdicts)))
        for decision in decisions:
            self.metrics.count(decision)
        return decisions

    def record(
        self,
        request: Request,
        prompt: Sequence[Message],
        response: Message | None,
        decisions: Sequence[Decision],
    ) -> None:
        if self.recorder is not None:
            self.recorder.write(prompt, response, decisions, request.state.id)

    async def _body(self, request: Request) -> bytes:
        body, declared = bytearray(), int(request.headers.get("content-length", 0))
        self._allow(request, declared)
        try:
            async with asyncio.timeout(self.limits.upload_seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._allow(request, len(body))
        except TimeoutError:
            raise HTTPException(408, "The body took too long to arrive.") from None
        return bytes(body)

    def _allow(self, request: Request, size: int) -> None:
        if size > self.limits.body_bytes:
            raise HTTPException(413, f"The body is over {self.limits.body_bytes:,} bytes.")
        if size >= SMALL_BODY and id(request) not in self._large:
            if len(self._large) >= self.limits.large_requests:
                raise HTTPException(429, "Too many large requests at once. Try again shortly.")
            self._large.add(id(request))


async def unless_abandoned[T](request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. The request's body must have been read."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.wait([working])
