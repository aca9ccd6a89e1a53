"""Puts the gate's decisions into vLLM's HTTP responses."""

import json
from typing import Any

from starlette.types import Message as Sent
from starlette.types import Send

from guard.decision.record import Recorder
from guard.decision.verdict import Decision
from guard.integrations.openai import responses
from guard.integrations.openai.completions import finish_choice
from guard.integrations.openai.events import EventSplitter, event_data, write_event
from guard.integrations.vllm.gate import Exchange, Gate
from guard.text.messages import Message

# Inside a JSON string these quotes would be escaped, so text cannot fake the match.
_FINISHED = b'"finish_reason":"'
_ITEM = b"event: response.output_item.added"
_FINAL = tuple(f"event: {name}".encode() for name in responses.FINAL_EVENTS)


class Reporter:
    """An ASGI `send` that adds `guard` to each finished choice, and any refusal."""

    def __init__(
        self,
        gate: Gate,
        current: Exchange,
        send: Send,
        recorder: Recorder | None,
        messages: list[Message] | None,
    ) -> None:
        self.gate, self.exchange, self.send = gate, current, send
        self.recorder, self.messages = recorder, messages
        self._events: EventSplitter | None = None
        self._body, self._items = b"", 0

    async def __call__(self, message: Sent) -> None:
        if message["type"] == "http.response.start":
            headers = [(k, v) for k, v in message["headers"] if k != b"content-length"]
            if b"text/event-stream" in dict(headers).get(b"content-type", b""):
                self._events = EventSplitter()
            return await self.send({**message, "headers": headers})
        data = message.get("body", b"")
        if self._events is not None:
            data = b"".join([await self._event(event) for event in self._events.add(data)])
        else:
            data = self._body = self._body + data
            if message.get("more_body"):
                return None
            if self.exchange.choices:
                data = json.dumps(await self._finished(json.loads(data))).encode()
        await self.send({**message, "body": data})

    async def _event(self, event: bytes) -> bytes:
        self._items += event.startswith(_ITEM)
        if event.startswith(_FINAL):
            final = json.loads(event_data(event))
            decisions = await self._decisions(0, final["response"])
            events = responses.final_events(final, decisions, self._items)
            return b"".join(write_event(body, body["type"]) for body in events)
        if _FINISHED in event:
            return write_event(await self._finished(json.loads(event_data(event))))
        return event + b"\n\n"

    async def _finished(self, body: dict[str, Any]) -> dict[str, Any]:
        if body.get("object") == "response":
            responses.finish_response(body, await self._decisions(0, body))
        for entry in body.get("choices", ()):
            if entry.get("finish_reason") is not None:
                finish_choice(body, entry, await self._decisions(entry["index"], body))
        return body

    async def _decisions(self, index: int, body: dict[str, Any]) -> list[Decision]:
        choice, decode = self.exchange.choices[index], self.gate.chat.codec.decode
        await self.gate.settle(choice)
        if self.recorder and choice.decisions:
            prompt = self.messages or [Message("user", decode(choice.prompt.ids))]
            reply = Message("assistant", decode(choice.tokens)) if choice.decisions[1:] else None
            self.recorder.write(prompt, reply, choice.decisions, body.get("id"))
        return choice.decisions
