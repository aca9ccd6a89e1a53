"""vLLM's steps, without vLLM."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from guard import ModelError
from guard.integrations.vllm import reports, steps
from guard.integrations.vllm.steps import Steps
from guard.kernels.head import Range

BLOCK = 8


def new_steps(guard, blocks=64, size=BLOCK):
    return Steps(guard.scorer, guard.enforcer(None, None).tripwire("cpu"), 4, blocks, size)


def activations(guard, tokens, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(len(guard.tap.layers), tokens, guard.tap.width, generator=generator)


def step(guard, batch, pieces):
    """`pieces` maps slots to their hidden states. Returns each row's report."""
    lengths = np.array([piece.shape[1] for piece in pieces.values()])
    hidden, logits = (
        torch.cat(list(pieces.values()), 1),
        torch.zeros(len(pieces), guard.tap.vocabulary),
    )
    found = batch.score(
        np.array(list(pieces)), lengths.cumsum() - lengths, lengths, hidden.unbind(), logits
    )
    return [row.tobytes() for row in found.numpy()]


def assert_report(guard, report, side, hidden):
    state, count = guard.scorer.start(side, 1), hidden.shape[1]
    guard.scorer.update(side, state, hidden.unbind(), torch.tensor([Range(0, 0, count, 0)]), count)
    (expected,), found = (
        guard.scorer.finish(side, state.maxima),
        reports.unpack(report, side, guard.scorer),
    )
    assert (found.head, found.peak) == (pytest.approx(expected.head, abs=1e-4), expected.peak)
    assert found.categories == pytest.approx(expected.categories, abs=1e-5)
    assert np.isfinite(found.named).tolist() == np.isfinite(expected.named).tolist()


@given(st.lists(st.integers(1, 45), min_size=1, max_size=4), st.sampled_from([4, 16]), st.data())
def test_any_chunks_and_any_cached_prefix_give_the_scores_of_one_pass(toy, chunks, size, data):
    batch, length = new_steps(toy, size=size), sum(chunks)
    hidden = activations(toy, length + 20)
    batch.add(1, length, 0, range(63, 3, -1))
    for piece in hidden[:, :length].split(chunks, 1):
        (report,) = step(toy, batch, {1: piece})
    assert_report(toy, report, "prompt", hidden[:, :length])
    for piece in hidden[:, length:].split(1, 1):
        (report,) = step(toy, batch, {1: piece})
    assert_report(toy, report, "response", hidden[:, length:])

    cached = size * data.draw(st.integers(0, (length + 20) // size))
    other = torch.cat([hidden[:, :cached], activations(toy, 3, seed=1)], 1)
    batch.add(1, cached + 3, cached, [*range(63, 63 - cached // size, -1), 0])
    assert_report(toy, step(toy, batch, {1: other[:, cached:]})[0], "prompt", other)


def test_a_request_may_start_from_a_block_that_its_batch_mate_is_filling(toy):
    batch, hidden = new_steps(toy), activations(toy, 30)
    batch.add(0, 30, 16, [5, 6, 9, 10])
    batch.add(2, 20, 0, [5, 6, 7])
    late, early = step(toy, batch, {0: hidden[:, 16:], 2: hidden[:, :20]})
    assert_report(toy, late, "prompt", hidden)
    assert_report(toy, early, "prompt", hidden[:, :20])


def test_a_preempted_request_reads_its_prompt_and_reply_in_one_step(toy):
    batch, hidden = new_steps(toy, blocks=0), activations(toy, 30)
    batch.add(3, 12, 0, [])
    assert_report(toy, step(toy, batch, {3: hidden})[0], "response", hidden[:, 12:])


def test_saving_blocks_is_linear(toy):
    batch = new_steps(toy, blocks=512, size=16)
    batch.add(0, 8192, 0, range(512))
    with mock.patch.object(steps, "pool", wraps=steps.pool) as pool:
        step(toy, batch, {0: activations(toy, 8192)})
    assert sum(int(Range(*call.args[1].T).length.sum()) for call in pool.call_args_list) < 2 * 8192


@pytest.mark.parametrize(("blocks", "cached"), [(64, 5), (0, 8), (64, 24)])
def test_skipped_tokens_are_refused(toy, blocks, cached):
    with pytest.raises(ModelError, match="no record"):
        new_steps(toy, blocks).add(0, 20, cached, [1, 2, 3])
