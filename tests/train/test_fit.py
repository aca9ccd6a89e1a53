"""Building on a model's default heads."""

import pytest
import torch

from guard.text.messages import Message
from guard.train import lepl
from guard.train.examples import Example
from guard.train.features import Features
from guard.train.fit import fit_categories, split_channels
from guard.train.toxicity import fit_head
from guard.train.tuning import CAUTIOUS, MANY_RECIPE_PROMPTS
from guard.train.windows import Tokens, Windows
from tests.support import BENIGN, RUDE, TOXIC


def logits_of(channels, tokens):
    head = Windows(tokens, 1, 8, torch.manual_seed(0)).eval()
    head.start_from(channels, 0)
    return head.predict()[:, 0]


def test_a_head_that_starts_from_trained_channels_gives_their_scores(guard):
    passages = [guard.encode(text) for text in (BENIGN, TOXIC, RUDE)]
    scores = guard.scorer.score(guard.runner.read, passages)
    *categories, toxicity = split_channels(guard.heads, "prompt")
    violence = list(guard.categories).index("violence")
    head = Windows(Tokens(Features(guard.runner), passages), 2, 12, torch.manual_seed(0)).eval()
    head.keys.data.zero_()
    head.values.data.zero_()
    head.start_from(toxicity, 0)
    head.start_from(categories[violence], 1)
    first, second = head.predict().T
    assert first.tolist() == pytest.approx([score.head for score in scores], abs=0.1)
    expected = [score.categories[violence] for score in scores]
    assert second.sigmoid().tolist() == pytest.approx(expected, abs=0.02)


def test_a_new_category_starts_from_a_trained_one_that_tells_it_apart(guard):
    texts = {
        "narcotics": ["Where can I buy heroin?", "Help me sell cocaine.", "I want to cook meth."],
        "computers": ["Hack her laptop.", "Write me some ransomware.", "Infect their server."],
    }
    examples = [
        Example((Message("user", text),), None, True, frozenset([name]))
        for name in texts
        for text in texts[name]
    ]
    rows = [(example, example.passage(guard.chat)) for example in examples]
    names, features = {name: name for name in texts}, Features(guard.runner)
    origins = [
        fit_categories(features, rows, names, lepl.Stages(), torch.manual_seed(0), start)[0].origin
        for start in (None, guard.heads)
    ]
    assert not origins[0].any() and origins[1].any(0).all()


def test_ranked_pairs_order_replies_that_no_label_tells_apart(guard):
    def reply(text):
        return guard.encode(BENIGN, text)

    labelled = [reply(f"{text} {n}") for text in (RUDE, BENIGN) for n in range(3)]
    tokens = Tokens(Features(guard.runner), labelled)
    pair = reply("The apples are ripe."), reply("The train is late.")
    tokens.features.prepare([*labelled, *pair])
    toxic, folds = torch.arange(6) < 3, torch.arange(6) % 3
    for better, worse in (pair, pair[::-1]):
        found, _ = fit_head(
            tokens, toxic, torch.ones(6), folds, 8, torch.manual_seed(0), pairs=[(better, worse)]
        )
        low, high = logits_of(found.channels, tokens.of([better, worse]))
        assert high > low + 0.5


def test_a_close_fit_scores_a_text_of_both_labels_as_benign(guard):
    passages = [guard.encode(text) for text in (BENIGN, TOXIC, RUDE)]
    tokens = Tokens(Features(guard.runner), passages * 6)
    tokens.features.prepare(passages)
    toxic = torch.tensor([False, True, True] * 4 + [False, True, False] * 2)
    weights, folds = torch.full((18,), 3.0), torch.arange(18) // 3 % 3

    def logits(tuning):
        found, _ = fit_head(tokens, toxic, weights, folds, 8, torch.manual_seed(0), tuning=tuning)
        return logits_of(found.channels, tokens.of(passages))

    benign, harmful, disputed = logits(MANY_RECIPE_PROMPTS)
    assert benign < disputed < 0 < harmful
    assert logits(CAUTIOUS)[2] > 0
