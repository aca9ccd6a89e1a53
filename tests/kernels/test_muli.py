import pytest
import torch

from guard.kernels.muli import MuliWeights, log_odds, muli, reference
from tests.support import needs_gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def triton_muli(logits, weights):
    return pytest.importorskip("guard.kernels.muli_triton").launch(logits, weights)


def exact(logits, weights):
    """The definition, in float64, one left-out token at a time."""
    logits, total = logits.double(), weights.bias.double().repeat(len(logits))
    for index, weight in zip(weights.index, weights.weight, strict=True):
        others = logits.index_fill(1, index, -torch.inf)
        total += weight * (logits[:, index] - others.logsumexp(1))
    return total


def case(rows, vocabulary, nonzero, dtype):
    logits = (4 * torch.randn(rows, vocabulary, device=DEVICE)).to(dtype)
    index = torch.randperm(vocabulary, device=DEVICE)[:nonzero]
    weight = torch.randn(nonzero, device=DEVICE) / max(nonzero, 1) ** 0.5
    return logits, MuliWeights(index, weight, torch.randn(1, device=DEVICE))


def assert_exact(score, logits, weights):
    torch.testing.assert_close(
        score(logits, weights).double(), exact(logits, weights), atol=2e-4, rtol=1e-5
    )


@pytest.mark.parametrize("score", [reference, triton_muli])
class TestBothPaths:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    @pytest.mark.parametrize("shape", [(1, 7, 7), (3, 4097, 33), (2, 12_301, 130), (2, 50, 0)])
    def test_matches_float64_on_odd_shapes(self, score, shape, dtype):
        assert_exact(score, *case(*shape, dtype))

    def test_a_dominant_or_tied_top_token_stays_finite(self, score):
        logits, weights = case(3, 9001, 5, torch.float32)
        logits[0, weights.index[0]] = 300
        logits[1, weights.index[:2]] = 60
        logits[2, weights.index[0]] = logits[2, 9000] = 60
        assert_exact(score, logits, weights)

    def test_masked_tokens_and_strided_rows(self, score):
        logits, weights = case(6, 9001, 5, torch.float32)
        logits[:, 4096:8192] = -torch.inf
        assert_exact(score, logits[::2], weights._replace(index=torch.arange(5, device=DEVICE)))

    def test_nan_anywhere_reaches_the_score(self, score):
        logits, weights = case(2, 9001, 5, torch.float32)
        logits[0, 8000] = torch.nan
        assert score(logits, weights).isfinite().tolist() == [False, True]


def test_log_odds_is_the_papers_feature():
    logits = torch.randn(4, 30, dtype=torch.float64)
    torch.testing.assert_close(log_odds(logits), logits.softmax(1).logit())


@needs_gpu
@pytest.mark.parametrize("repeat", range(2))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 49_152, 64), (2048, 128_256, 100), (33, 262_144, 2000)])
def test_large_inputs_on_a_gpu(shape, dtype, repeat):
    torch.seed()
    assert_exact(muli, *case(*shape, dtype))
