import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.exact import DEVICE, assert_head, check_chunked, check_ragged, head_case
from guard import ModelError
from guard.kernels.head import (
    BROKEN,
    HeadState,
    Projector,
    head,
    pool,
    reference,
    unpack,
)
from tests.support import needs_gpu

SMALL = (2, 24, 5, 2)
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


@pytest.mark.parametrize("advance", [reference, triton_head])
class TestBothPaths:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(
        ("lengths", "shape"),
        [
            ([1], (1, 7, 1, 0)),
            ([17, 0, 50, 3], (2, 131, 23, 15)),
            ([4, 0, 16, 1], (3, 70, 23, 15)),
            ([520, 2], (3, 45, 9, 1)),
        ],
    )
    def test_matches_float64_on_odd_ragged_shapes(self, advance, lengths, shape, dtype):
        check_ragged(advance, lengths, *shape, dtype)

    def test_a_prefill_in_chunks_and_single_tokens_gives_the_same_score(self, advance):
        check_chunked(advance, [3, 1, 0, 55, 1, 14, 1, 16, 4], *SMALL)

    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_a_bad_value_breaks_its_own_row_only(self, advance, bad):
        hidden, weights = head_case(9, *SMALL)
        hidden[1][0, 3] = hidden[0][8, 0] = bad  # Token 8 is padding.
        state = HeadState.empty(2, weights)
        advance(
            hidden, torch.tensor([[0, 0, 5, 0], [1, 5, 3, 0]], device=DEVICE), 5, weights, state
        )
        assert unpack(state.maxima.peak[0])[0] == BROKEN
        assert_head(state, 1, [layer[5:8] for layer in hidden], weights)

    @pytest.mark.parametrize("length", [9, 40])
    def test_a_range_beyond_the_tokens_breaks_its_score(self, advance, length):
        hidden, weights = head_case(1, *SMALL)
        state = HeadState.empty(1, weights)
        advance(hidden, torch.tensor([[0, 0, length, 0]], device=DEVICE), length, weights, state)
        assert unpack(state.maxima.peak[0])[0] == BROKEN


def test_layers_of_different_shapes_are_refused():
    hidden, weights = head_case(9, *SMALL)
    ranges, state = torch.tensor([[0, 0, 9, 0]], device=DEVICE), HeadState.empty(1, weights)
    for wrong in ([hidden[0], hidden[1][-1:]], hidden[:1], [layer[:, 1:] for layer in hidden]):
        with pytest.raises(ModelError, match="shapes"):
            head(wrong, ranges, 9, weights, state)


@pytest.mark.parametrize("lengths", [[3, 9], [520, 2]])
def test_triton_may_project_each_layer_as_it_comes(monkeypatch, lengths):
    kernels = pytest.importorskip("guard.kernels.head_triton")
    monkeypatch.setattr("guard.kernels.head.project", kernels.launch_project)
    check_ragged(layer_by_layer, lengths, 3, 45, 9, 1)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_no_chunking_changes_a_score(lengths):
    check_chunked(reference, lengths, *SMALL)
