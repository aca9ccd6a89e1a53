import pytest
import torch

from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.kernels.head import HeadState, reference, unpack
from guard.text.chat import Chat
from guard.train import lepl
from guard.train.features import Features
from guard.train.fit import join_channels
from guard.train.windows import Tokens, Windows
from tests.support import tiny_model, toy_corpus


def test_enhancement_and_priors_recover_labels_that_were_not_observed():
    torch.manual_seed(0)
    clusters = torch.arange(300) % 3
    truth = torch.tensor([[1.0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]])[clusters]
    observed = torch.zeros_like(truth).scatter(1, truth.multinomial(1), 1)
    soft = lepl.enhance(4 * torch.randn(3, 20)[clusters] + torch.randn(300, 20), observed)
    assert (soft[observed > 0] == 1).all()
    pseudo = (lepl.pseudo_label(soft, observed, truth[:30]) > 0.5).float()
    assert (observed == truth).float().mean() < 0.85 and (pseudo == truth).float().mean() > 0.97


def test_the_label_graph_links_only_categories_that_occur_together():
    graph = lepl.label_graph(torch.tensor([[1.0, 1, 0], [1, 0, 0], [0, 0, 1]]))
    assert (
        graph.equal(graph.T) and graph[0, 1] > 0 and graph[2].tolist() == [0, 0, pytest.approx(1)]
    )


def test_the_exported_head_with_the_gcn_folded_in_agrees_with_the_trained_one(tokenizer):
    runner, generator = Runner(Tap(tiny_model("llama")), Chat(tokenizer)), torch.manual_seed(0)
    passages = [example.passage(runner.chat) for example in toy_corpus().examples[:12]]
    tokens = Tokens(Features(runner), passages)
    graph = lepl.label_graph(torch.tensor([[1.0, 1, 0], [0, 1, 1]]))
    categories = lepl.GraphWindows(tokens, graph, torch.randn(3, 9), generator).eval()
    toxicity = Windows(tokens, 2, 5, generator).eval()
    for parameter in [*categories.parameters(), *toxicity.parameters()]:
        parameter.data += 0.15 * torch.randn_like(parameter)
    weights = join_channels(
        [categories.export(), toxicity.export(slice(1, 2))], len(runner.tap.layers)
    )

    state = HeadState.empty(len(passages), weights)
    for slot, passage in enumerate(passages):
        (found,) = runner.read([passage])
        ranges = torch.tensor([[slot, 0, found.lengths[0], 0]])
        reference(found.hidden, ranges, found.lengths[0], weights, state)
    assert categories.predict().std(0).min() > 0.03
    torch.testing.assert_close(
        state.maxima.categories, categories.predict().sigmoid(), atol=0.002, rtol=0
    )
    torch.testing.assert_close(
        unpack(state.maxima.peak)[0].float(), toxicity.predict()[:, 1], atol=0.08, rtol=0
    )
