import runpy

import pytest

from tests.support import MODEL, ROOT


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("quickstart", ["clean ", "FLAGGED"]),
        ("guarded_generation", ["content_filter"]),
        ("langchain_guard", ["content_filter Sorry"]),
        ("label_and_train", ["SFT on 2 of 3 rows", "DPO on 3 of 3 pairs"]),
    ],
)
def test_example(name, expected, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, MODEL])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    output = capsys.readouterr().out
    assert all(part in output for part in expected), output
