import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from guard import HeadsError
from guard.defaults import SHIPPED
from guard.scoring.heads import Heads


@given(st.lists(st.floats(-50, 50), min_size=1), st.text(st.characters(codec="utf-8")))
def test_heads_round_trip(tiny, logits, name):
    heads = Heads.load(tiny / "heads")
    benign = heads.benign | {"prompt": torch.tensor(logits, dtype=torch.float64)}
    heads = replace(heads, benign=benign, card=heads.card.model_copy(update={"model": name}))
    heads.save(tiny / "copy")
    loaded = Heads.load(tiny / "copy")
    assert (loaded.version, loaded.card.model) == (heads.version, name)
    assert loaded.benign["prompt"].tolist() == logits
    assert sorted(path.name for path in (tiny / "copy").iterdir()) == [
        "heads.json",
        "heads.safetensors",
    ]


def edit(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("heads.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        ("heads.safetensors", None, "heads.safetensors"),
        ("heads.json", None, "No heads in"),
        ("heads.json", lambda data: data[:50], "damaged"),
        ("heads.json", edit(format=3), "Upgrade Guard"),
        ("heads.json", edit(layers="all"), "layers"),
        ("heads.json", edit(categories={}), "does not describe"),
    ],
)
def test_damaged_heads_are_refused(tiny, tmp_path, name, damage, cause):
    folder = shutil.copytree(tiny / "heads", tmp_path / "heads")
    if damage:
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    with pytest.raises(HeadsError, match=cause):
        Heads.load(folder)


@pytest.mark.parametrize("card", sorted(SHIPPED.glob("*/heads.json")), ids=lambda p: p.parent.name)
def test_shipped_heads_open_and_credit_their_sources(card):
    heads = Heads.load(card.parent)
    assert heads.sides.keys() == {"prompt", "response"}
    assert 0 < len(heads.muli.index) <= 2000
    assert all(source.credit and source.licence for source in heads.card.sources)
