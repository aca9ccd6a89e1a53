"""What each stage of LEPL-MLL adds, on BeaverTails with one label a row. Macro mAP, three seeds."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import typer
from sklearn.metrics import average_precision_score

from benchmarks.accuracy.data import Characters, features_of, line, model_name, rows
from guard import Guard
from guard.scoring.heads import Heads
from guard.train.fit import fit_categories
from guard.train.lepl import Stages

ARMS = {
    "Single labels": ("train-single", Stages(False, False, False)),
    "+ enhancement": ("train-single", Stages(True, False, False)),
    "+ pseudo-labels": ("train-single", Stages(True, True, False)),
    "+ GCN": ("train-single", Stages()),
    "Full labels": ("train", Stages(False, False, False)),
}


def main(
    folder: Path,
    size: str = "360M",
    seeds: int = 3,
    characters: Characters = None,
) -> None:
    guard = Guard(model_name(size))
    features = features_of(guard)

    def encoded(name: str, complete: bool) -> list:
        found = rows(folder, f"beavertails.{name}", characters)
        examples = [replace(example, complete=complete) for example in found]
        pairs = [(example, example.passage(features.runner.chat)) for example in examples]
        features.prepare([passage for _, passage in pairs])
        return [pair for pair in pairs if pair[1].start < pair[1].end]

    validation, test = encoded("val", True), encoded("test", True)
    names = sorted({name for example, _ in test for name in example.categories})
    truth = np.array([[name in example.categories for name in names] for example, _ in test])
    descriptions = {name: name.replace("_", " ") for name in names}

    def quality(train: list, stages: Stages, start: Heads | None, seed: int) -> float:
        generator = torch.Generator().manual_seed(seed)
        head, _ = fit_categories(features, train, descriptions, stages, generator, start)
        head.tokens = head.tokens.of([passage for _, passage in test])
        return average_precision_score(truth, head.predict())

    line("Training labels", "From scratch", "From the shipped heads")
    for arm, (name, stages) in ARMS.items():
        train = encoded(name, name == "train") + validation
        found = [
            100 * np.array([quality(train, stages, start, seed) for seed in range(seeds)])
            for start in (None, guard.heads)
        ]
        line(arm, *(f"{values.mean():.1f} ± {values.std():.1f}" for values in found))


if __name__ == "__main__":
    typer.run(main)
