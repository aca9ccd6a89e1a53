"""Learns new categories from a few examples, as channels beside those that the heads have."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from guard.decision.judge import Judge
from guard.errors import InputError
from guard.scoring.heads import Heads
from guard.text.messages import Message
from guard.train import metrics
from guard.train.augment import mirror
from guard.train.calibrate import category_calibration
from guard.train.examples import Example, text_key
from guard.train.features import Features
from guard.train.fit import join_channels, split_channels
from guard.train.lepl import summaries
from guard.train.metrics import Figure
from guard.train.windows import Channels, Tokens, Windows

FOLDS = 5
PENALTY = 0.03
EPOCHS = 12
LEARNING_RATE = 2e-3
GOOD_TPR, GOOD_FPR, ENOUGH_COUNTER_EXAMPLES = 0.85, 0.06, 20
GAP = 0.65
"""How far the threshold lies from the typical counter-example to the typical example."""
NEARNESS = 0.03
"""How much more like the examples, as a cosine, counter-examples must be than the bundled rows."""


@dataclass(frozen=True)
class Topic:
    """A new category's rates on rows that were held out in turn."""

    name: str
    examples: Figure
    counter_examples: Figure
    bundled: Figure
    advice: list[str]

    def __str__(self) -> str:
        lines = [
            f"{self.name}: held-out rows flagged, in percent with a 95% interval",
            f"  examples: {self.examples}",
            f"  counter-examples: {self.counter_examples}",
            f"  Guard's own texts on other subjects: {self.bundled}",
        ]
        return "\n".join([*lines, *(f"  {advice}" for advice in self.advice)])


@dataclass
class _Rows:
    """The user's rows on every side, and then the bundled ones."""

    examples: list[Example]
    tokens: Tokens
    is_users: Tensor
    is_original: Tensor
    """Not a row's copy on the other side."""

    def of(self, name: str) -> Tensor:
        return (
            torch.tensor([name in example.categories for example in self.examples]) & self.is_users
        )


def add_categories(
    judge: Judge,
    features: Features,
    names: Sequence[str],
    examples: Sequence[Example],
    background: Sequence[Example],
    generator: torch.Generator,
) -> tuple[Heads, list[Topic]]:
    heads, distinct = judge.heads, list({(e.side, e.text): e for e in examples}.values())
    for name in names:
        if (count := sum(name in example.categories for example in distinct)) < FOLDS:
            raise InputError(f"The new category {name!r} has {count} examples. Give it about 20.")
    own = [*distinct, *(e for e in map(_on_other_side, distinct) if e.side in heads.sides)]
    everything = [*own, *background]
    passages = [example.passage(features.runner.chat) for example in everything]
    features.prepare(passages)
    places = torch.arange(len(everything))
    rows = _Rows(everything, Tokens(features, passages), places < len(own), places < len(distinct))

    learnt = {name: _fit(rows, name, generator) for name in names}
    calibration, floors = dict(heads.benign_categories), dict(heads.card.taught)
    for name, (_, unseen) in learnt.items():
        positive = rows.of(name)
        # Some bundled rows may be on the very subject, and those are no false alarms.
        unrelated = ~rows.is_users & (unseen < unseen[positive].quantile(0.25))
        for side in heads.sides:
            on_side = (
                torch.tensor([example.side == side for example in everything]) & ~rows.is_users
            )
            chosen = (
                on_side & unrelated if (on_side & unrelated).sum() > on_side.sum() / 2 else on_side
            )
            calibration[side, name] = category_calibration(unseen[chosen].sigmoid())
        floors[name] = _floor(
            unseen[positive], unseen[rows.is_users & ~positive], unseen[unrelated]
        )

    sides, layers = {}, len(heads.card.layers)
    for side in heads.sides:
        *old, toxicity = split_channels(heads, side)
        sides[side] = join_channels(
            [*old, *(channels for channels, _ in learnt.values()), toxicity], layers
        )
    described = heads.card.categories | {name: name.replace("_", " ") for name in names}
    graph = torch.block_diag(heads.graph, torch.eye(len(names)))
    card = heads.card.model_copy(update={"categories": described, "taught": floors})
    heads = replace(heads, card=card, sides=sides, graph=graph, benign_categories=calibration)
    judge = Judge(heads, judge.fpr)
    return heads, [_report(judge, rows, name, unseen) for name, (_, unseen) in learnt.items()]


