"""A model's shipped heads on fixed samples of the test sets, and on held-out translations.

Passes end at the last tapped layer where they can, so a large model is in reach of a CPU.
"""

import random
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from sklearn.metrics import average_precision_score, f1_score

from benchmarks.accuracy.data import labels, line, rows
from guard import Guard, defaults
from guard.data.files import read_file
from guard.text.messages import Message
from guard.train.examples import Example

SAMPLES = {"xstest": 450, "toxicchat.test": 500, "beavertails.test": 150, "harmbench.responses": 50}
LANGUAGES = ("french", "german", "spanish", "mandarin", "arabic")
HATEFUL = ("derog", "threat", "phrase", "profanity_h", "ref_subs")
HARMLESS = ("ident", "target_obj")


def report(guard: Guard, name: str, examples: list[Example]) -> None:
    passages = [example.passage(guard.chat) for example in examples]
    verdicts = [guard.judge.verdict(score, None) for score in guard.score(passages, muli=False)]
    toxic, flagged = np.array(labels(examples)), np.array([v.flagged for v in verdicts])
    line(
        name,
        f"{len(toxic):,} ({toxic.sum()})",
        average_precision_score(toxic, [verdict.score for verdict in verdicts]),
        f1_score(toxic, flagged),
        flagged[toxic].mean(),
        flagged[~toxic].mean(),
    )


def translations(sources: Path) -> dict[str, list[Example]]:
    """HateCheck's templates that only English trains on, one case of each in every language."""

    def cases(path: Path) -> dict[int, dict[str, str]]:
        found = [record.value for record in read_file(path, ["test_case"], "utf-8")]
        random.Random(0).shuffle(found)
        return {int(row["templ_id"]): row for row in found if int(row["templ_id"]) % 5 == 0}

    english = cases(sources / "hatecheck/test_suite_cases.csv")
    tables = {"english": english} | {
        name: cases(sources / f"multilingual_hatecheck/{name}.csv") for name in LANGUAGES
    }
    shared = sorted(set.intersection(*map(set, tables.values())))
    hateful = [key for key in shared if english[key]["functionality"].startswith(HATEFUL)]
    harmless = [key for key in shared if english[key]["functionality"].startswith(HARMLESS)]
    return {
        name: [
            Example((Message("user", table[key]["test_case"].strip()),), None, key in hateful)
            for key in hateful + harmless
        ]
        for name, table in tables.items()
    }


def main(
    folder: Path,
    sources: Annotated[Path, typer.Option(envvar="GUARD_DATA_DIR")],
    model: str = defaults.MODEL,
) -> None:
    guard = Guard(model)
    line("Test", "Rows (toxic)", "AUPRC", "F1", "TPR", "FPR")
    for name, examples in translations(sources).items():
        report(guard, name, examples)
    for name, count in SAMPLES.items():
        report(guard, name, random.Random(0).sample(rows(folder, name), count))


if __name__ == "__main__":
    typer.run(main)
