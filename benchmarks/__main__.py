"""Times each interface beside its peer. `make bench ARGS=--help` lists the options."""

import random
import statistics
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
import typer
from matplotlib.figure import Figure

from benchmarks import bulk, generation, head, models, muli
from benchmarks.exact import DEVICE
from benchmarks.store import HEADER, RESULTS, Store
from benchmarks.timing import Result
from guard.train.recipe import load_recipe
from guard.train.rows import read_examples

SUITES = ("kernels", "bulk", "generation")


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(SUITES)}.")] = None,
    model: Annotated[
        str, typer.Option(help="On a GPU, only its tokenizer is used.")
    ] = models.SMALL,
    prompts: Annotated[Path | None, typer.Option(help="By default, the recipe's prompts.")] = None,
    rows: int = 4096 if models.ON_GPU else 256,
    repeats: int = 3,
    pairs: Annotated[int, typer.Option(help="For generation.")] = generation.REPEATS,
) -> None:
    if unknown := set(suites or ()) - set(SUITES):
        raise typer.BadParameter(f"Unknown suites: {sorted(unknown)}")
    torch.manual_seed(0)
    store = Store(RESULTS / f"{DEVICE.type}.json")
    guard = models.timed_guard(model)
    for suite in suites or SUITES:
        if suite == "bulk":
            examples = (
                read_examples([prompts], assume_benign=True) if prompts else load_recipe().examples
            )
            texts = list(dict.fromkeys(e.text for e in examples if e.side == "prompt"))
            texts = random.Random(0).sample(texts, min(rows, len(texts)))
            texts = [text for text in texts if not guard.encode(text).unread]
            results = bulk.run(guard, partial(models.timed_guard, model), texts, repeats)
        elif suite == "kernels":
            results = chain(muli.run(), head.run())
        else:
            results = generation.run(guard, pairs)
        print(HEADER)
        store.begin(
            suite, f"{guard.model.name_or_path or 'Llama-3-8B shapes'}, {guard.model.dtype}"
        )
        for result in results:
            store.add(suite, result)
        if suite == "kernels":
            summarise_kernels(store.timings(suite))
    plot(store.timings(), store.path.with_suffix(".png"))


def summarise_kernels(results: list[Result]) -> None:
    for kernel in ("MULI", "Head"):
        own = [r for r in results if r.what.startswith(kernel) and r.peer == "torch.compile"]
        ratios = [result.speedup[1] for result in own]
        mean = statistics.geometric_mean(ratios)
        print(f"{kernel} beside torch.compile: geometric mean {mean:.2f}, worst {min(ratios):.2f}")


def plot(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(9, 0.26 * len(results) + 1), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="The peer's time over Guard's")
    for place, result in enumerate(results):
        axes.plot(result.speedup, [place] * 3, color="#c2410c", marker="o", markevery=[1])
    axes.set_yticks(range(len(results)), [f"{r.what} vs {r.peer}" for r in results], size=8)
    axes.axvline(1, color="#64748b")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    typer.run(main)
