"""The HTTP side: checks the heads at start-up, closes unguarded routes, and reports verdicts."""

import json
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm import SamplingParams
from vllm.renderers.chat_utils.chat_template import load_chat_template

from guard.console import log
from guard.decision.record import Recorder
from guard.engine.model import load_tokenizer
from guard.errors import HeadsError, InputError
from guard.integrations.openai.errors import error_response
from guard.integrations.vllm.gate import Exchange, Gate, exchange
from guard.integrations.vllm.reporter import Reporter
from guard.integrations.vllm.requests import CHAT, COMPLETIONS, RESPONSES, prepare
from guard.integrations.vllm.settings import Settings
from guard.scoring.fingerprint import fingerprint_passages
from guard.text.chat import Chat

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


class GuardedRoutes:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            try:
                self.gate, self.recorder = await _start(scope["app"].state)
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
        if path not in (CHAT, COMPLETIONS, RESPONSES):
            closed = error_response(
                404, f"Guard serves {CHAT}, {COMPLETIONS} and {RESPONSES} only."
            )
            return await closed(scope, receive, send)

        try:
            fields = await Request(scope, receive).json()
            messages = prepare(fields, path, self.gate.chat, self.gate.enforcer.policy)
        except (ValueError, RecursionError) as error:
            reason = str(error) if isinstance(error, InputError) else "The body is not valid JSON."
            return await error_response(400, reason)(scope, receive, send)
        pending = [{"type": "http.request", "body": json.dumps(fields).encode()}]

        async def replay() -> Message:
            return pending.pop() if pending else await receive()

        # vLLM also takes "true" and 1 for a boolean, so anything but a clear no is a stream.
        current = Exchange(fields.get("stream") not in (None, False), path == COMPLETIONS)
        exchange.set(current)
        reporter = Reporter(self.gate, current, send, self.recorder, messages)
        await self.app(scope, replay, reporter)


async def _start(state: Any) -> tuple[Gate, Recorder | None]:
    """Runs the heads' fixed sentences through the live engine, which tests the whole plugin."""
    engine, config = state.engine_client, state.engine_client.vllm_config
    settings = Settings.of(config)
    enforcer = settings.enforcer()
    heads = enforcer.judge.heads
    tokenizer = load_tokenizer(config.model_config.tokenizer)
    tokenizer.chat_template = (
        load_chat_template(state.args.chat_template) or tokenizer.chat_template
    )
    chat = Chat(tokenizer, state.args.default_chat_template_kwargs)

    passages = fingerprint_passages(Chat(tokenizer, heads.card.fingerprint_options(chat.options)))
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
    recorder = Recorder(settings.record, heads.version) if settings.record else None
    return Gate(engine, enforcer, chat.blind_to(heads.card.blind)), recorder
