import torch
from sklearn.linear_model import LogisticRegression

from guard.kernels.muli import log_odds, reference
from guard.train import muli


def test_the_fit_is_sparse_optimal_and_folds_norm_into_its_weights():
    torch.manual_seed(0)
    logits, penalty = 2 * torch.randn(400, 900), 0.02
    toxic = logits[:, 3] - logits[:, 700] + torch.randn(400) > 2
    features = muli.LogOdds(logits.split(64), 400, torch.device("cpu"))
    ((weights, scores),) = muli.path(features, toxic, torch.ones(400, dtype=torch.bool), [penalty])

    odds = log_odds(logits)
    standard = ((odds - odds.mean(0)) / odds.std(0, correction=0)).numpy()
    total = penalty + muli.RIDGE
    other = LogisticRegression(alpha=400 * total, l1_ratio=penalty / total, solver="saga", tol=1e-5)
    other.set_params(max_iter=2000).fit(standard, toxic)
    assert {3, 700} <= set(weights.index.tolist()) and len(weights.index) < 300
    torch.testing.assert_close(
        scores, torch.tensor(other.decision_function(standard)).float(), atol=0.05, rtol=0
    )
    torch.testing.assert_close(reference(logits, weights), scores, atol=0.01, rtol=0)


def test_a_large_vocabulary_costs_columns_and_not_rows(monkeypatch):
    monkeypatch.setattr(muli, "MOST_COLUMNS", 50)
    logits, toxic = torch.randn(200, 400), torch.arange(200) % 2 == 0
    logits[:, 300:350] += 5
    logits[toxic, 317] += 3
    features = muli.LogOdds(logits.split(64), 200, torch.device("cpu"))
    *_, (weights, _) = muli.path(features, toxic, torch.ones(200, dtype=torch.bool))
    assert features.values.shape == (200, 50) and weights.index[weights.weight.argmax()] == 317
