"""Heads trained on ToxicChat, as by `guard train --data --no-augment --tokens`, on its test set."""

from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from benchmarks.accuracy.data import Characters, features_of, line, model_name, rows
from benchmarks.accuracy.shipped import report
from guard import Guard
from guard.lookup import QUICK_TOKENS
from guard.train.fit import Options, fit
from guard.train.recipe import Corpus


def main(folder: Path, size: str = "360M", characters: Characters = None) -> None:
    shipped = Guard(model_name(size))
    train, test = (rows(folder, f"toxicchat.{name}", characters) for name in ("train", "test"))
    print(f"{len(train):,} training rows")
    line("Start", "Rows (toxic)", "AUPRC", "F1", "TPR", "FPR")
    for name, start in {"the shipped heads": shipped.heads, "nothing": None}.items():
        options = Options(augment=False, tokens=QUICK_TOKENS, start=start)
        with TemporaryDirectory() as heads:
            fit(shipped.runner, Corpus(train, {}, []), options).save(Path(heads))
            guard = Guard(shipped.model, heads=heads)
        report(guard, features_of(guard), name, test)


if __name__ == "__main__":
    typer.run(main)
