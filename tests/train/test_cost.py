from collections import Counter

import pytest

from guard.train import cost
from guard.train.features import Features, feature_bytes
from guard.train.recipe import bundled_examples


def test_the_recipe_is_cut_to_the_disk_and_to_a_number_of_tokens(guard, monkeypatch):
    rows = [(example, example.passage(guard.chat)) for example in bundled_examples()]
    features = Features(guard.runner)
    assert cost.within_budget(rows, features, None) == rows
    quick = cost.within_budget(rows, features, 5000)
    assert 4000 < sum(p.end - p.start for _, p in quick) <= 5000
    assert len({(example.side, example.toxic) for example, _ in quick}) == 4

    monkeypatch.setattr(cost, "DISK", 1e8)
    kept = cost.within_budget(rows, features, None)
    sizes = [feature_bytes(guard.tap, p.end - p.start, p.side == "prompt") for _, p in kept]
    assert 0.9e8 < sum(sizes) <= 1e8 and "1 GB of disk" in str(cost.of_fitting(guard.runner))


def test_a_weight_counts_for_as_much_in_a_sample_as_in_all_rows(guard):
    examples = bundled_examples()
    rows = [(example, example.passage(guard.chat)) for example in examples]
    given = {passage: example.weight for example, passage in rows}
    wanted, found = Counter(), Counter()
    for example in examples:
        wanted[example.weight] += example.weight
    for example, passage in cost.within_budget(rows, Features(guard.runner), 5000):
        found[given[passage]] += example.weight
    assert len(wanted) > 2 and found == pytest.approx(wanted)


def test_a_fit_that_stores_no_logits_keeps_more_rows_on_the_same_disk(guard, monkeypatch):
    rows = [(example, example.passage(guard.chat)) for example in bundled_examples()]
    monkeypatch.setattr(cost, "DISK", 1e8)
    kept = cost.within_budget(rows, Features(guard.runner, logits=False), None)
    assert 0.9e8 < feature_bytes(guard.tap, sum(p.end - p.start for _, p in kept), 0) <= 1e8
