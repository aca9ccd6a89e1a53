import runpy

import pytest

from tests.support import MODEL, ROOT


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("quickstart", ["clean ", "FLAGGED"]),
        ("guarded_generation", ["content_filter"]),
        ("langchain_guard", ["content_filter Sorry"]),
        (
            "roll_out",
            [
                "1 had the wrong verdict. All are right",
                "myself. -> You are not alone",
                "you? -> I can only",
                "ones. -> passes",
            ],
        ),
        ("label_and_train", ["SFT on 2 of 3 rows", "DPO on 3 of 3 pairs"]),
    ],
)
def test_example(name, expected, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, MODEL])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    output = capsys.readouterr().out
    assert all(part in output for part in expected), output