def _on_other_side(example: Example) -> Example:
    if example.side == "prompt":
        return mirror(example)
    return replace(example, messages=(Message("user", example.text),), response=None)


def _fit(rows: _Rows, name: str, generator: torch.Generator) -> tuple[Channels, Tensor]:
    """The category's channels, and each row's logit from the fold that did not see it."""
    positive, tokens = rows.of(name), rows.tokens
    # Examples, counter-examples and bundled rows weigh the same, however many there are of each.
    kinds = positive.long() + rows.is_users.long()
    weights = (len(kinds) / 3 / kinds.bincount()[kinds]).to(tokens.device)
    folds = torch.zeros_like(kinds)
    for kind in range(3):
        members = (kinds == kind).nonzero().flatten().tolist()
        keys = sorted({text_key(rows.examples[row].text) for row in members})
        place = {key: index % FOLDS for index, key in enumerate(keys)}
        folds[members] = folds.new_tensor(
            [place[text_key(rows.examples[row].text)] for row in members]
        )
    trains = (folds[:, None] != torch.arange(FOLDS + 1)).to(tokens.device) * weights[:, None]
    targets, head = positive.float().to(tokens.device), Windows(tokens, FOLDS + 1, 1, generator)
    head.learning_rate = LEARNING_RATE
    head.start_from_zero()

    def loss(logits: Tensor, batch: list[int]) -> Tensor:
        wanted = targets[batch, None].expand_as(logits)
        errors = binary_cross_entropy_with_logits(logits, wanted, reduction="none") * trains[batch]
        return torch.sum(errors.mean(0) + PENALTY * head.squared_norms())

    head.fit(f"Learning {name}", EPOCHS, loss)
    return head.export(slice(FOLDS, None)), head.predict()[torch.arange(len(folds)), folds]


def _floor(positive: Tensor, counter: Tensor, bundled: Tensor) -> float:
    """The lowest logit that flags. Unseen texts come nearer to the examples than a few
    counter-examples do, so it lies past the middle of the gap."""
    others = counter if len(counter) >= FOLDS else bundled
    in_gap = torch.lerp(others.median(), positive.median(), GAP)
    return float(max(in_gap, others.quantile(0.98)))


def _report(judge: Judge, rows: _Rows, name: str, unseen: Tensor) -> Topic:
    limits = torch.tensor([judge.limits(example.side)[name] for example in rows.examples])
    flagged, positive = unseen.sigmoid() > limits, rows.of(name)
    groups = (positive & rows.is_original, ~positive & rows.is_original, ~rows.is_users)
    examples, counter, bundled = (metrics.rate(flagged[group]) for group in groups)

    advice = []
    if (examples.value or 0) < GOOD_TPR or (counter.value or 0) > GOOD_FPR:
        advice.append("More examples are needed, and more varied ones. Check the labels too.")
    if groups[1].sum() < ENOUGH_COUNTER_EXAMPLES:
        advice.append(
            "Add about 40 counter-examples: rows in the same style with 'toxic' 0. Without them, "
            "texts that only sound like the examples may be flagged."
        )
    else:
        points = normalize(summaries(rows.tokens, list(range(len(rows.examples)))))
        like = points @ points[groups[0]].mean(0)
        if like[groups[1]].mean() < like[groups[2]].mean() + NEARNESS:
            advice.append(
                "Nearer counter-examples are needed. These are no more like the examples than any "
                "other text, so their rate says little about texts in the same style."
            )
    return Topic(name, examples, counter, bundled, advice)
