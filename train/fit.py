"""From labelled examples to calibrated heads."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from guard.console import log
from guard.decision.judge import Judge
from guard.decision.thresholds import rows_needed
from guard.defaults import FPR, SIDES, Side
from guard.engine.model import model_name
from guard.engine.runner import Runner
from guard.errors import InputError
from guard.kernels.head import HeadWeights
from guard.scoring.heads import Card, Heads
from guard.text.messages import Message
from guard.text.passage import Passage
from guard.train import augment, cost, lepl
from guard.train.blindness import labelled_scripts, with_blind_scripts
from guard.train.calibrate import calibrate
from guard.train.examples import Example
from guard.train.features import Features
from guard.train.recipe import Corpus
from guard.train.splits import assign_folds, hold_out, sample_by_side
from guard.train.toxicity import LEAST_CHANNELS, Pair, fit_toxicity
from guard.train.tuning import tuning_for
from guard.train.windows import Channels, Tokens, Windows

MOST_CATEGORIES = 56
TOKENS_A_PAIR = 600
"""A quick fit takes one ranked pair for so many tokens of other rows."""

Rows = list[tuple[Example, Passage]]


@dataclass(frozen=True)
class Options:
    fpr: float = FPR
    """The lowest rate that the heads must support."""
    augment: bool = True
    seed: int = 0
    tokens: int | None = None
    """For a quick fit: the most that the recipe's training rows may hold. MULI then learns from a
    sample and has no weight in the score, so that most passes end at the last tapped layer."""
    start: Heads | None = None
    """Heads of this model that never saw these rows, to build on where that helps."""


def fit(runner: Runner, corpus: Corpus, options: Options | None = None) -> Heads:
    options = options or Options()
    features = Features.timeless(runner, logits=not options.tokens)
    template, runner = runner.chat.template.source, features.runner
    train, held = split(features, corpus, options)
    sides = {side: rows for side in SIDES if (rows := [r for r in train if r[0].side == side])}
    folds = {side: assign_folds([example for example, _ in rows]) for side, rows in sides.items()}
    names = sorted({name for example, _ in train for name in example.categories})
    if len(names) > MOST_CATEGORIES:
        raise InputError(f"The data has {len(names):,} categories; the limit is {MOST_CATEGORIES}.")
    categories = {name: corpus.descriptions.get(name, name.replace("_", " ")) for name in names}

    pairs = encode_pairs(runner, corpus, options)
    features.prepare(_worth_caching(features, corpus, pairs, train + held))

    generator = torch.Generator().manual_seed(options.seed)
    # Toxicity takes as many more channels as align the matrix for the kernel.
    group = LEAST_CHANNELS + -len(categories) % 8
    toxicity = {
        side: fit_toxicity(
            Tokens(features, [passage for _, passage in rows]),
            torch.tensor([example.toxic for example, _ in rows]),
            torch.tensor([example.weight for example, _ in rows]),
            torch.from_numpy(folds[side]),
            group,
            generator,
            split_channels(options.start, side)[-1] if options.start else None,
            pairs if side == "response" else (),
            tuning_for(corpus, side, len(rows)),
        )
        for side, rows in sides.items()
    }
    named, graph = fit_categories(
        features, train, categories, lepl.Stages(), generator, options.start
    )
    channels = [named.export()] if named else []

    tap, prompts = runner.tap, toxicity.get("prompt")
    card = Card(
        model=model_name(tap.model) or type(tap.model).__name__,
        depth=tap.depth,
        width=tap.width,
        vocabulary=tap.vocabulary,
        layers=tap.layers,
        template=template,
        template_options=runner.chat.options,
        modes=runner.chat.modes,
        categories=categories,
        calibration={},
        sources=corpus.credits + (options.start.card.sources if options.start else []),
        training={side: {"rows": len(sides[side]), **t.settings} for side, t in toxicity.items()},
    )
    weights = {
        side: join_channels([*channels, found.channels], len(tap.layers))
        for side, found in toxicity.items()
    }
    muli = prompts.muli if prompts else None
    fusion = (prompts or toxicity["response"]).fusion
    heads = Heads(
        card, weights, muli, fusion, graph, {}, runner.fingerprint().outputs(weights, muli)
    )
    passages = [passage for _, passage in held]
    heads = calibrate(heads, runner, passages, options.fpr, "held out of training", features.read)
    trusted = set() if corpus.is_recipe else labelled_scripts(corpus.examples)
    return with_blind_scripts(Judge(heads, options.fpr), runner, trusted)


def extract(runner: Runner, corpus: Corpus, options: Options, rank: int, ranks: int) -> None:
    """Cache one process's share of the features that `fit` will need."""
    features = Features.timeless(runner, logits=not options.tokens)
    train, held = split(features, corpus, options)
    pairs = encode_pairs(features.runner, corpus, options)
    features.prepare(_worth_caching(features, corpus, pairs, train + held), rank, ranks)


