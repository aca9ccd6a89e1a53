from ipaddress import ip_address
from typing import Annotated

from typer import Option

from guard.cli.options import ModelOptions, PolicyFile, RecordFile, grouped
from guard.decision.policy import Policy
from guard.defaults import Scope
from guard.errors import InputError


@grouped
def command(
    model: ModelOptions,
    host: Annotated[str, Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Option(envvar="GUARD_API_KEY")] = None,
    upstream: Annotated[
        str | None,
        Option(metavar="URL", help="Guard this OpenAI-compatible server's chat completions."),
    ] = None,
    upstream_key: Annotated[str | None, Option(envvar="GUARD_UPSTREAM_KEY")] = None,
    upstream_timeout: Annotated[float, Option(min=0.1, help="Seconds of silence to wait.")] = 600,
    policy: PolicyFile = None,
    record: RecordFile = None,
    scope: Annotated[
        Scope | None,
        Option(help="By default, all of a history is judged. Use turn if you trust it."),
    ] = None,
    max_body_bytes: Annotated[int, Option(min=1, help="Larger bodies get 413.")] = 4 * 2**20,
    max_queue: Annotated[int, Option(min=1, help="Requests beyond this many get 429.")] = 256,
    max_tokens: Annotated[int, Option(min=1, help="Requests with more get 413.")] = 250_000,
) -> None:
    """Serve /v1/moderations and /v1/check, and with --upstream, guarded chat completions."""
    if not api_key and not _is_loopback(host):
        raise InputError(f"Serving on {host!r} needs --api-key or GUARD_API_KEY.")
    try:
        from guard.integrations.server.run import serve
        from guard.integrations.server.service import Limits
        from guard.integrations.server.upstream import Upstream
    except ModuleNotFoundError as error:
        raise InputError(f"{error}. Install the extra: muli-guard[server].") from None

    serve(
        lambda: model.guard(scope),
        host,
        port,
        api_key=api_key,
        limits=Limits(max_body_bytes, max_queue, max_tokens),
        policy=Policy.load(policy) if policy else None,
        record=record,
        upstream=Upstream(upstream, upstream_key, upstream_timeout) if upstream else None,
        trusts_history=scope is not None,
    )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
