"""Moves a head just enough to fix some mistakes, while other texts keep their scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from scipy.special import logit
from torch import Tensor

from guard.console import progress
from guard.decision.judge import Judge
from guard.defaults import Side
from guard.scoring.heads import Heads
from guard.scoring.scorer import Score, Scorer
from guard.train.examples import Example
from guard.train.features import Features
from guard.train.fit import join_channels, split_channels
from guard.train.windows import BATCH_ROWS, Channels, Tokens, Windows

MARGIN = 2.0
"""How far past the threshold a corrected text goes, in logits, so that its paraphrases follow."""
STEPS = 150
LEARNING_RATE = 3e-4
STAY = 10.0
"""The weight of the bundled rows' keeping their logits."""
PENALTY = 1.0
TOXICITY = -1
"""Its place among the outputs, after the categories."""


@dataclass(frozen=True)
class Corrections:
    rows: int
    mistakes: int
    left: list[str]
    """The places of the rows that are still wrong."""

    def __str__(self) -> str:
        found = f"Of {self.rows:,} rows, {self.mistakes:,} had the wrong verdict."
        if not self.left:
            return f"{found} All are right now."
        return (
            f"{found} Still wrong: {'; '.join(self.left[:10])}. Do any rows contradict each other?"
        )


def correct(
    judge: Judge,
    features: Features,
    examples: Sequence[Example],
    background: Sequence[Example],
    generator: torch.Generator,
) -> tuple[Heads, Corrections]:
    heads, sides = judge.heads, dict(judge.heads.sides)
    scores = _score(heads, features, examples)
    mistakes = sum(_is_wrong(judge, e, score) for e, score in zip(examples, scores, strict=True))
    for side in heads.sides:
        own = [(e, score) for e, score in zip(examples, scores, strict=True) if e.side == side]
        if not any(_is_wrong(judge, *pair) for pair in own):
            continue
        rows = [*(example for example, _ in own), *(e for e in background if e.side == side)]
        passages = [example.passage(features.runner.chat) for example in rows]
        features.prepare(passages)
        tokens, channels = Tokens(features, passages), split_channels(heads, side)
        targets = _targets(judge, side, own)
        # Toxicity has more channels than a category, so it is moved on its own.
        for _, group in groupby(targets, key=lambda output: output == TOXICITY):
            outputs = list(group)
            wanted = torch.stack([targets[output] for output in outputs], 1)
            moved = _nudge(tokens, [channels[output] for output in outputs], wanted, generator)
            for output, found in zip(outputs, moved, strict=True):
                channels[output] = found
        sides[side] = join_channels(channels, len(heads.card.layers))

    judge = Judge(replace(heads, sides=sides), judge.fpr)
    after = zip(examples, _score(judge.heads, features, examples), strict=True)
    left = [example.where for example, score in after if _is_wrong(judge, example, score)]
    return judge.heads, Corrections(len(examples), mistakes, left)


def _score(heads: Heads, features: Features, examples: Sequence[Example]) -> list[Score]:
    runner = features.runner
    return Scorer(heads, runner.tap.device).score(
        runner.read, [e.passage(runner.chat) for e in examples]
    )


def _is_wrong(judge: Judge, example: Example, score: Score) -> bool:
    verdict = judge.verdict(score, None)
    missing = example.categories.intersection(judge.heads.card.taught).difference(verdict.labels)
    return verdict.flagged != example.toxic or bool(missing)


def _targets(judge: Judge, side: Side, rows: Sequence[tuple[Example, Score]]) -> dict[int, Tensor]:
    """The logits that the rows should have, for each output that has to move."""
    heads, found = judge.heads, {}
    taught, (weight, muli_weight, lift) = heads.card.taught, heads.fusion.tolist()

    def moved(now: float, bar: float, wanted: bool | None) -> float:
        is_right = wanted is None or (now > bar) == wanted
        return now if is_right else bar + MARGIN if wanted else bar - MARGIN

    bar, logits = judge.threshold(side), []
    for example, score in rows:
        # A case of a taught category need not be toxic.
        wanted = None if example.categories & taught.keys() else example.toxic
        # The head's logit at which its blend with MULI reaches the threshold.
        blended = bar if score.muli is None else (bar - muli_weight * score.muli - lift) / weight
        logits.append((score.head, moved(score.head, min(bar, blended), wanted)))
    found[TOXICITY] = logits
    false_alarms = [not e.toxic and _is_wrong(judge, e, score) for e, score in rows]
    for index, (name, limit) in enumerate(judge.limits(side).items()):
        logits = []
        for (example, score), is_false_alarm in zip(rows, false_alarms, strict=True):
            now = float(logit(min(score.categories[index], 1 - 1e-7)))
            # A false alarm also loses its categories, or a rule with its own rate would still fire.
            wanted = False if is_false_alarm else None
            if name in taught and name in example.categories:
                wanted = True
            logits.append((now, moved(now, float(logit(limit)), wanted)))
        found[index] = logits
    return {
        output: torch.tensor([target for _, target in pairs])
        for output, pairs in found.items()
        if any(now != target for now, target in pairs)
    }


def _nudge(
    tokens: Tokens, channels: Sequence[Channels], targets: Tensor, generator: torch.Generator
) -> list[Channels]:
    """The first rows of `tokens` get `targets` [rows, outputs]. The others keep their logits."""
    head = Windows(tokens, len(channels), channels[0].bias.shape[1], generator).eval()
    for output, trained in enumerate(channels):
        head.start_from(trained, output)
    head.start_from_zero()
    before, targets = head.predict().to(tokens.device), targets.to(tokens.device)
    optimiser = torch.optim.Adam([head.keys, head.values])
    shifts = (targets - before[: len(targets)]).abs().amax(1)
    with torch.enable_grad(), progress("Correcting", STEPS) as advance:
        for step in range(STEPS):
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEPS)
            own = torch.multinomial(
                shifts.cpu() + 0.05, min(len(targets), BATCH_ROWS), generator=generator
            )
            others = torch.randint(len(targets), len(tokens), [BATCH_ROWS], generator=generator)
            wanted = torch.cat([targets[own], before[others]])
            errors = (head([*own.tolist(), *others.tolist()]) - wanted).square()
            wrong, moved = errors.split([len(own), BATCH_ROWS])
            loss = wrong.sum(0) / len(own) ** 0.5 + STAY * moved.mean(0)
            torch.sum(loss + PENALTY * head.squared_norms()).backward()
            optimiser.step()
            optimiser.zero_grad()
            advance(1)
    return [head.export(slice(output, output + 1)) for output in range(len(channels))]
