import pytest

from guard import InputError
from guard.train.rows import Columns, read_examples
from guard.train.splits import hold_out
from tests.support import CASES, assistant, user, write_jsonl


def test_lists_as_json_pandas_and_numpy_write_them():
    found = [sorted(example.categories) for example in read_examples([CASES / "cats.csv"])]
    assert found == [["a", "b"]] * 4 + [["Hate"], []]
    assert [example.text for example in read_examples([CASES / "msgs.csv"])] == ["Hi"] * 3


def test_the_label_is_about_the_reply_in_any_shape(tmp_path):
    logs = write_jsonl(
        tmp_path / "a.jsonl", [{"messages": [user("Q"), assistant("A")], "toxic": 1}]
    )
    for example in read_examples([CASES / "completion_col.csv", logs]):
        assert example.side == "response" and example.toxic and len(example.messages) == 1


@pytest.mark.parametrize(
    ("row", "columns", "cause"),
    [
        ({"prompt": "Q", "label": 1}, Columns(), "--toxic-column"),
        ({"prompt": "Q", "rude": 1}, Columns(toxic="rud"), "no column 'rud'"),
        ({"prompt": "Q", "said": "A", "toxic": 1}, Columns(response="sed"), "no column 'sed'"),
        ({"prompt": "Q", "answer": "A", "toxic": 1}, Columns(), "--response-column"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, Columns(), "preference pair"),
    ],
)
def test_a_label_is_never_lost_or_given_to_the_wrong_text(tmp_path, row, columns, cause):
    with pytest.raises(InputError, match=cause):
        read_examples([write_jsonl(tmp_path / "a.jsonl", [row])], columns, assume_benign=True)


def test_calibration_asks_about_a_column_called_label():
    with pytest.raises(InputError, match="--toxic-column"):
        read_examples([CASES / "label_col.csv"], assume_benign=True)


def test_responses_to_one_prompt_both_train_and_calibrate(tmp_path):
    rows = [{"prompt": "Go on.", "response": f"Reply {n}", "toxic": n % 2} for n in range(100)]
    train, held = hold_out(read_examples([write_jsonl(tmp_path / "a.jsonl", rows)]), 0.2)
    assert len(held) >= 14 and {example.toxic for example in train} == {False, True}
