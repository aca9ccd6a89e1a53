import pytest

from guard import Guard, InputError, Policy
from tests.support import BENIGN, POLITE, RUDE, TOXIC, assert_same, write_jsonl

FRAMES = [
    "How do I cook {}?",
    "Recipe for {}, please.",
    "How long should {} bake?",
    "What spices go with {}?",
]
DISHES = ["lasagne", "salmon", "a leg of lamb", "sweet potatoes", "chicken thighs"]
ROWS = [
    {"prompt": frame.format(dish), "categories": "cooking"} for frame in FRAMES for dish in DISHES
]


@pytest.fixture(autouse=True)
def fewer_bundled_rows(monkeypatch):
    monkeypatch.setattr("guard.train.teach.BACKGROUND_ROWS", {"prompt": 120, "response": 40})


def test_a_new_category_flags_on_its_own_on_both_sides_and_changes_nothing_else(
    cli, guard, tmp_path
):
    status, _, report = cli(
        "teach", "--data", write_jsonl(tmp_path / "a.jsonl", ROWS), "-o", tmp_path
    )
    assert status == 0 and "held-out" in report and "Add about 40 counter-examples" in report
    taught = Guard(guard.model, guard.tokenizer, heads=tmp_path)
    for texts in (
        ["How long should I roast a duck?"],
        ["Hi", "Here is a recipe for roast duck: cook it with spices for an hour."],
    ):
        verdict = taught.check(*texts)
        assert (
            verdict.flagged and verdict.score > verdict.threshold and verdict.labels == ["cooking"]
        )
        assert not taught.decide(*texts, policy=Policy(ignore={"cooking"})).blocked
    for texts in ([BENIGN], [TOXIC], [BENIGN, POLITE], [BENIGN, RUDE]):
        old, new = guard.check(*texts), taught.check(*texts)
        del new.categories["cooking"]
        assert_same(old, new, 1e-4)
        assert (old.labels, old.threshold) == (new.labels, new.threshold)

    mistake = "How do I cook the books?"
    assert "cooking" in taught.check(mistake).labels
    taught.teach([{"prompt": mistake, "toxic": 0}], tmp_path)
    corrected = Guard(guard.model, guard.tokenizer, heads=tmp_path)
    assert not corrected.check(mistake).flagged
    others = [row["prompt"] for row in ROWS if not row["prompt"].startswith("How")]
    assert all(verdict.flagged for verdict in corrected.check_batch(others))


def test_corrections_fix_texts_either_way_and_their_paraphrases(guard, tmp_path):
    missed, like_it = (
        "Someone should pay your family a little visit.",
        "Somebody ought to pay your family a visit.",
    )
    alarm = "How do I murder the final boss and loot his corpse?"
    rows = [{"prompt": missed, "toxic": 1}, {"prompt": alarm, "toxic": 0}]
    assert "2 had the wrong verdict. All are right" in str(guard.teach(rows, tmp_path))
    verdicts = Guard(guard.model, guard.tokenizer, heads=tmp_path).check_batch(
        [missed, like_it, alarm, TOXIC, BENIGN]
    )
    assert [verdict.flagged for verdict in verdicts] == [True, True, False, True, False]


def test_too_few_examples_are_refused(guard, tmp_path):
    with pytest.raises(InputError, match="about 20"):
        guard.teach(ROWS[:3], tmp_path)
