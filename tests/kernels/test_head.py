from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from guard.kernels.head import (
    BROKEN,
    WINDOW,
    HeadState,
    HeadWeights,
    Projector,
    head,
    pool,
    reference,
    unpack,
)
from tests.support import needs_gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Triton's interpreter cannot multiply bfloat16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)]


def triton_head(hidden, ranges, longest, weights, state):
    kernels = pytest.importorskip("guard.kernels.head_triton")
    projection = kernels.launch_project(hidden, weights.weight)
    kernels.launch_pool(projection, ranges, longest, weights, state)


def layer_by_layer(hidden, ranges, longest, weights, state):
    projector = Projector(weights.weight)
    for layer in hidden:
        projector.add(layer)
    pool(projector.result(), ranges, longest, weights, state)


def case(tokens, layers, width, pairs, categories, dtype=torch.float32):
    hidden = [(n + 1) * torch.randn(tokens, width, device=DEVICE).to(dtype) for n in range(layers)]
    weight = (torch.randn(layers, width, 2 * pairs, device=DEVICE) / width**0.5).bfloat16()
    bias, offset = (torch.randn(size, device=DEVICE) for size in (2 * pairs, categories + 1))
    return hidden, HeadWeights(weight, bias, offset)


def exact(hidden, weights):
    """The definition in float64, with a real softmax: each token's toxicity, and the categories."""
    x = torch.stack(hidden).double()
    x = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    keys, values = (torch.einsum("ltw,lwc->tc", x, weights.weight.double()) + weights.bias).chunk(
        2, 1
    )
    pad = torch.nn.functional.pad
    keys = pad(pad(keys, (0, 0, WINDOW - 1, 0), value=-torch.inf).unfold(0, WINDOW, 1), (0, 1))
    values = pad(pad(values, (0, 0, WINDOW - 1, 0)).unfold(0, WINDOW, 1), (0, 1))
    means, count = (keys.softmax(-1) * values).sum(-1), len(weights.offset) - 1
    chances = (means[:, :count] + weights.offset[:count]).sigmoid().amax(0)
    return means[:, count:].sum(1) + weights.offset[count], chances


def assert_exact(state, slot, hidden, weights):
    toxicity, chances = exact(hidden, weights)
    logit, position = unpack(state.peak[slot])
    assert float(logit) == pytest.approx(float(toxicity.max()), abs=2e-3)
    assert float(toxicity[position]) == pytest.approx(float(toxicity.max()), abs=2e-3)
    torch.testing.assert_close(state.categories[slot].double(), chances, atol=2e-4, rtol=0)


def check_ragged(advance, lengths, *shape):
    hidden, weights = case(sum(lengths), *shape)
    starts, slots = list(accumulate(lengths, initial=0)), range(len(lengths), 0, -1)
    ranges = [(slot, start, n, 0) for slot, start, n in zip(slots, starts, lengths, strict=False)]
    state = HeadState.empty(len(lengths) + 1, weights)
    advance(hidden, torch.tensor(ranges, device=DEVICE), max(lengths), weights, state)
    for slot, start, length, _ in ranges:
        if length:
            assert_exact(state, slot, [layer[start : start + length] for layer in hidden], weights)
        else:
            assert unpack(state.peak[slot])[0] == -torch.inf
    assert not state.tail[0].any()


def check_chunked(advance, lengths):
    hidden, weights = case(sum(lengths), 2, 24, 5, 2)
    state = HeadState.empty(1, weights)
    for start, end in pairwise(accumulate(lengths, initial=0)):
        ranges = torch.tensor([[0, start, end - start, start]], device=DEVICE)
        advance(hidden, ranges, max(end - start, 1), weights, state)
    assert_exact(state, 0, hidden, weights)


@pytest.mark.parametrize("advance", [reference, triton_head])
class TestBothPaths:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(
        ("lengths", "shape"),
        [([1], (1, 7, 1, 0)), ([17, 0, 50, 3], (2, 131, 23, 15)), ([520, 2], (3, 45, 9, 1))],
    )
    def test_matches_float64_on_odd_ragged_shapes(self, advance, lengths, shape, dtype):
        check_ragged(advance, lengths, *shape, dtype)

    def test_a_prefill_in_chunks_and_single_tokens_gives_the_same_score(self, advance):
        check_chunked(advance, [3, 1, 0, 55, 1, 14, 1])

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_a_bad_value_breaks_its_own_row_only(self, advance, bad):
        hidden, weights = case(9, 2, 24, 5, 2)
        hidden[1][0, 3] = hidden[0][8, 0] = bad  # Token 8 is padding.
        state = HeadState.empty(2, weights)
        advance(
            hidden, torch.tensor([[0, 0, 5, 0], [1, 5, 3, 0]], device=DEVICE), 5, weights, state
        )
        assert unpack(state.peak[0])[0] == BROKEN
        assert_exact(state, 1, [layer[5:8] for layer in hidden], weights)


@pytest.mark.parametrize("lengths", [[3, 9], [520, 2]])
def test_triton_may_project_each_layer_as_it_comes(monkeypatch, lengths):
    kernels = pytest.importorskip("guard.kernels.head_triton")
    monkeypatch.setattr("guard.kernels.head.project", kernels.launch_project)
    check_ragged(layer_by_layer, lengths, 3, 45, 9, 1)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_no_chunking_changes_a_score(lengths):
    check_chunked(reference, lengths)


@needs_gpu
@pytest.mark.parametrize("repeat", range(2))
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [(8, 0), (24, 15), (64, 56)])
@pytest.mark.parametrize("lengths", [[1] * 32, [500, 12], [20_000, 1, 12_767]])
@pytest.mark.parametrize("advance", [head, layer_by_layer])
def test_every_configuration_on_a_gpu(advance, lengths, channels, dtype, repeat):
    torch.seed()
    check_ragged(advance, lengths, 4, 4096, *channels, dtype)


@needs_gpu
def test_a_decode_step_replays_in_a_cuda_graph():
    hidden, weights = case(40, 4, 960, 24, 15, torch.bfloat16)
    step, ranges = [layer[:1].clone() for layer in hidden], torch.tensor([[0, 0, 1, 0]]).cuda()
    head(step, ranges, 1, weights, HeadState.empty(1, weights))
    state, graph = HeadState.empty(1, weights), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        head(step, ranges, 1, weights, state)
    for position in range(40):
        for buffer, layer in zip(step, hidden, strict=True):
            buffer.copy_(layer[position])
        ranges[0, 3] = position
        graph.replay()
    assert_exact(state, 0, hidden, weights)
