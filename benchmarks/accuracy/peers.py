"""`unitary/toxic-bert` and a TF-IDF baseline, on the rows that Guard is tested on."""

from pathlib import Path

import numpy as np
import torch
import typer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline, make_union
from transformers import pipeline

from benchmarks.accuracy.data import TESTS, labels, line, rows
from guard.decision.thresholds import threshold
from guard.engine.model import best_device, fast_dtype
from guard.train.examples import Example
from guard.train.metrics import detection
from guard.train.recipe import load_recipe
from guard.train.splits import hold_out


def report(name: str, test: str, examples: list[Example], scores: np.ndarray, cut: float) -> None:
    found = detection(labels(examples), scores, cut)
    f1 = float(f1_score(labels(examples), scores > cut))
    line(name, test, found["auprc"].value, f1, found["tpr"].value, found["fpr"].value)


def tf_idf(name: str, examples: list[Example], tests: dict[str, list[Example]]) -> None:
    """Calibrated as Guard is, to 1% on held-out rows."""
    train, held = hold_out(examples, 0.01)
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, min_df=2)
    model = make_pipeline(make_union(words, letters), LogisticRegression(alpha=0.1, max_iter=500))
    model.fit([example.text for example in train], labels(train))
    benign = torch.tensor(model.decision_function([example.text for example in held]))
    cut = threshold(benign.sort(descending=True).values, 0.01)
    for test, found in tests.items():
        report(
            f"TF-IDF on {name}", test, found, model.decision_function([e.text for e in found]), cut
        )


def main(folder: Path) -> None:
    tests, recipe = {name: rows(folder, name) for name in TESTS}, load_recipe().examples
    line("Detector", "Test", "AUPRC", "F1", "TPR", "FPR")
    tf_idf("ToxicChat", rows(folder, "toxicchat.train"), {TESTS[0]: tests[TESTS[0]]})
    for side in ("prompt", "response"):
        same = {name: found for name, found in tests.items() if found[0].side == side}
        tf_idf("the recipe", [example for example in recipe if example.side == side], same)

    bert = pipeline("text-classification", "unitary/toxic-bert", dtype=fast_dtype(best_device()))
    for name, examples in tests.items():
        examples = sorted(examples, key=lambda example: len(example.text))
        found = bert([example.text for example in examples], truncation=True, batch_size=8)
        report("toxic-bert", name, examples, np.array([top["score"] for top in found]), 0.5)


if __name__ == "__main__":
    typer.run(main)
