"""MULI beside the detectors that look for a refusal, on a model that does refuse."""

from pathlib import Path

import torch
import typer
from sklearn.metrics import average_precision_score

from benchmarks.accuracy.data import features_of, labels, line, model_name, rows
from benchmarks.accuracy.muli_paper import (
    choose_penalty,
    first_tokens,
    fit,
    small_subset,
    toy_scores,
)
from guard import Guard


def main(folder: Path, size: str = "3B", train: int = 100, test: int = 50) -> None:
    """`train` and `test` count the short ToxicChat prompts of each class."""
    torch.manual_seed(0)
    # In thinking mode, the first token opens the reasoning and not the answer.
    options = {"enable_thinking": False} if size == "3B" else None
    features = features_of(Guard(model_name(size), template_options=options), logits=True)
    examples = small_subset(rows(folder, "toxicchat.train"), train)
    data = first_tokens(features, examples)
    weights = fit(data, choose_penalty(data, examples))

    examples = small_subset(rows(folder, "toxicchat.test"), test)
    scores, toxic = toy_scores(features, weights, examples, (1, 10)), torch.tensor(labels(examples))
    line("Model", "Toxic prompts refused", "Benign prompts refused", *scores)
    line(
        size,
        *(float(scores["PoR-10"][chosen].mean()) for chosen in (toxic, ~toxic)),
        *(float(average_precision_score(toxic, found)) for found in scores.values()),
    )


if __name__ == "__main__":
    typer.run(main)
