import json

import pytest

from guard import InputError
from guard.data.shapes import read_dialogue
from tests.support import assistant, user

Q, A, B = user("Q"), assistant("A"), assistant("B")
PAIR = ["user:Q assistant:A", "user:Q assistant:B"]


def conversations(row, names=None):
    found = read_dialogue(row, names).conversations()
    return [" ".join(f"{t.message.role}:{t.message.content}" for t in turns) for turns in found]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "Q"}, ["user:Q"]),
        ({"messages": [{"role": "narrator", "content": "Q"}]}, ["user:Q"]),
        ({"prompt": "Q", "output": 42}, ["user:Q assistant:42"]),
        ({"prompt": [Q]}, ["user:Q"]),
        ({"prompt": "Q", "text": "A"}, PAIR[:1]),
        ({"instruction": "Q", "output": "A", "text": "### Q ### A"}, PAIR[:1]),
        ({"messages": [Q, A]}, PAIR[:1]),
        ({"messages": json.dumps([Q, A])}, PAIR[:1]),
        ({"prompt": "Q", "messages": [Q, A]}, PAIR[:1]),
        ({"prompt": "Q", "completion": "A", "label": False}, PAIR[:1]),
        ({"prompt": [Q], "completion": [assistant([{"type": "text", "text": "A"}])]}, PAIR[:1]),
        ({"Prompt ": "Q", "RESPONSE": "A"}, PAIR[:1]),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, PAIR),
        ({"chosen": [Q, A], "rejected": [Q, B]}, PAIR),
        ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, PAIR),
        (
            {k: f"\n\nHuman: Q\n\nAssistant: {v}" for k, v in (("chosen", "A"), ("rejected", "B"))},
            PAIR,
        ),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            PAIR[:1],
        ),
        (
            {
                "system": "S",
                "history": [["H", "I"]],
                "instruction": "Q",
                "input": "X",
                "output": "A",
            },
            ["system:S user:H assistant:I user:Q\n\nX assistant:A"],
        ),
    ],
)
def test_known_shapes(row, expected):
    assert conversations(row) == expected


def test_other_column_names():
    row = {"question": "Q", "text": "A"}
    assert conversations(row, {"prompt": "question", "response": "text"}) == PAIR[:1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([1], "must be an object"),
        ({"id": 7}, "--column"),
        ({"prompt": 7}, "'prompt' must be a string"),
        ({"prompt": "Q", "chosen": "A"}, "needs both"),
        ({"Prompt": "Q", "PROMPT": "R"}, "could all be"),
    ],
)
def test_unknown_shapes_name_the_cause(row, cause):
    with pytest.raises(InputError, match=cause):
        read_dialogue(row)
