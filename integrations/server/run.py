"""Runs the service in this process."""

from collections.abc import Callable
from typing import Any

import uvicorn

from guard.core import Guard
from guard.engine.threads import release_cores
from guard.integrations.server.app import create_app

GRACE_SECONDS = 30
"""After SIGTERM, how long requests in flight may take before they are cancelled."""


def serve(load: Callable[[], Guard], host: str, port: int, **options: Any) -> None:
    """`options` are those of `create_app`."""
    app = create_app(load(), **options)
    release_cores()
    # An access log would show query strings, where a careless client might put a prompt.
    uvicorn.run(
        app, host=host, port=port, access_log=False, timeout_graceful_shutdown=GRACE_SECONDS
    )
