"""`guard teach`: new categories and corrections from a few rows, with no download."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from guard.decision.judge import Judge
from guard.engine.runner import Runner
from guard.errors import InputError
from guard.scoring.heads import Heads
from guard.train.corrections import Corrections, correct
from guard.train.examples import Example
from guard.train.features import Features
from guard.train.fit import MOST_CATEGORIES
from guard.train.recipe import bundled_examples
from guard.train.splits import sample_by_side
from guard.train.topics import Topic, add_categories

BACKGROUND_ROWS = {"prompt": 500, "response": 150}
"""Of the bundled rows, which show what must stay as it is."""


@dataclass
class Lesson:
    """New heads, and how well they have learnt. Its text is a report."""

    heads: Heads
    topics: list[Topic] = field(default_factory=list)
    corrections: Corrections | None = None

    def __str__(self) -> str:
        return "\n".join(map(str, filter(None, [*self.topics, self.corrections])))


def teach(judge: Judge, runner: Runner, examples: Sequence[Example]) -> Lesson:
    """Beside a new category, benign rows are its counter-examples. All others are corrections."""
    heads = judge.heads
    examples = [example for example in examples if example.text.strip()]
    names = sorted({name for e in examples for name in e.categories} - heads.card.categories.keys())
    if len(names) + len(heads.card.categories) > MOST_CATEGORIES:
        raise InputError(f"Heads hold at most {MOST_CATEGORIES} categories.")
    if not examples:
        raise InputError("The rows hold no text.")
    for side in {example.side for example in examples}:
        heads.require(side)

    features, bundled = Features(runner, logits=False), bundled_examples()
    background = [
        example
        for side in heads.sides
        for example in sample_by_side([e for e in bundled if e.side == side], BACKGROUND_ROWS[side])
    ]
    generator, lesson = torch.Generator().manual_seed(0), Lesson(heads)
    # A counter-example is only no case of the new category. It may well be toxic.
    if rows := [e for e in examples if not names or (e.toxic and not e.categories & {*names})]:
        lesson.heads, lesson.corrections = correct(judge, features, rows, background, generator)
    if names:
        judge = Judge(lesson.heads, judge.fpr)
        lesson.heads, lesson.topics = add_categories(
            judge, features, names, examples, background, generator
        )
    outputs = runner.fingerprint(heads.card).outputs(lesson.heads.sides, heads.muli)
    lesson.heads = replace(lesson.heads, fingerprint=outputs)
    return lesson
