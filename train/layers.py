"""How deep a quick fit reads: its passes end at the last tapped layer, so fewer are faster."""

import torch

from guard.console import log
from guard.engine.runner import Runner
from guard.train.features import Features
from guard.train.fit import Options, split
from guard.train.recipe import Corpus
from guard.train.splits import assign_folds
from guard.train.toxicity import LEAST_CHANNELS, fit_head
from guard.train.tuning import tuning_for
from guard.train.windows import Tokens

PILOT_TOKENS = 20_000
FEWEST_LAYERS = 2
TOLERANCE = 0.01
"""The AUPRC that a shorter pass may cost. Less than this is noise in so small a sample."""


def choose_layers(runner: Runner, corpus: Corpus, seed: int = 0) -> tuple[int, ...]:
    """The first few of the tapped layers, if out of fold they rank a sample as well as more do."""
    layers = runner.tap.layers
    if len(layers) <= FEWEST_LAYERS:
        return layers
    features = Features.timeless(runner, logits=False)
    train, _ = split(features, corpus, Options(tokens=PILOT_TOKENS))
    examples, passages = zip(*(row for row in train if row[0].side == "prompt"), strict=True)
    features.prepare(passages)

    def quality(count: int) -> float:
        found, _ = fit_head(
            Tokens(features, passages, count),
            torch.tensor([example.toxic for example in examples]),
            torch.tensor([example.weight for example in examples]),
            torch.from_numpy(assign_folds(examples)),
            LEAST_CHANNELS,
            torch.Generator().manual_seed(seed),
            tuning=tuning_for(corpus, "prompt", len(examples)),
        )
        return found.settings["out_of_fold_auprc"]

    qualities = {layers[:count]: quality(count) for count in range(FEWEST_LAYERS, len(layers) + 1)}
    enough = max(qualities.values()) - TOLERANCE
    chosen = next(choice for choice, found in qualities.items() if found >= enough)
    log.warning(f"Reading layers {chosen}. The AUPRC of each choice, out of fold: {qualities}.")
    return chosen
