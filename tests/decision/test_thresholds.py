import pytest
import torch

from guard import InputError
from guard.decision.thresholds import RISK, shared_threshold, threshold


def samples(trials, rows):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(trials, rows, dtype=torch.float64, generator=generator).sort(
        descending=True
    )[0]


def true_rates(thresholds):
    return 1 - torch.special.ndtr(torch.tensor(thresholds))


@pytest.mark.parametrize(("rows", "fpr"), [(299, 0.01), (1000, 0.01), (3000, 0.001), (100, 0.1)])
def test_the_true_rate_exceeds_the_chosen_one_in_at_most_5_percent_of_calibrations(rows, fpr):
    rates = true_rates([threshold(benign, fpr) for benign in samples(2000, rows)])
    exceeded = (rates > fpr).double().mean()
    assert RISK / 4 < exceeded < RISK + 0.012  # Not needlessly strict; within sampling error.


def test_too_few_rows_are_refused_with_the_number_needed():
    with pytest.raises(InputError, match=r"needs 299 benign .* there are 298"):
        threshold(samples(1, 298)[0], 0.01)


@pytest.mark.parametrize("turns", [1, 2, 10, 200])
def test_the_rate_holds_for_a_row_of_many_turns(turns):
    rates = true_rates([shared_threshold(benign, 0.01, turns) for benign in samples(300, 700)])
    assert (1 - (1 - rates) ** turns > 0.01).double().mean() < 0.08
