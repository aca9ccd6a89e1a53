"""Runs the service in this process."""

from collections.abc import Callable

import uvicorn

from guard.core import Guard
from guard.engine.threads import release_cores
from guard.integrations.server.app import Limits, create_app


def serve(
    load: Callable[[], Guard],
    host: str,
    port: int,
    api_key: str | None = None,
    limits: Limits | None = None,
) -> None:
    app = create_app(load(), api_key, limits)
    release_cores()
    # An access log would show query strings, where a careless client might put a prompt.
    uvicorn.run(app, host=host, port=port, access_log=False)
