"""The OpenAI-compatible server behind the proxy. No error from here names its address or key."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from guard.errors import InputError
from guard.integrations.openai.events import EventSplitter, event_data
from guard.integrations.server.failures import UpstreamError

MOST_BYTES = 32 * 2**20
"""Of a whole response, or of one event."""


class Upstream:
    def __init__(self, url: str, key: str | None = None, seconds: float = 600) -> None:
        """`seconds` is the longest silence to wait through."""
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise InputError("--upstream must be a base URL, such as http://127.0.0.1:11434/v1.")
        self.key = key
        self._base = base.copy_with(path=base.path.rstrip("/") or "/v1")
        self._client = httpx.AsyncClient(
            timeout=httpx.Timeout(seconds, connect=min(seconds, 10)),
            limits=httpx.Limits(max_connections=None),
        )

    async def open(self, route: str, fields: Any, authorization: str | None) -> httpx.Response:
        """Returns once the headers have come. The caller closes the response."""
        authorization = f"Bearer {self.key}" if self.key else authorization
        headers = {"content-type": "application/json"}
        headers |= {"authorization": authorization} if authorization else {}
        url = self._base.copy_with(path=f"{self._base.path}/{route}")
        method, content = ("GET", None) if fields is None else ("POST", json.dumps(fields))
        with _failures():
            request = self._client.build_request(method, url, content=content, headers=headers)
            return await self._client.send(request, stream=True)

    def without_key(self, text: str) -> str:
        for secret in filter(None, (self.key, self._base.password)):
            text = text.replace(secret, "[key]")
        return text

    async def close(self) -> None:
        await self._client.aclose()


async def read_json(response: httpx.Response) -> Any:
    """None if the body is not JSON."""
    body = bytearray()
    try:
        with _failures():
            async for data in response.aiter_bytes():
                body += data
                _check_size(len(body))
    finally:
        await response.aclose()
    return _parse(bytes(body))


async def read_chunks(response: httpx.Response) -> AsyncIterator[Any]:
    """A stream's events up to `[DONE]`. None for one that is not JSON."""
    events = EventSplitter()
    with _failures():
        async for data in response.aiter_bytes():
            for payload in filter(None, map(event_data, events.add(data))):
                if payload == b"[DONE]":
                    return
                yield _parse(payload)
            _check_size(len(events.rest))


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise UpstreamError(502, f"The upstream's response is over {MOST_BYTES:,} bytes.")


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException:
        raise UpstreamError(504, "The upstream timed out.") from None
    except (httpx.HTTPError, UnicodeError) as error:
        raise UpstreamError(502, f"The upstream failed with {type(error).__name__}.") from None
