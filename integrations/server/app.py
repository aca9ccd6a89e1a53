"""The routes. Nothing here logs or echoes the text of a request."""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from guard.core import Guard
from guard.decision.verdict import Verdict
from guard.errors import GuardError, ModelError, explain
from guard.integrations.openai.errors import error_response
from guard.integrations.server.batcher import Batcher
from guard.integrations.server.moderation import moderation_result
from guard.text.chat import Passage
from guard.text.messages import parse_text

MOST_INPUTS = 2048
# Smaller bodies are tokenised on the event loop, where that is quicker than a thread's wake-up.
SMALL_BODY = 16_384


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 4 * 2**20
    requests: int = 256
    """Waiting or running at once."""


class Moderation(BaseModel):
    input: Any
    model: str | None = None

    def encode(self, guard: Guard) -> list[Passage]:
        items = [self.input] if isinstance(self.input, str) else self.input
        if not isinstance(items, list) or not 0 < len(items) <= MOST_INPUTS:
            raise HTTPException(
                400, f"input must be a string or a list of 1 to {MOST_INPUTS} items."
            )
        if isinstance(items[0], dict):  # Parts of one text.
            return [guard.encode([{"role": "user", "content": items}])]
        return [guard.encode(parse_text(item, "Each input")) for item in items]


class Check(BaseModel, extra="forbid"):
    prompt: str | list[Any] | None = None
    messages: list[Any] | None = None
    response: str | None = None

    def encode(self, guard: Guard) -> list[Passage]:
        if (self.prompt is None) == (self.messages is None):
            raise HTTPException(400, "Send either prompt or messages.")
        return [guard.encode(self.messages if self.prompt is None else self.prompt, self.response)]


class _Service:
    def __init__(self, guard: Guard, limits: Limits) -> None:
        self.guard, self.limits, self.batcher = guard, limits, Batcher(self._judge)
        self.active = 0
        self.registry = registry = CollectorRegistry()
        self.seconds = Histogram("guard_request_seconds", "Time to a verdict.", registry=registry)
        self.errors = Counter("guard_errors", "Refused requests.", ["status"], registry=registry)
        self.verdicts = Counter(
            "guard_verdicts", "Verdicts.", ["side", "flagged"], registry=registry
        )
        sizes = [2**power for power in range(12)]
        self.batches = Histogram(
            "guard_batch_texts", "Texts a batch.", buckets=sizes, registry=registry
        )
        active = Gauge("guard_requests_active", "Requests waiting or running.", registry=registry)
        active.set_function(lambda: self.active)

    @property
    def is_full(self) -> bool:
        return self.active >= self.limits.requests

    async def answer(self, request: Request, shape: type[Moderation | Check]) -> list[Verdict]:
        began, body = time.perf_counter(), await self._body(request)
        if self.is_full:
            raise HTTPException(429, "The queue is full. Try again shortly.")
        self.active += 1
        try:
            fields = shape.model_validate(_parse(body))
            passages = (
                fields.encode(self.guard)
                if len(body) < SMALL_BODY
                else await asyncio.to_thread(fields.encode, self.guard)
            )
            verdicts = await self.batcher.submit(passages)
        except ValidationError as error:
            raise HTTPException(400, explain(error)) from None
        except GuardError as error:
            raise HTTPException(500 if isinstance(error, ModelError) else 400, str(error)) from None
        finally:
            self.active -= 1
        self.seconds.observe(time.perf_counter() - began)
        for verdict in verdicts:
            self.verdicts.labels(verdict.side, str(verdict.flagged).lower()).inc()
        return verdicts

    async def _body(self, request: Request) -> bytes:
        body, declared = bytearray(), int(request.headers.get("content-length", 0))
        async for chunk in request.stream():
            body += chunk
            if max(len(body), declared) > self.limits.body_bytes:
                raise HTTPException(413, f"The body is over {self.limits.body_bytes:,} bytes.")
        return bytes(body)

    def _judge(self, passages: Sequence[Passage]) -> list[Verdict]:
        self.batches.observe(len(passages))
        return self.guard.verdicts(passages)


def create_app(guard: Guard, api_key: str | None = None, limits: Limits | None = None) -> FastAPI:
    app, service = FastAPI(title="Guard", openapi_url=None), _Service(guard, limits or Limits())

    async def authorise(request: Request) -> None:
        given = request.headers.get("authorization", "").encode()
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong.")

    private = [Depends(authorise)]

    @app.post("/v1/moderations", dependencies=private)
    async def moderations(request: Request) -> dict[str, Any]:
        results = list(map(moderation_result, await service.answer(request, Moderation)))
        return {
            "id": f"modr-{uuid.uuid4().hex}",
            "model": guard.heads.card.model,
            "results": results,
        }

    @app.post("/v1/check", dependencies=private)
    async def check(request: Request) -> Verdict:
        return (await service.answer(request, Check))[0]

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Response:
        return error_response(503, "The queue is full.") if service.is_full else Response()

    @app.get("/metrics", dependencies=private)
    async def metrics() -> Response:
        return Response(generate_latest(service.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        service.errors.labels(error.status_code).inc()
        return error_response(error.status_code, error.detail)

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        service.errors.labels(500).inc()
        return error_response(500, f"Guard failed with {type(error).__name__}.")

    return app


def _parse(body: bytes) -> Any:
    # Python's parser, unlike pydantic's, takes the lone surrogates that JavaScript clients send.
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise HTTPException(400, "The body is not valid JSON.") from None
