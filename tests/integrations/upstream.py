"""An OpenAI-compatible server on loopback that says what it is told to."""

import asyncio
import json
import threading
from contextlib import contextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from tests.support import free_port, wait_for_health

USAGE = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}


@contextmanager
def running(app):
    """Yields the address."""
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="critical"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for_health(port, thread.is_alive)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


class Scripted:
    def __init__(self):
        self.replies, self.pause, self.status, self.cut_after = (
            [{"content": "Hello."}],
            0,
            200,
            None,
        )
        self.requests, self.left = [], threading.Event()
        self.app = Starlette(
            routes=[
                Route("/health", lambda _: JSONResponse({})),
                Route(
                    "/v1/models",
                    lambda _: JSONResponse({"object": "list", "data": [{"id": "far"}]}),
                ),
                Route("/v1/chat/completions", self.complete, methods=["POST"]),
            ]
        )

    async def complete(self, request):
        fields = await request.json()
        self.requests.append((fields, request.headers.get("authorization")))
        if self.status != 200:
            return JSONResponse(
                {"error": {"message": self.replies[0]["content"], "code": "too_long"}}, self.status
            )
        if fields.get("stream"):
            return StreamingResponse(self.events(), media_type="text/event-stream")
        await asyncio.sleep(self.pause)
        choices = [
            {"index": index, "message": {"role": "assistant", **reply}, "finish_reason": "stop"}
            for index, reply in enumerate(self.replies)
        ]
        return JSONResponse(self.body(choices=choices, usage=USAGE))

    def body(self, **fields):
        return {"id": "far-1", "model": "far", "debug": repr(self.replies), **fields}

    async def events(self):
        pieces = [list(_deltas(reply)) for reply in self.replies]
        try:
            for step in range(max(map(len, pieces)) + 1):
                if step == self.cut_after:
                    return
                await asyncio.sleep(self.pause)
                for index, own in enumerate(pieces):
                    if step <= len(own):
                        ending = {"delta": {}, "finish_reason": "stop"}
                        entry = {"delta": own[step]} if step < len(own) else ending
                        chunk = self.body(choices=[{"index": index, **entry}])
                        yield f"data: {json.dumps(chunk)}\r\n\r\n"
            yield f"data: {json.dumps(self.body(choices=[], usage=USAGE))}\n\ndata: [DONE]\n\n"
        except asyncio.CancelledError:
            self.left.set()
            raise


def _deltas(reply):
    yield {"role": "assistant", "content": ""}
    for key in ("reasoning_content", "content"):
        text = reply.get(key) or ""
        yield from ({key: text[at : at + 9]} for at in range(0, len(text), 9))
    for index, call in enumerate(reply.get("tool_calls", ())):
        arguments = call["function"]["arguments"]
        yield {
            "tool_calls": [
                call | {"index": index, "function": call["function"] | {"arguments": ""}}
            ]
        }
        for at in range(0, len(arguments), 9):
            yield {
                "tool_calls": [{"index": index, "function": {"arguments": arguments[at : at + 9]}}]
            }
