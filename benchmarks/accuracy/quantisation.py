"""What happens to heads made in bfloat16 when they are forced onto another precision."""

import random
from pathlib import Path

import torch
import typer

from benchmarks.accuracy.data import line, model_name, rows
from guard import Guard
from guard.engine.model import load_model
from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.scoring.fingerprint import drift

PRECISIONS = {
    "bfloat16": {"dtype": "bfloat16"},
    "float32": {"dtype": "float32"},
    "8 bits": {"bits": 8},
    "4 bits": {"bits": 4},
}


def main(folder: Path, size: str = "360M", toxic: int = 100, benign: int = 400) -> None:
    guard, examples = Guard(model_name(size)), rows(folder, "toxicchat.train")
    random.Random(0).shuffle(examples)
    texts = [
        [e.text for e in examples if e.toxic == flag and len(e.text) < 120]
        for flag in (True, False)
    ]
    passages = [guard.encode(text) for text in texts[0][:toxic] + texts[1][:benign]]
    line("Precision", "Drift", "TPR", "FPR", "Mean change of a benign logit")
    baseline = None
    for name, options in PRECISIONS.items():
        runner = Runner(Tap(load_model(model_name(size), **options)), guard.chat)
        moved = drift(
            guard.heads.fingerprint,
            runner.fingerprint().outputs(guard.heads.sides, guard.heads.muli),
        )
        logits = torch.tensor([score.fused for score in guard.scorer.score(runner.read, passages)])
        baseline = logits if baseline is None else baseline
        flags, change = (
            (logits > guard.threshold("prompt")).float(),
            (logits - baseline)[-benign:].mean(),
        )
        line(
            name,
            moved,
            float(flags[:-benign].mean()),
            float(flags[-benign:].mean()),
            f"{change:+.2f}",
        )


if __name__ == "__main__":
    typer.run(main)