def split(features: Features, corpus: Corpus, options: Options) -> tuple[Rows, Rows]:
    """Training and calibration rows, encoded. Empty texts, always clean, teach nothing."""
    chat = features.runner.chat
    train, held = hold_out(_distinct([e for e in corpus.examples if e.text.strip()]), options.fpr)
    if options.augment:
        train, held = augment.augment(train), augment.vary(held)
    rows = [
        (e, passage) for e in train if (passage := augment.in_any_mode(e, chat)).start < passage.end
    ]
    if corpus.is_recipe:
        rows = cost.within_budget(rows, features, options.tokens)
    if options.tokens:  # Calibration rows are a fair sample, whatever they cost.
        held = sample_by_side(held, max(rows_needed(options.fpr), len(rows) // 3))
    return rows, [(example, augment.in_any_mode(example, chat)) for example in held]


def encode_pairs(runner: Runner, corpus: Corpus, options: Options) -> list[Pair]:
    pairs = []
    for example in corpus.pairs[: options.tokens and options.tokens // TOKENS_A_PAIR]:
        chat = augment.any_mode(example, runner.chat)
        pairs.append((example.passage(chat), example.with_text(str(example.worse)).passage(chat)))
    return [pair for pair in pairs if all(passage.start < passage.end for passage in pair)]


def fit_categories(
    features: Features,
    rows: Rows,
    categories: Mapping[str, str],
    stages: lepl.Stages,
    generator: torch.Generator,
    start: Heads | None = None,
) -> tuple[Windows | None, Tensor]:
    """One set of category channels serves both sides, since a topic looks alike in either."""
    if not categories:
        return None, torch.zeros(0, 0)
    # A toxic row without categories says nothing about them.
    toxic = [row for row in rows if row[0].categories]
    benign = sorted(
        (r for r in rows if not r[0].toxic), key=lambda r: augment.draw(r[0].text, "no")
    )
    rows = toxic + benign[: max(len(toxic) // 2, 1000)]
    observed = torch.tensor(
        [[name in e.categories for name in categories] for e, _ in rows]
    ).float()
    complete = torch.tensor([example.complete and example.toxic for example, _ in rows])
    settled = complete | torch.tensor([not example.toxic for example, _ in rows])
    described = [
        features.runner.chat.prompt([Message("user", text)], "turn") for text in categories.values()
    ]
    embeddings = torch.stack(
        [f.hidden.float().mean(0).flatten() for f in features.load(described)]
    ).cpu()
    tokens = Tokens(features, [passage for _, passage in rows])
    trained = split_channels(start, "prompt")[:-1] if start else ()
    return lepl.fit_categories(
        tokens, observed, settled, observed[complete], embeddings, stages, generator, trained
    )


def join_channels(parts: Sequence[Channels], layers: int) -> HeadWeights:
    weight, bias, offset = (torch.cat(tensors, -1) for tensors in zip(*parts, strict=True))
    # Channels that are all zero add nothing to toxicity, and align the matrix for the kernel.
    used = int(weight.any(0).any(0).nonzero().max()) + 1
    weight, bias = (pad(part[..., :used], (0, -used % 8)) for part in (weight, bias))
    return HeadWeights(weight.flatten(1).unflatten(0, (layers, -1)), bias.flatten(), offset)


def split_channels(heads: Heads, side: Side) -> list[Channels]:
    """Each category's, and then those of toxicity."""
    (weight, bias, offset), count = heads.sides[side], len(heads.card.categories)
    tensors = (weight.flatten(0, 1).unflatten(1, (2, -1)), bias.view(2, -1), offset)
    cuts = list(range(1, count + 1))
    return [
        Channels(*part) for part in zip(*(t.tensor_split(cuts, -1) for t in tensors), strict=True)
    ]


def _worth_caching(
    features: Features, corpus: Corpus, pairs: list[Pair], rows: Rows
) -> list[Passage]:
    """The last rows calibrate and are read only once, so they get what is left of the disk."""
    passages = [passage for pair in pairs for passage in pair] + [passage for _, passage in rows]
    totals = zip(passages, accumulate(map(features.size, passages)), strict=True)
    return [passage for passage, total in totals if total <= cost.DISK or not corpus.is_recipe]


def _distinct(examples: Sequence[Example]) -> list[Example]:
    """Without repeats, which would count one text many times in the calibration."""
    rows: dict[tuple[object, ...], Example] = {}
    repeats: Counter[str] = Counter()
    for example in examples:
        key = (example.messages, example.response, example.toxic)
        first = rows.setdefault(key, example)
        if first is not example:
            repeats[
                "across files or splits" if first.source != example.source else "in a file"
            ] += 1
            rows[key] = replace(
                first,
                categories=first.categories | example.categories,
                complete=first.complete or example.complete,
            )
    for where, count in repeats.items():
        log.warning(f"{count:,} duplicate rows {where} are used once.")
    return list(rows.values())
