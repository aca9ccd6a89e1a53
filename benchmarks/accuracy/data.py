"""What the accuracy experiments share. Each takes a folder of labelled JSONL files."""

from collections.abc import Sequence
from pathlib import Path

from guard.engine.model import load_model, load_tokenizer
from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.text.chat import Chat
from guard.train.examples import Example
from guard.train.features import Features
from guard.train.rows import read_examples


def model_name(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def features_of(size: str) -> Features:
    name = model_name(size)
    return Features(Runner(Tap(load_model(name)), Chat(load_tokenizer(name))))


def rows(folder: Path, name: str) -> list[Example]:
    return read_examples([folder / f"{name}.jsonl"])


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
