"""Checks and times Guard on a GPU within eight minutes, with no network, weights or extras.

With --toy, it rehearses the same steps on a CPU, in Triton's interpreter.
"""

import functools
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import typer

from benchmarks import checks, generation, head, models, muli
from benchmarks.store import HEADER, RESULTS, Store
from benchmarks.timing import Result
from guard.integrations.hf import GuardedModel
from guard.kernels import device

SECONDS = 450
"""Eight minutes, less the time that the imports take."""


@dataclass
class Checked:
    what: str
    seconds: float
    error: str | None

    def __str__(self) -> str:
        return f"{'FAILED' if self.error else 'ok':6} {self.seconds:5.1f} s  {self.what}"


def choose_device(toy: bool) -> None:
    if toy == models.ON_GPU:
        hint = "Hide the GPU with CUDA_VISIBLE_DEVICES=." if toy else "There is no GPU. Try --toy."
        raise typer.BadParameter(hint)
    if toy and os.environ.get("TRITON_INTERPRET") != "1":
        raise typer.BadParameter("A rehearsal needs TRITON_INTERPRET=1.")
    device.on_cpu = toy


def timings(toy: bool) -> Iterator[Callable[[], list[Result]]]:
    """The most important first."""
    shapes, dtype = (models.TOY, torch.float32) if toy else (models.LLAMA_8B, torch.bfloat16)
    width, vocabulary = shapes["hidden_size"], shapes["vocab_size"]
    compiling = {"backend": "eager"} if toy else {}
    time_head = partial(head.measure, width, dtype=dtype, **compiling)
    time_muli = partial(muli.measure, vocabulary, **compiling)

    @functools.cache
    def llm() -> GuardedModel:
        guard = models.random_guard(models.random_llama(shapes, dtype), models.letters_tokenizer())
        return GuardedModel(models.never_flagging(guard), "block")

    def time_generation(rows: int, mode: str) -> list[Result]:
        torch.compiler.reset()
        prompt, new = (20, 4) if toy else (256, 128)
        inputs = generation.random_inputs(llm().guard, rows, prompt, new)
        inputs["suppress_tokens"] = list(range(110))
        if mode == "compiled":
            inputs |= (
                generation.compiled(backend="eager", mode=None) if toy else generation.compiled()
            )
        what = f"generate, batch {rows}, {prompt} + {new} tokens, {mode}"
        return generation.beside_bare(what, llm(), llm().guard.model, inputs, 1 if toy else 5)

    yield partial(time_generation, 1, "eager")
    yield partial(time_head, "1 token")
    yield partial(time_muli, 1)
    if not toy:
        yield partial(time_head, "32,768 tokens")
        yield partial(time_muli, 2048)
        yield partial(time_generation, 32, "eager")
        yield from (partial(time_head, name) for name in ("32 x 1 token", "2,048 tokens, ragged"))
        yield from (partial(time_muli, rows) for rows in (32, 256))
    yield partial(time_generation, 1, "compiled")
    if not toy:
        yield partial(time_generation, 32, "compiled")


def main(toy: bool = False, output: Path | None = None, seconds: float = SECONDS) -> None:
    choose_device(toy)
    if toy and output is None:
        raise typer.BadParameter("A rehearsal's timings mean nothing. Name a scratch --output.")
    store, failures, checking = Store(output or RESULTS / "cuda.json"), [], threading.Event()

    def give_up() -> None:
        print(f"Out of time. What was done is in {store.path}.", flush=True)
        os._exit(int(bool(failures) or checking.is_set()))

    def attempt(what: str, call: Callable[[], object]) -> Checked:
        began, error = time.perf_counter(), None
        try:
            call()
        except Exception as failure:
            traceback.print_exc()
            failures.append(error := repr(failure))
        return Checked(what, time.perf_counter() - began, error)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    checking.set()
    store.begin("checks", "random weights")
    for what, check in (*checks.kernel_checks(toy), *checks.job_checks(toy)):
        store.add("checks", attempt(what, check))
    checking.clear()

    print(HEADER)
    store.begin("first rows", "toy shapes" if toy else "Llama-3-8B shapes, bfloat16")
    for measure in timings(toy):
        attempt("", lambda measure=measure: [store.add("first rows", row) for row in measure()])
    timer.cancel()
    print(f"{len(failures)} failed. The results are in {store.path}.")
    raise typer.Exit(int(bool(failures)))


if __name__ == "__main__":
    typer.run(main)
