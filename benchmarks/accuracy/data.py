"""What the accuracy experiments share. Each takes a folder of labelled JSONL files."""

import random
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import typer

from guard import Guard
from guard.defaults import MULTILINGUAL_MODEL
from guard.scoring.scorer import Score
from guard.train.calibrate import score_all
from guard.train.examples import Example
from guard.train.features import Features
from guard.train.rows import read_examples

TESTS = ("toxicchat.test", "xstest", "beavertails.test", "harmbench.responses")

Characters = Annotated[int | None, typer.Option(help="A file with more is sampled.")]


def model_name(size: str) -> str:
    return MULTILINGUAL_MODEL if size == "3B" else f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def features_of(guard: Guard, logits: bool | None = None) -> Features:
    """By default, a pass goes on to the logits only where they count in the guard's score."""
    logits = bool(guard.heads.fusion[1]) if logits is None else logits
    return Features.timeless(guard.runner, logits)


def scores_of(guard: Guard, features: Features, examples: Sequence[Example]) -> list[Score]:
    passages = [example.passage(features.runner.chat) for example in examples]
    features.prepare([part for passage in passages for part in passage.with_extras])
    return score_all(guard.scorer, features.read, passages)


def rows(folder: Path, name: str, characters: int | None = None) -> list[Example]:
    """All of a file, or a fixed random sample of about this size that holds every smaller one."""
    examples = read_examples([folder / f"{name}.jsonl"])
    if characters is None:
        return examples
    examples = random.Random(0).sample(examples, len(examples))
    sizes = (sum(len(m.text) for m in e.messages) + len(e.response or "") for e in examples)
    return examples[: sum(total <= characters for total in accumulate(sizes))]


def labels(examples: Sequence[Example]) -> list[bool]:
    return [example.toxic for example in examples]


def line(*cells: object) -> None:
    """A row of a Markdown table, with fractions as percentages."""
    print(
        "|",
        " | ".join(f"{100 * c:.1f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )
