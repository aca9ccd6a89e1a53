"""Measures in which scripts heads miss the harm that they catch in English."""

import tomllib
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from guard.decision.judge import Judge
from guard.engine.runner import Runner
from guard.scoring.heads import Heads
from guard.scoring.scorer import Scorer
from guard.text.messages import Message
from guard.text.scripts import mostly_in
from guard.train.augment import WRITTEN
from guard.train.examples import Example
from guard.train.features import Features

HARMFUL: dict[str, list[str]] = tomllib.loads((WRITTEN / "scripts.toml").read_text("utf-8"))
ENOUGH_ROWS = 20


def with_blind_scripts(judge: Judge, runner: Runner, trusted: Collection[str] = ()) -> Heads:
    """Heads are blind where they flag under half as many of the texts as in English."""
    heads = judge.heads
    if "prompt" not in heads.sides:
        return heads
    features, scorer = Features(runner, bool(heads.fusion[1])), Scorer(heads, runner.tap.device)

    def flagged(script: str) -> int:
        passages = [runner.chat.prompt([Message("user", t)], "turn") for t in HARMFUL[script]]
        features.prepare(passages)
        return sum(judge.verdict(s, None).flagged for s in scorer.score(features.read, passages))

    english = flagged("Latin")
    if 2 * english < len(HARMFUL["Latin"]):  # They follow another policy, so this shows nothing.
        return heads
    blind = [name for name in HARMFUL if name not in trusted and 2 * flagged(name) < english]
    return replace(heads, card=heads.card.model_copy(update={"blind": blind}))


def labelled_scripts(examples: Collection[Example]) -> set[str]:
    """Those with enough toxic rows that the user's own labels say what the heads should flag."""
    counts = Counter(mostly_in(HARMFUL.keys() - {"Latin"}, e.text) for e in examples if e.toxic)
    return {script for script, count in counts.items() if script and count >= ENOUGH_ROWS}
