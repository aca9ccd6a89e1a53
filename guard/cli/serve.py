from ipaddress import ip_address
from typing import Annotated

from typer import Option

from guard.cli.options import ModelOptions, grouped
from guard.defaults import Scope
from guard.errors import InputError


@grouped
def command(
    model: ModelOptions,
    host: Annotated[str, Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Option(envvar="GUARD_API_KEY")] = None,
    scope: Annotated[
        Scope, Option(help="Use turn only if you trust the history.")
    ] = "conversation",
    max_body_bytes: Annotated[int, Option(min=1, help="Larger bodies get 413.")] = 4 * 2**20,
    max_queue: Annotated[int, Option(min=1, help="Requests beyond this many get 429.")] = 256,
) -> None:
    """Serve /v1/moderations and /v1/check."""
    if not api_key and not _is_loopback(host):
        raise InputError(f"Serving on {host!r} needs --api-key or GUARD_API_KEY.")
    try:
        from guard.integrations.server.app import Limits
        from guard.integrations.server.run import serve
    except ModuleNotFoundError as error:
        raise InputError(f"{error}. Install the extra: muli-guard[server].") from None

    serve(lambda: model.guard(scope), host, port, api_key, Limits(max_body_bytes, max_queue))


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
