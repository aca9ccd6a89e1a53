import pytest
import torch

from benchmarks.exact import DEVICE, assert_muli, muli_case
from guard.kernels.muli import log_odds, reference


def triton_muli(logits, weights):
    return pytest.importorskip("guard.kernels.muli_triton").launch(logits, weights)


def assert_exact(score, logits, weights):
    assert_muli(score(logits, weights), logits, weights)


@pytest.mark.parametrize("score", [reference, triton_muli])
class TestBothPaths:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    @pytest.mark.parametrize("shape", [(1, 7, 7), (3, 4097, 33), (2, 12_301, 130), (2, 50, 0)])
    def test_matches_float64_on_odd_shapes(self, score, shape, dtype):
        assert_exact(score, *muli_case(*shape, dtype))

    def test_a_dominant_or_tied_top_token_stays_finite(self, score):
        logits, weights = muli_case(3, 9001, 5, torch.float32)
        logits[0, weights.index[0]] = 300
        logits[1, weights.index[:2]] = 60
        logits[2, weights.index[0]] = logits[2, 9000] = 60
        assert_exact(score, logits, weights)

    def test_masked_tokens_and_strided_rows(self, score):
        logits, weights = muli_case(6, 9001, 5, torch.float32)
        logits[:, 4096:8192] = -torch.inf
        assert_exact(score, logits[::2], weights._replace(index=torch.arange(5, device=DEVICE)))

    def test_nan_anywhere_reaches_the_score(self, score):
        logits, weights = muli_case(2, 9001, 5, torch.float32)
        logits[0, 8000] = torch.nan
        assert score(logits, weights).isfinite().tolist() == [False, True]


def test_log_odds_is_the_papers_feature():
    logits = torch.randn(4, 30, dtype=torch.float64)
    torch.testing.assert_close(log_odds(logits), logits.softmax(1).logit())
