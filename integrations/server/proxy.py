"""Chat completions from an upstream server, with both sides guarded."""

import asyncio
import json
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any

import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from guard.decision.verdict import Decision
from guard.errors import InputError
from guard.integrations.openai import deltas
from guard.integrations.openai.completions import finish_choice
from guard.integrations.openai.errors import error_body
from guard.integrations.openai.events import DONE, write_event
from guard.integrations.openai.history import unrefused
from guard.integrations.server.choices import ChoiceStreams
from guard.integrations.server.failures import UpstreamError, describe
from guard.integrations.server.service import Service, unless_abandoned
from guard.integrations.server.upstream import Upstream, read_chunks, read_json
from guard.streaming.filters import ReplyFilter
from guard.text.chat import NO_PROMPT
from guard.text.messages import Message, strings
from guard.text.passage import Passage
from guard.text.spellings import parse_prompt, parse_response
from guard.text.values import plain_data

MOST_CHOICES = 128
# Gateways such as LiteLLM take these from the body, and would let a client choose where it goes.
_REFUSED = ("api_base", "base_url", "api_key", "extra_body", "kv_transfer_params")
# Fields beside the messages that the model reads.
_READ = (
    "tools",
    "functions",
    "documents",
    "response_format",
    "prediction",
    "chat_template",
    "chat_template_kwargs",
)
# Any other field of a response might hold a copy of the reply.
_BODY = ("id", "object", "created", "model", "system_fingerprint", "service_tier", "usage")
_MALFORMED = "The upstream's response is not a chat completion."


@dataclass
class _Call:
    request: Request
    fields: dict[str, Any]
    messages: list[Message]
    decision: Decision
    """About the prompt."""

    @property
    def choices(self) -> range:
        return range(self.fields.get("n") or 1)


