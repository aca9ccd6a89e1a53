"""The routes."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as Sent

from guard import __version__
from guard.core import Guard
from guard.decision.policy import Policy
from guard.decision.record import new_id
from guard.decision.verdict import Decision, Verdict
from guard.errors import GuardError, InputError, cannot_judge
from guard.integrations.openai.errors import error_response
from guard.integrations.openai.moderation import Moderations, moderation_result
from guard.integrations.server.failures import describe
from guard.integrations.server.proxy import Proxy
from guard.integrations.server.service import Limits, Service, unless_abandoned
from guard.integrations.server.upstream import Upstream
from guard.text.messages import Message
from guard.text.passage import Passage
from guard.text.spellings import parse_prompt, parse_response
from guard.text.values import parse_text

MOST_INPUTS = 2048

Exchange = tuple[list[Message], Message | None]


class Moderation(BaseModel):
    input: str | list[Any]
    model: str | None = None

    def exchanges(self) -> list[Exchange]:
        items = [self.input] if isinstance(self.input, str) else self.input
        if not 0 < len(items) <= MOST_INPUTS:
            raise InputError(f"input must be a string or a list of 1 to {MOST_INPUTS} items.")
        if isinstance(items[0], dict):  # Parts of one text.
            return [(parse_prompt([{"role": "user", "content": items}]), None)]
        return [(parse_prompt(parse_text(item, "Each input")), None) for item in items]


class Check(BaseModel, extra="forbid"):
    prompt: str | list[Any] | None = None
    messages: list[Any] | None = None
    response: str | dict[str, Any] | None = None

    def exchanges(self) -> list[Exchange]:
        if (self.prompt is None) == (self.messages is None):
            raise InputError("Send either prompt or messages.")
        reply = None if self.response is None else parse_response(self.response)
        return [(parse_prompt(self.messages if self.prompt is None else self.prompt), reply)]


class Checked(Verdict, frozen=True):
    """A verdict, with what the server's policy makes of it."""

    blocked: bool
    reply: str | None
    category: str | None


def create_app(
    guard: Guard,
    api_key: str | None = None,
    limits: Limits | None = None,
    *,
    policy: Policy | None = None,
    record: str | os.PathLike[str] | None = None,
    upstream: Upstream | None = None,
    trusts_history: bool = True,
) -> FastAPI:
    """Unless it `trusts_history`, the server judges every message, whatever the guard's scope."""
    enforcer, recorder = guard.enforcer(None, policy), guard.recorder(record)
    service = Service(guard, enforcer, recorder, limits or Limits(), trusts_history)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        if upstream:
            await upstream.close()

    # The documentation pages would load scripts from another host.
    app = FastAPI(
        title="Guard", version=__version__, docs_url=None, redoc_url=None, lifespan=lifespan
    )
    app.add_middleware(_RequestIds)
    _handle_errors(app, service)

    async def authorise(request: Request) -> None:
        given = request.headers.get("authorization", "").encode()
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong.")

    async def answer(request: Request, shape: type[Moderation | Check]) -> list[Decision]:
        def encode(fields: Any) -> tuple[list[Exchange], list[Passage]]:
            exchanges = shape.model_validate(fields).exchanges()
            return exchanges, [
                service.encode_prompt(prompt)
                if reply is None
                else guard.chat.response(prompt, reply)
                for prompt, reply in exchanges
            ]

        exchanges, passages = await service.parse(request, encode)
        if policy is None and (unread := [kind for p in passages for kind in p.unread]):
            raise InputError(cannot_judge(unread[:1]))
        decisions = await unless_abandoned(request, service.decide(passages))
        for (prompt, reply), decision in zip(exchanges, decisions, strict=True):
            service.record(request, prompt, reply, [decision])
        return decisions

    private = [Depends(authorise)]
    counted = [*private, Depends(service.admit)]

    @app.post("/v1/moderations", dependencies=counted, openapi_extra=_takes(Moderation))
    async def moderations(request: Request) -> Moderations:
        results = list(map(moderation_result, await answer(request, Moderation)))
        return Moderations(id=request.state.id, model=guard.heads.card.model, results=results)

    @app.post("/v1/check", dependencies=counted, openapi_extra=_takes(Check))
    async def check(request: Request) -> Checked:
        (decision,) = await answer(request, Check)
        return Checked(
            **dict(decision.verdict), **decision.model_dump(exclude={"verdict", "action"})
        )

    if upstream:
        proxy = Proxy(service, upstream, forwards_key=not api_key)
        chat = _takes(_ChatCompletion)
        app.post("/v1/chat/completions", dependencies=counted, openapi_extra=chat)(proxy.complete)
        app.get("/v1/models", dependencies=counted)(proxy.models)
    else:

        @app.get("/v1/models", dependencies=private)
        async def models() -> dict[str, Any]:
            model = {"id": guard.heads.card.model, "object": "model", "created": 0}
            return {"object": "list", "data": [model | {"owned_by": "guard"}]}

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Response:
        return error_response(503, "The queue is full.") if service.is_full else Response()

    @app.get("/metrics", dependencies=private)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


class _ChatCompletion(BaseModel, extra="allow"):
    """OpenAI's request, for the schema only. All its fields go to the upstream."""

    model: str
    messages: list[dict[str, Any]]
    stream: bool = False


def _takes(shape: type[BaseModel]) -> dict[str, Any]:
    """The routes read their bodies themselves, to hold them to the limits."""
    content = {"application/json": {"schema": shape.model_json_schema()}}
    return {"requestBody": {"required": True, "content": content}}


def _handle_errors(app: FastAPI, service: Service) -> None:
    async def refuse(request: Request, error: Exception) -> Response:
        status, message, code = describe(error)
        service.metrics.errors.labels(status).inc()
        response = error_response(status, message, code)
        response.headers["x-request-id"] = request.state.id
        return response

    for kind in (HTTPException, ValidationError, GuardError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)


class _RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_id(message: Sent) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["x-request-id"] = scope["state"]["id"]
            await send(message)

        if scope["type"] == "http":
            scope.setdefault("state", {})["id"] = new_id()
        await self.app(scope, receive, with_id)
