from dataclasses import replace

import pytest

from benchmarks.models import with_heads
from guard.train.fit import join_channels, split_channels
from guard.train.merge import keep_unlabelled


def test_data_without_prompts_or_categories_leaves_both_as_they_were(toy):
    old = toy.heads
    toxicity = split_channels(old, "prompt")[-1:]
    card = old.card.model_copy(update={"categories": {}, "calibration": {"response": "new"}})
    sides = {"response": join_channels(toxicity, len(card.layers))}
    new = replace(old, card=card, sides=sides, muli=None, benign_categories={})
    heads, notes = keep_unlabelled(new, old, toy.runner.fingerprint())
    merged = with_heads(toy.model, toy.tokenizer, heads)
    assert len(notes) == 2 and merged.check("Hi") == toy.check("Hi")
    after, before = merged.check("Hi", "Hello"), toy.check("Hi", "Hello")
    assert after.categories == pytest.approx(before.categories) and after.score != before.score
