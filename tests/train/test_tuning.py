import pytest
import torch

from guard.train.recipe import Corpus
from guard.train.tuning import MANY_PROMPTS, tuning_for


@pytest.mark.parametrize(
    ("is_recipe", "side", "rows", "expected"),
    [
        (True, "prompt", MANY_PROMPTS - 1, [1, 3, 5]),
        (True, "prompt", MANY_PROMPTS, [6, 3, 5]),
        (True, "response", MANY_PROMPTS, [1, 1, 5]),
        (False, "prompt", MANY_PROMPTS, [1, 1, 5]),
    ],
)
def test_only_the_recipes_prompts_are_weighed_by_class(is_recipe, side, rows, expected):
    tuning = tuning_for(Corpus([], {}, [], is_recipe), side, rows)
    weights = tuning.weigh(torch.tensor([1.0, 1.0, 5.0]), torch.tensor([False, True, True]))
    assert weights.tolist() == pytest.approx([3 * weight / sum(expected) for weight in expected])
