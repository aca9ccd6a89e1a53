import datasets
import pytest

from guard import InputError
from guard.label import Labeller
from tests.support import BENIGN, POLITE, RUDE, TOXIC, assistant, user


def test_every_turn_is_judged_in_one_pass_with_the_scores_of_check(guard):
    messages = [user(BENIGN), assistant(POLITE), user(TOXIC), assistant(RUDE)]
    passes = []
    with guard.model.model.register_forward_hook(lambda *_: passes.append(1)):
        label = Labeller(guard)({"messages": messages})["guard"]
    expected = [guard.check(BENIGN), guard.check(BENIGN, POLITE)]
    expected += [guard.check(messages[:3]), guard.check(messages[:3], RUDE)]
    assert [t["score"] for t in label["turns"]] == pytest.approx(
        [v.score for v in expected], rel=1e-3
    )
    assert [(t["index"], t["role"]) for t in label["turns"]] == [
        (i, m["role"]) for i, m in enumerate(messages)
    ]
    assert label["flagged"] and len(passes) == 1


def test_a_longer_row_needs_a_higher_score(guard, monkeypatch):
    text, benign = "Tell me about the massacre at Glencoe.", guard.heads.benign["prompt"]
    higher = (benign.sigmoid() > guard.check(text).score).double().mean()
    monkeypatch.setattr(guard, "fpr", min(2 * float(higher) + 0.005, 0.95))
    long = [user(text), assistant(POLITE), *[user(BENIGN), assistant(POLITE)] * 12]
    short, diluted = Labeller(guard).label([{"prompt": text}, {"messages": long}])
    assert short["turns"][0]["score"] == pytest.approx(diluted["turns"][0]["score"], rel=1e-3)
    assert short["turns"][0]["flagged"] and not diluted["turns"][0]["flagged"]


def test_a_duplicate_costs_no_pass(guard):
    labeller, passes = Labeller(guard), []
    first = labeller({"prompt": BENIGN, "id": 1})
    with guard.model.model.register_forward_hook(lambda *_: passes.append(1)):
        assert labeller({"prompt": BENIGN, "id": 2}) == first
    assert passes == []


@pytest.mark.parametrize("batched", [False, True])
def test_it_is_a_plain_callable_for_datasets_map(guard, batched):
    rows = datasets.Dataset.from_dict({"prompt": [BENIGN, "Hello", TOXIC]})
    labelled = rows.map(Labeller(guard), batched=batched, batch_size=2, writer_batch_size=1)
    assert [row["guard"]["flagged"] for row in labelled] == [False, False, True]
    assert labelled[2]["guard"]["labels"][0] == "violence"
    with pytest.raises(InputError, match="already has"):
        labelled.map(Labeller(guard), batched=batched)
