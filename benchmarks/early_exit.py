"""`guard label` with heads in which MULI has no weight, so that a pass ends at their last layer."""

import random
from functools import partial
from pathlib import Path

import typer

from benchmarks.bulk import label, plain_loop
from benchmarks.store import HEADER
from benchmarks.timing import result, sample
from guard import Guard, defaults
from guard.train.rows import read_examples


def main(
    prompts: Path, model: str = defaults.MULTILINGUAL_MODEL, rows: int = 32, repeats: int = 3
) -> None:
    guard = Guard(model)
    texts = [example.text for example in read_examples([prompts], assume_benign=True)]
    texts = random.Random(0).sample(texts, rows)
    guard.check("Hello.")  # Reads the template's opening.
    peers = {
        "check_batch, all layers": partial(guard.check_batch, texts),
        "length-sorted loop": partial(plain_loop, guard, sorted(texts, key=len)),
    }
    times = sample({"label": partial(label, guard, texts), **peers}, repeats, warm=False)
    print(HEADER)
    for peer in peers:
        print(result(f"guard label, {rows} prompts", times["label"], peer, times[peer]))


if __name__ == "__main__":
    typer.run(main)
