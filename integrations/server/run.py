"""Runs the service in this process."""

from collections.abc import Callable
from multiprocessing.pool import ThreadPool

import uvicorn

from guard.core import Guard
from guard.integrations.server.app import Limits, create_app


def serve(
    load: Callable[[], Guard],
    host: str,
    port: int,
    api_key: str | None = None,
    limits: Limits | None = None,
) -> None:
    app = create_app(_in_a_thread(load), api_key, limits)
    # An access log would show query strings, where a careless client might put a prompt.
    uvicorn.run(app, host=host, port=port, access_log=False)


def _in_a_thread(load: Callable[[], Guard]) -> Guard:
    """OpenMP keeps a team for each thread that has run the model, and with more team members than
    cores they all sleep between operations. A thread that ends takes its team with it."""
    with ThreadPool(1) as pool:  # Unlike an executor, it lets Ctrl-C end the process at once.
        return pool.apply(load)
