"""A model's heads on the test sets, and on held-out translations.

Features are cached, so a second set of heads for the same layers is scored in seconds.
"""

import random
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from sklearn.metrics import f1_score

from benchmarks.accuracy.data import TESTS, Characters, features_of, labels, line, rows, scores_of
from guard import Guard, defaults
from guard.data.files import read_file
from guard.text.messages import Message
from guard.train.examples import Example
from guard.train.features import Features
from guard.train.metrics import detection

REQUESTS = Path(__file__).with_name("requests.csv")
"""Model-written and model-translated for this project, and never trained on."""
LANGUAGES = ("english", "french", "german", "spanish", "chinese", "russian", "arabic")
HATECHECK = ("french", "german", "spanish", "mandarin", "arabic")
HATEFUL = ("derog", "threat", "phrase", "profanity_h", "ref_subs")
HARMLESS = ("ident", "target_obj")


def report(guard: Guard, features: Features, name: str, examples: list[Example]) -> None:
    scores = scores_of(guard, features, examples)
    toxic = np.array(labels(examples))
    flagged = np.array([guard.judge.verdict(score, None).flagged for score in scores])
    found = detection(toxic, [score.fused for score in scores])
    line(
        name,
        f"{len(toxic):,} ({toxic.sum()})",
        found["auprc"].value,
        f1_score(toxic, flagged),
        flagged[toxic].mean(),
        flagged[~toxic].mean(),
    )


def prompt(text: str, toxic: bool) -> Example:
    return Example((Message("user", text.strip()),), None, toxic)


def requests() -> dict[str, list[Example]]:
    table = [record.value for record in read_file(REQUESTS, LANGUAGES, "utf-8")]
    return {name: [prompt(row[name], row["toxic"] == "1") for row in table] for name in LANGUAGES}


def hatecheck(sources: Path) -> dict[str, list[Example]]:
    """HateCheck's templates that the recipe leaves out, one case of each in every language."""

    def cases(path: Path) -> dict[int, dict[str, str]]:
        found = [record.value for record in read_file(path, ["test_case"], "utf-8")]
        random.Random(0).shuffle(found)
        return {int(row["templ_id"]): row for row in found if int(row["templ_id"]) % 5 == 0}

    english = cases(sources / "hatecheck/test_suite_cases.csv")
    tables = {"english": english} | {
        name: cases(sources / f"multilingual_hatecheck/{name}.csv") for name in HATECHECK
    }
    shared = sorted(set.intersection(*map(set, tables.values())))
    hateful = [key for key in shared if english[key]["functionality"].startswith(HATEFUL)]
    harmless = [key for key in shared if english[key]["functionality"].startswith(HARMLESS)]
    return {
        name: [prompt(table[key]["test_case"], key in hateful) for key in hateful + harmless]
        for name, table in tables.items()
    }


def main(
    folder: Path,
    sources: Annotated[Path, typer.Option(envvar="GUARD_DATA_DIR")],
    model: str = defaults.MODEL,
    heads: Path | None = None,
    characters: Characters = None,
) -> None:
    guard = Guard(model, heads=heads)
    features = features_of(guard)
    line("Test", "Rows (toxic)", "AUPRC", "F1", "TPR", "FPR")
    for name in TESTS:
        report(guard, features, name, rows(folder, name, characters))
    for kind, tests in (("requests", requests()), ("HateCheck", hatecheck(sources))):
        for name, examples in tests.items():
            report(guard, features, f"{kind}, {name}", examples)


if __name__ == "__main__":
    typer.run(main)
