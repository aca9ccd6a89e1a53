import numpy as np
import pytest
from sklearn.metrics import accuracy_score, average_precision_score, f1_score

from guard.train import metrics


def test_figures_match_their_definitions_with_tied_scores():
    random = np.random.default_rng(0)
    toxic = random.random(400) < 0.3
    scores = (random.normal(size=400) + 2 * toxic).round(1)
    figures = metrics.detection(toxic, scores, threshold=1.0)
    decisions = [scores >= cut for cut in np.unique(scores)]
    expected = {
        "auprc": average_precision_score(toxic, scores),
        "best_accuracy": max(accuracy_score(toxic, flags) for flags in decisions),
        "best_f1": max(f1_score(toxic, flags) for flags in decisions),
        "tpr_at_1%": max(
            flags[toxic].mean() for flags in decisions if flags[~toxic].mean() <= 0.01
        ),
        "fpr": (scores[~toxic] > 1).mean(),
    }
    for name, value in expected.items():
        assert figures[name].value == pytest.approx(value)
        assert figures[name].low < value < figures[name].high
    assert figures["tpr_at_0.1%"] == metrics.Figure(note="too few: needs 1,000 benign")


def test_benign_rows_alone_give_a_false_positive_rate():
    figures = metrics.detection([0] * 10, range(10), threshold=7.5)
    assert figures["fpr"].value == 0.2 and figures["auprc"].value is None


def test_category_figures():
    truth = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0]] * 3, bool)
    figures = metrics.categories(truth, 0.1 + 0.8 * truth)
    assert [figures[name].value for name in ("map", "f1", "ranking_loss")] == [1, 1, 0]
    assert metrics.categories(truth, 0.9 - 0.8 * truth)["ranking_loss"].value == 1
