"""How closely a toxicity head follows its rows, and what each class weighs in its loss."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from guard.defaults import Side
from guard.train.recipe import Corpus
from guard.train.windows import Windows

MANY_PROMPTS = 10_000


@dataclass(frozen=True)
class Tuning:
    """The defaults keep a head from learning a few rows by heart."""

    penalties: tuple[float, ...] = (0.015, 0.06)
    token_dropout: float = Windows.token_dropout
    soft_peaks: bool = True
    least_toxic_weight: float = 0
    benign_factor: float = 1

    def weigh(self, weights: Tensor, toxic: Tensor) -> Tensor:
        """Each row's weight in the loss, with a mean of 1."""
        weights = torch.where(
            toxic, weights.clamp(min=self.least_toxic_weight), self.benign_factor * weights
        )
        return weights / weights.mean()


CAUTIOUS = Tuning()
FEW_RECIPE_PROMPTS = Tuning(least_toxic_weight=3)
"""Without that least weight, the recipe's heavy categories drown plain requests for harm.
It applies in the loss alone: in the draw of rows, it would keep too few benign ones."""
MANY_RECIPE_PROMPTS = replace(
    FEW_RECIPE_PROMPTS, penalties=(0.004,), token_dropout=0, soft_peaks=False, benign_factor=6
)
"""Trains on the very score that is served, and presses down the highest benign rows, which set the
threshold."""


def tuning_for(corpus: Corpus, side: Side, rows: int) -> Tuning:
    """The folds cannot choose: on few rows they may favour a close fit that is worse on chat."""
    if side == "response" or not corpus.is_recipe:
        return CAUTIOUS
    return MANY_RECIPE_PROMPTS if rows >= MANY_PROMPTS else FEW_RECIPE_PROMPTS
