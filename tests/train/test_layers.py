import torch

from guard.train import layers
from guard.train.features import Feature, Features
from guard.train.recipe import Corpus, bundled_examples


def choice(runner, monkeypatch, informative):
    """With features that show the label only from tapped layer number `informative` on."""
    examples = bundled_examples()[::2]
    toxic = {e.passage(runner.chat).ids for e in examples if e.toxic}

    def load(self, passages):
        hidden = torch.randn(len(passages), 2, len(runner.tap.layers), 8)
        hidden[[passage.ids in toxic for passage in passages], :, informative:] += 2
        return [Feature(row.bfloat16(), torch.zeros(0, 1)) for row in hidden]

    monkeypatch.setattr(Features, "load", load)
    monkeypatch.setattr(Features, "prepare", lambda self, passages: None)
    monkeypatch.setattr("guard.train.augment.augment", list)
    monkeypatch.setattr("guard.train.fit.hold_out", lambda rows, fpr: (rows, []))
    monkeypatch.setattr(layers, "PILOT_TOKENS", 4000)
    torch.manual_seed(0)
    return layers.choose_layers(runner, Corpus(examples, {}, [], is_recipe=True))


def test_a_quick_fit_reads_no_deeper_than_it_needs_to(guard, monkeypatch):
    assert choice(guard.runner, monkeypatch, 0) == guard.tap.layers[:2]
    assert choice(guard.runner, monkeypatch, 3) == guard.tap.layers
