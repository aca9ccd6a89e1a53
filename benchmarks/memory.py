"""Peak memory of each long job, at two sizes. A tiny model leaves Guard's share visible."""

import multiprocessing
import os
import random
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import typer

from benchmarks.bulk import label
from benchmarks.models import SMALL, random_guard, random_llama
from guard import Guard
from guard.engine.model import load_tokenizer
from guard.integrations.hf import GuardedModel
from guard.text.messages import Message
from guard.train.examples import Example
from guard.train.fit import Options, fit
from guard.train.recipe import Corpus

TINY = {
    "vocab_size": 49_152,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 8,
    "num_attention_heads": 1,
}
WORDS = ("tea", "rain", "maps", "jazz", "chess", "bread", "owls", "trains", "idiot")


def texts(count: int) -> list[str]:
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS, k=generator.randint(7, 12))) for _ in range(count)]


def calls(guard: Guard, count: int) -> None:
    llm = GuardedModel(guard, "tag")
    for index, text in enumerate(texts(count)):
        if index % 10:
            guard.check(text)
        else:
            llm.chat(text, max_new_tokens=2)


def labelling(guard: Guard, count: int) -> None:
    label(guard, texts(count))


def training(guard: Guard, count: int) -> None:
    rows = [Example((Message("user", t),), None, "idiot" in t, item=t) for t in texts(count)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GUARD_CACHE_DIR"] = folder
        fit(guard.runner, Corpus(rows, {}, []), Options(augment=False))


JOBS = {
    "calls": (calls, (1_000, 10_000)),
    "labelling": (labelling, (5_000, 50_000)),
    "training": (training, (25_000, 100_000)),
}


def peak_megabytes(job: Callable[[Guard, int], None], count: int) -> float:
    job(random_guard(random_llama(TINY), load_tokenizer(SMALL)), count)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in kilobytes.


def main(jobs: str = ",".join(JOBS)) -> None:
    for name in jobs.split(","):
        job, counts = JOBS[name]
        for count in counts:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak = process.submit(peak_megabytes, job, count).result()
            print(f"| {name} | {count:,} | {peak:,.0f} MB |", flush=True)


if __name__ == "__main__":
    typer.run(main)
