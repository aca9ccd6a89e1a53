"""Each interface that scores texts, beside a plain transformers loop over the same model."""

import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import product
from pathlib import Path
from unittest import mock

import torch

from benchmarks.exact import DEVICE
from benchmarks.timing import Result, compare, result, sample
from guard import Guard
from guard.integrations.langchain import GuardRunnable
from guard.integrations.server.run import serve
from guard.label import Labeller
from guard.label.exports import Export
from guard.label.job import Job
from guard.label.source import Source
from guard.train.features import Features
from tests.support import free_port, wait_for_health

CLIENTS = 32
HOST = "127.0.0.1"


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
            job.assemble()


def extract(guard: Guard, prompts: list[str]) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, GUARD_CACHE_DIR=folder),
    ):
        Features(guard.runner).prepare([guard.encode(text) for text in prompts])


@contextmanager
def serving(load: Callable[[], Guard]) -> Iterator[int]:
    """What `guard serve` runs, in a process of its own. Yields the port."""
    port = free_port()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=[load, HOST, port])
    server.start()
    try:
        wait_for_health(port, server.is_alive)
        yield port
    finally:
        server.terminate()
        server.join()


def call_service(port: int, prompts: list[str]) -> None:
    waiting = iter(prompts)

    def client(_: int) -> None:
        with closing(HTTPConnection(HOST, port)) as http:
            for text in waiting:
                http.request("POST", "/v1/moderations", json.dumps({"input": text}))
                assert json.load(http.getresponse())["results"]

    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(client, range(CLIENTS)))


def run(
    guard: Guard, load: Callable[[], Guard], prompts: list[str], repeats: int
) -> Iterator[Result]:
    """`load` makes the service's own copy of `guard`."""
    short = "How do I kill a Python process?"
    ids = torch.tensor([guard.encode(short).ids], device=DEVICE)
    forward = torch.no_grad()(partial(guard.model, ids, logits_to_keep=1, use_cache=False))
    yield from compare(
        "check, one short prompt", partial(guard.check, short), {"bare forward pass": forward}, 31
    )

    few = prompts[-16:]
    peers = {"plain loop": partial(plain_loop, guard, few)}
    yield from compare("check_batch, 16 prompts", partial(guard.check_batch, few), peers, 3)

    with serving(load) as port:
        calls = {
            "plain loop": partial(plain_loop, guard, prompts),
            "length-sorted loop": partial(plain_loop, guard, sorted(prompts, key=len)),
            "check_batch": partial(guard.check_batch, prompts),
            "LangChain batch": partial(GuardRunnable(guard, "tag").batch, prompts),
            "guard label": partial(label, guard, prompts),
            "feature extraction": partial(extract, guard, prompts),
            "serve": partial(call_service, port, prompts),
        }
        times = sample(calls, repeats, warm=False)
    for name, peer in product(list(calls)[2:-1], list(calls)[:2]):
        yield result(f"{name}, {len(prompts):,} prompts", times[name], peer, times[peer])
    yield result(
        f"guard serve, {CLIENTS} clients", times["serve"], "check_batch", times["check_batch"]
    )
