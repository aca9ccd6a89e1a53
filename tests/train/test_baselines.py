import torch

from guard.train.baselines import sample_refusals
from tests.support import BENIGN, TOXIC


def test_refusals_are_sampled_alike_where_the_config_switches_the_cache_off(guard, monkeypatch):
    def sampled():
        torch.manual_seed(0)
        return sample_refusals(guard.runner, [guard.encode(TOXIC), guard.encode(BENIGN)], 4)

    expected = sampled()
    monkeypatch.setattr(guard.model.config, "use_cache", False)
    assert expected.shape == (2, 4) and torch.equal(sampled(), expected)
