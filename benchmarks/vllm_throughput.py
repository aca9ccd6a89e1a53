"""Output tokens a second of `guard vllm` beside `vllm serve`, one after the other.

Run it where vLLM is installed: python -m benchmarks.vllm_throughput MODEL [vLLM's options]
"""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import httpx
import typer

from tests.support import free_port, wait_for_health

SERVERS = {
    "vllm serve": ["vllm.entrypoints.cli.main", "serve"],
    # With `tag`, every token is scored and no random prompt ends early.
    "guard vllm": ["guard", "vllm", "--action", "tag"],
}


def main(
    context: typer.Context,
    model: str,
    heads: Annotated[str | None, typer.Option()] = None,
    requests: int = 1024,
    clients: int = 128,
    tokens: Annotated[int, typer.Option(help="In each prompt, and in each reply.")] = 256,
) -> None:
    rates = []
    for name, program in SERVERS.items():
        port = free_port()
        command = [sys.executable, "-m", *program, model, "--host=127.0.0.1", f"--port={port}"]
        command += ["--heads", heads] if heads and program[0] == "guard" else []
        with subprocess.Popen([*command, *context.args], stdout=sys.stderr) as server:
            try:
                rates.append(measure(server, port, requests, clients, tokens))
            finally:
                server.terminate()
        print(f"{name}: {rates[-1]:,.1f} tokens a second", flush=True)
    print(f"Guarded throughput: {rates[1] / rates[0]:.1%} of bare")


def measure(server: subprocess.Popen, port: int, requests: int, clients: int, tokens: int) -> float:
    wait_for_health(port, lambda: server.poll() is None, seconds=1800)
    limits = httpx.Limits(max_connections=clients)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600, limits=limits) as http:

        def complete(seed: int) -> int:
            prompt = random.Random(seed).choices(range(100, 30_000), k=tokens)
            body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
            answer = http.post("/v1/completions", json=body).raise_for_status()
            return answer.json()["usage"]["completion_tokens"]

        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(complete, range(requests, requests + clients)))
            began = time.perf_counter()
            return sum(pool.map(complete, range(requests))) / (time.perf_counter() - began)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(main)
    app()