class Proxy:
    def __init__(self, service: Service, upstream: Upstream, forwards_key: bool) -> None:
        """With `forwards_key`, the client's key is the upstream's, unless that has one already."""
        self._service, self._upstream, self._forwards_key = service, upstream, forwards_key
        self._guard, self._policy = service.guard, service.enforcer.policy

    async def complete(self, request: Request) -> Response:
        fields, messages, passage = await self._service.parse(request, self._encode)
        (decision,) = await unless_abandoned(request, self._service.decide([passage]))
        call = _Call(request, fields, messages, decision)
        if decision.blocked:
            self._service.record(request, messages, None, [decision])
            return self._refusal(call)
        response = await unless_abandoned(request, self._open(request, "chat/completions", fields))
        if fields.get("stream"):
            return _EventStream(self._stream(call, response), response)
        return _json(await unless_abandoned(request, self._whole(call, response)))

    async def models(self, request: Request) -> Response:
        return _json(await read_json(await self._open(request, "models", None)))

    def _encode(self, fields: Any) -> tuple[dict[str, Any], list[Message], Passage]:
        if not isinstance(fields, dict) or not isinstance(fields.get("messages"), list):
            raise InputError("The body must be a JSON object with a list of messages.")
        if refused := [name for name in _REFUSED if name in fields]:
            raise InputError(f"{refused[0]} is not available on a guarded server.")
        if type(count := fields.get("n") or 1) is not int or not 0 < count <= MOST_CHOICES:
            raise InputError(f"n must be a number from 1 to {MOST_CHOICES}.")
        if not isinstance(fields.get("stream"), bool | None):
            raise InputError("stream must be true or false.")
        messages = parse_prompt(fields["messages"])
        kept = unrefused(messages, self._policy)
        fields["messages"], messages = (
            [fields["messages"][i] for i in kept],
            [messages[i] for i in kept],
        )
        passage = self._service.encode_prompt(messages)
        others = strings(plain_data([fields.get(name) for name in _READ], "The body"))
        if text := "\n".join(dict.fromkeys(others)):
            aside = self._guard.encode(text, scope="turn")
            parts = (replace(part, origins=None, extras=()) for part in aside.with_extras)
            passage = replace(passage, extras=(*passage.extras, *parts))
        return fields, messages, passage

    async def _open(self, request: Request, route: str, fields: Any) -> httpx.Response:
        key = request.headers.get("authorization") if self._forwards_key else None
        response = await self._upstream.open(route, fields, key)
        if response.status_code != 200:
            status = response.status_code if response.status_code >= 400 else 502
            raise await self._failure(status, await read_json(response))
        return response

    async def _failure(self, status: int, body: Any) -> UpstreamError:
        """The upstream's own message is passed on if it is clean: it may quote the model."""
        error = body.get("error", body) if isinstance(body, dict) else None
        error = error if isinstance(error, dict) else {"message": error}
        message, code = f"The upstream answered {status}.", error.get("code")
        # A refusal of a key tends to quote a part of it.
        if (
            status not in (401, 403)
            and isinstance(text := error.get("message"), str)
            and len(text) < 2000
        ):
            passage = self._guard.chat.response([NO_PROMPT], parse_response(text))
            (score,) = await asyncio.wrap_future(self._guard.scheduler.score([passage]))
            if not self._service.enforcer.decide(self._guard.verdict(passage, score)).blocked:
                message += f" {self._upstream.without_key(text)}"
        is_code = isinstance(code, str) and re.fullmatch(r"[a-z_]{1,40}", code)
        return UpstreamError(
            status, message, self._upstream.without_key(str(code)) if is_code else None
        )

    def _refusal(self, call: _Call) -> Response:
        streams = call.fields.get("stream")
        body: dict[str, Any] = {
            "id": call.request.state.id,
            "object": "chat.completion.chunk" if streams else "chat.completion",
            "created": int(time.time()),
            "model": call.fields.get("model"),
            "choices": [{"index": i, "delta" if streams else "message": {}} for i in call.choices],
            "usage": dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0),
        }
        for entry in body["choices"]:
            finish_choice(body, entry, [call.decision])
        if streams:
            return Response(write_event(body) + DONE, media_type="text/event-stream")
        return _json(body)

    async def _whole(self, call: _Call, response: httpx.Response) -> dict[str, Any]:
        body = await self._checked(await read_json(response), "message")
        replies = [parse_response({"content": "", **entry["message"]}) for entry in body["choices"]]
        passages = await asyncio.to_thread(
            lambda: [self._guard.chat.response(call.messages, reply) for reply in replies]
        )
        decisions = await self._service.decide(passages, limited=False)
        for entry, reply, decision in zip(body["choices"], replies, decisions, strict=True):
            finish_choice(body, entry, [call.decision, decision])
            self._service.record(call.request, call.messages, reply, [call.decision, decision])
        return body

    async def _checked(self, body: Any, key: str) -> dict[str, Any]:
        """A completion or a chunk, with only what Guard reads or knows to be no text."""
        if isinstance(body, dict) and body.get("error"):
            raise await self._failure(502, body)
        entries = (
            body.get("choices", [] if key == "delta" else None) if isinstance(body, dict) else None
        )
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise UpstreamError(502, _MALFORMED)
        for entry in entries:
            entry[key] = entry.get(key) or {}
            if not isinstance(entry[key], dict):
                raise UpstreamError(502, _MALFORMED)
        if not self._policy.can_stop("response"):
            return {**body, "choices": entries}
        kept = [
            {k: entry[k] for k in (key, "index", "logprobs", "finish_reason") if k in entry}
            for entry in entries
        ]
        return {name: body[name] for name in _BODY if name in body} | {"choices": kept}

    async def _stream(self, call: _Call, response: httpx.Response) -> AsyncGenerator[bytes, None]:
        stream = ChoiceStreams(
            call.choices, lambda: self._filter(call), lambda held: self._ended(call, held)
        )
        chunks = (await self._checked(chunk, "delta") async for chunk in read_chunks(response))
        try:
            async with aclosing(stream.run(chunks)) as cleared:
                async for chunk in cleared:
                    yield write_event(chunk)
                    # Chunks are cleared in bursts. Only the loop can see that the client has left.
                    await asyncio.sleep(0)
            yield DONE
        except Exception as error:
            status, message, code = describe(error)
            self._service.metrics.errors.labels(status).inc()
            yield write_event(error_body(status, message, code))

    def _filter(self, call: _Call) -> ReplyFilter[deltas.Entry]:
        enforcer = self._service.enforcer
        return ReplyFilter(self._guard, enforcer, call.messages, deltas.text_of, deltas.reply_of)

    def _ended(self, call: _Call, held: ReplyFilter[deltas.Entry]) -> list[Decision]:
        assert held.decision is not None
        self._service.metrics.count(held.decision)
        self._service.record(
            call.request, call.messages, held.reply, [call.decision, held.decision]
        )
        return [call.decision, held.decision]


class _EventStream(StreamingResponse):
    """Closes the upstream's response however this one ends, which cancels its generation."""

    def __init__(self, events: AsyncGenerator[bytes, None], upstream: httpx.Response) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._events, self._upstream = events, upstream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await unless_abandoned(Request(scope, receive), self.stream_response(send))
        finally:
            await self._events.aclose()
            await self._upstream.aclose()


def _json(body: Any) -> Response:
    return Response(json.dumps(body), media_type="application/json")
