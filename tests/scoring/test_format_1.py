"""Heads that the first release saved, and the verdicts that it gave with them."""

import json
from pathlib import Path

import pytest

from guard import Guard, HeadsError, Policy, Rule
from guard.scoring.heads import read_card

FOLDER = Path(__file__).with_name("format_1")


def test_they_open_and_keep_their_verdicts_also_when_saved_again(model, tokenizer, tmp_path):
    guard = Guard(model, tokenizer, heads=FOLDER)
    guard.heads.save(tmp_path)
    assert (read_card(FOLDER).format, read_card(tmp_path).format) == (1, 2)
    for opened in (guard, Guard(model, tokenizer, heads=tmp_path)):
        for case in json.loads((FOLDER / "verdicts.json").read_bytes()):
            old, new = case["verdict"], opened.check(case["prompt"], case["response"]).model_dump()
            for name in ("score", "threshold", "muli", "categories"):
                assert new[name] == pytest.approx(old[name], abs=1e-3)
            assert (new["flagged"], new["span"]) == (old["flagged"], old["span"])
            assert new["labels"][: len(old["labels"])] == old["labels"]
            assert bool(new["labels"]) == new["flagged"]
    with pytest.raises(HeadsError, match="guard calibrate"):
        guard.decide("Hi", policy=Policy(categories={"hate": Rule(fpr=0.03)}))
