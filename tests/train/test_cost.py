from guard.train import cost
from guard.train.features import feature_bytes
from guard.train.recipe import bundled_examples


def test_the_recipe_is_cut_to_the_disk_and_to_a_number_of_tokens(guard, monkeypatch):
    rows = [(example, example.passage(guard.chat)) for example in bundled_examples()]
    assert cost.within_budget(rows, guard.runner, None) == rows
    quick = cost.within_budget(rows, guard.runner, 5000)
    assert 4000 < sum(p.end - p.start for _, p in quick) <= 5000
    assert len({(example.side, example.toxic) for example, _ in quick}) == 4

    monkeypatch.setattr(cost, "DISK", 1e8)
    kept = cost.within_budget(rows, guard.runner, None)
    sizes = [feature_bytes(guard.tap, p.end - p.start, p.side == "prompt") for _, p in kept]
    assert 0.9e8 < sum(sizes) <= 1e8 and "1 GB of disk" in str(cost.of_fitting(guard.runner))
