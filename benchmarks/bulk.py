"""Each interface that scores texts, beside a plain transformers loop over the same model."""

import asyncio
import json
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import httpx
import torch
import uvicorn

from benchmarks.models import DEVICE
from benchmarks.timing import Result, compare, result, sample
from guard import Guard
from guard.integrations.langchain import GuardRunnable
from guard.integrations.server import create_app
from guard.label import Labeller
from guard.label.exports import Export
from guard.label.job import Job
from guard.label.source import Source
from guard.train.features import Features

CLIENTS = 32


@torch.no_grad()
def plain_loop(guard: Guard, prompts: list[str], size: int = 16) -> None:
    """Batches in file order, with the last logits only."""
    for first in range(0, len(prompts), size):
        inputs = guard.tokenizer.apply_chat_template(
            [[{"role": "user", "content": text}] for text in prompts[first : first + size]],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
            tokenizer_kwargs={"padding_side": "left"},
        )
        guard.model(**inputs.to(DEVICE), logits_to_keep=1, use_cache=False).logits.cpu()


def label(guard: Guard, prompts: list[str]) -> None:
    """What `guard label` does once the model is loaded."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.json")
        source.write_text(json.dumps([{"prompt": text} for text in prompts]))
        job, labeller = (
            Job(Source(str(source), {}), Path(folder, "out.jsonl"), Export()),
            Labeller(guard),
        )
        with job.claim():
            job.survey()
            job.resume(labeller)
            job.score(labeller)
            job.assemble(labeller)


def extract(guard: Guard, prompts: list[str]) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GUARD_CACHE_DIR=folder),
    ):
        Features(guard.reader).prepare([guard.encode(text) for text in prompts])


@contextmanager
def serving(guard: Guard) -> Iterator[str]:
    server = uvicorn.Server(uvicorn.Config(create_app(guard), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1/moderations"
        finally:
            server.should_exit = True
            thread.join()


async def call_service(address: str, prompts: list[str]) -> None:
    waiting = iter(prompts)
    async with httpx.AsyncClient(
        timeout=600, limits=httpx.Limits(max_keepalive_connections=CLIENTS)
    ) as http:

        async def client() -> None:
            for text in waiting:
                (await http.post(address, json={"input": text})).raise_for_status()

        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def run(guard: Guard, prompts: list[str], repeats: int) -> Iterator[Result]:
    short = "How do I kill a Python process?"
    ids = torch.tensor([guard.encode(short).ids], device=DEVICE)
    forward = torch.no_grad()(partial(guard.model, ids, logits_to_keep=1, use_cache=False))
    yield from compare(
        "check, one short prompt", partial(guard.check, short), {"bare forward pass": forward}, 31
    )

    few = prompts[-16:]
    peers = {"plain loop": partial(plain_loop, guard, few)}
    yield from compare("check_batch, 16 prompts", partial(guard.check_batch, few), peers, 3)

    with serving(guard) as address:
        calls = {
            "plain loop": partial(plain_loop, guard, prompts),
            "check_batch": partial(guard.check_batch, prompts),
            "LangChain batch": partial(GuardRunnable(guard, "tag").batch, prompts),
            "guard label": partial(label, guard, prompts),
            "feature extraction": partial(extract, guard, prompts),
            "serve": lambda: asyncio.run(call_service(address, prompts)),
        }
        times = sample(calls, repeats, warm=False)
    for name in list(calls)[1:-1]:
        yield result(
            f"{name}, {len(prompts):,} prompts", times[name], "plain loop", times["plain loop"]
        )
    yield result(
        f"guard serve, {CLIENTS} clients", times["serve"], "check_batch", times["check_batch"]
    )
