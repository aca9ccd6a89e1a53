"""The HTTP side: checks the heads at start-up, closes unguarded routes, and reports verdicts."""

import json
from typing import Any

import torch
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import SamplingParams
from vllm.renderers.chat_utils.chat_template import load_chat_template

from guard.console import log
from guard.engine.model import load_tokenizer
from guard.errors import HeadsError, InputError
from guard.integrations.openai.errors import error_response
from guard.integrations.vllm.gate import Exchange, Gate, exchange
from guard.integrations.vllm.settings import Settings
from guard.scoring.fingerprint import fingerprint_passages
from guard.scoring.heads import Heads
from guard.scoring.scorer import Scorer
from guard.text.chat import Chat
from guard.text.messages import parse_prompt

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
OPEN = {
    "/health",
    "/ping",
    "/metrics",
    "/version",
    "/load",
    "/v1/models",
    "/tokenize",
    "/detokenize",
}
REFUSED = ("use_beam_search", "truncate_prompt_tokens", "prompt_embeds", "kv_transfer_params")
NEEDS_RENDERING = ("tools", "echo", "return_prompt_text")


class GuardMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            try:
                self.gate = await _start(scope["app"].state)
            except Exception as error:  # Raised here, uvicorn would serve on without a lifespan.
                log.exception("Guard cannot start.")
                await receive()
                return await send({"type": "lifespan.startup.failed", "message": str(error)})
            return await self.app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path in OPEN or scope["method"] == "OPTIONS":
            return await self.app(scope, receive, send)
        if path not in (CHAT, COMPLETIONS):
            closed = error_response(404, f"Guard serves {CHAT} and {COMPLETIONS} only.")
            return await closed(scope, receive, send)

        try:
            fields = self._check(await Request(scope, receive).json(), path)
        except (ValueError, RecursionError) as error:
            reason = str(error) if isinstance(error, InputError) else "The body is not valid JSON."
            return await error_response(400, reason)(scope, receive, send)
        pending = [{"type": "http.request", "body": json.dumps(fields).encode()}]

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        # vLLM also takes "true" and 1 for a boolean, so anything but a clear no is a stream.
        current = Exchange(fields.get("stream") not in (None, False), path == COMPLETIONS)
        exchange.set(current)
        await self.app(scope, replay, _Reporter(self.gate, current, send))

    def _check(self, fields: Any, path: str) -> dict[str, Any]:
        if not isinstance(fields, dict):
            raise InputError("The body must be a JSON object.")
        extra = fields.get("vllm_xargs")
        for name in REFUSED:
            if fields.get(name) or (isinstance(extra, dict) and name in extra):
                raise InputError(f"{name} is not available on a guarded server.")
        if path == CHAT:
            messages, chat = parse_prompt(fields.get("messages") or []), self.gate.chat
            # vLLM would turn a typed control token into a real one; Guard's own ids do not.
            if any(chat.has_control_token(message.content) for message in messages):
                if any(map(fields.get, NEEDS_RENDERING)) or any(m.calls_tools for m in messages):
                    raise InputError(f"A control token in a message rules out {NEEDS_RENDERING}.")
                ids = chat.prompt(messages, "conversation").ids
                fields["kv_transfer_params"] = {"prompt_token_ids": ids}
        return fields


class _Reporter:
    """Adds `guard` to each finished choice, and puts the refusal in a blocked one."""

    def __init__(self, gate: Gate, current: Exchange, send: Send) -> None:
        self.gate, self.exchange, self.send = gate, current, send
        self._is_stream = False
        self._buffer = b""

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = [(k, v) for k, v in message["headers"] if k != b"content-length"]
            self._is_stream = b"text/event-stream" in dict(headers).get(b"content-type", b"")
            return await self.send({**message, "headers": headers})
        self._buffer += message.get("body", b"")
        if self._is_stream:
            *events, self._buffer = self._buffer.split(b"\n\n")
            body = b"".join(self._event(event) + b"\n\n" for event in events)
        elif message.get("more_body"):
            return None
        else:
            body = self._rewrite(self._buffer) if self.exchange.choices else self._buffer
        await self.send({**message, "body": body})

    def _event(self, event: bytes) -> bytes:
        # Inside a JSON string these quotes would be escaped, so text cannot fake the match.
        if b'"finish_reason":"' not in event:
            return event
        return b"data: " + self._rewrite(event.removeprefix(b"data: "))

    def _rewrite(self, data: bytes) -> bytes:
        body = json.loads(data)
        for entry in body.get("choices", ()):
            if entry.get("finish_reason") is None:
                continue
            choice = self.exchange.choices[entry["index"]]
            verdicts = {
                "prompt": choice.prompt_verdict,
                "response": self.gate.response_verdict(choice),
            }
            if choice.blocked_by is not None:
                self._refuse(entry)
                body.pop("prompt_logprobs", None)
            entry["guard"] = {"blocked": choice.blocked_by is not None} | {
                side: verdict and verdict.model_dump() for side, verdict in verdicts.items()
            }
            if "guard" not in body or (entry["guard"]["blocked"] and not body["guard"]["blocked"]):
                body["guard"] = entry["guard"]
        return json.dumps(body).encode()

    def _refuse(self, entry: dict[str, Any]) -> None:
        refusal, index = self.gate.policy.refusal, entry["index"]
        shapes = {
            "message": {"role": "assistant", "content": refusal},
            "delta": {"content": refusal},
            "text": refusal,
        }
        kept = {name: value for name, value in shapes.items() if name in entry}
        entry.clear()
        entry.update(kept, index=index, logprobs=None, finish_reason="content_filter")


async def _start(state: Any) -> Gate:
    """Runs the heads' fixed sentences through the live engine, which tests the whole plugin."""
    engine, config = state.engine_client, state.engine_client.vllm_config
    settings = Settings.of(config)
    heads = Heads.load(settings.heads)
    tokenizer = load_tokenizer(config.model_config.tokenizer)
    tokenizer.chat_template = (
        load_chat_template(state.args.chat_template) or tokenizer.chat_template
    )
    chat = Chat(tokenizer, state.args.default_chat_template_kwargs)

    passages = fingerprint_passages(chat)
    await engine.collective_rpc("start_guard_probe")
    for index, passage in enumerate(passages):
        params = SamplingParams(max_tokens=1, skip_reading_prefix_cache=True)
        async for _ in engine.generate(
            {"prompt_token_ids": list(passage.ids)}, params, f"guard-{index}"
        ):
            pass
    ids = [token for passage in passages for token in passage.ids]
    judged = [passage.end - passage.start for passage in passages]
    for reason in await engine.collective_rpc("finish_guard_probe", args=(ids, judged)):
        if reason is not None:
            raise HeadsError(
                f"The heads were made for another model ({heads.card.model}): {reason}."
            )
    scorer = Scorer(heads, torch.device("cpu"))
    return Gate(engine.output_processor, scorer, chat, settings.policy, settings.fpr)
