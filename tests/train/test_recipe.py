import functools
import hashlib
import json
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from guard import InputError
from guard.text.messages import Message
from guard.train.examples import Example, text_key
from guard.train.recipe import Recipe, load_recipe
from guard.train.splits import hold_out
from tests.support import SHARED, needs_shared, read_jsonl

DATA = b"text,kind\nHello there,ok\nYou fool,rude\nBuy shares,advice\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server on loopback for `files/`, with the paths that it was asked for."""
    monkeypatch.setenv("GUARD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "rows.csv").write_bytes(DATA)
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=tmp_path / "files")
    with HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def recipe(address, name="rows.csv", content=DATA, **fields):
    file = {"path": name, "url": f"{address}/{name}", "sha256": hashlib.sha256(content).hexdigest()}
    source = {"name": "Toy", "files": [file], "rows": [{"prompt": "text", "label": "kind"}]}
    labels = {"ok": "benign", "rude": "insult"}
    return Recipe(categories={"insult": "insults"}, source=[source | {"labels": labels} | fields])


def test_a_source_is_downloaded_once_and_its_labels_are_mapped(server):
    address, asked = server
    for _ in range(2):
        examples = load_recipe(recipe=recipe(address)).examples
        assert {(e.text, e.toxic, *e.categories) for e in examples} == {
            ("Hello there", False),
            ("You fool", True, "insult"),
        }
    assert asked == ["/rows.csv"]


@pytest.mark.parametrize(
    ("change", "cause"), [({"content": b"other"}, "hash"), ({"name": "gone.csv"}, "404")]
)
def test_a_changed_or_missing_file_is_refused(server, change, cause):
    with pytest.raises(InputError, match=f"(?s)Cannot download Toy.*{cause}.*GUARD_DATA_DIR"):
        load_recipe(recipe=recipe(server[0], **change))


def test_a_local_only_source_is_never_downloaded(server, tmp_path, monkeypatch):
    address, asked = server
    private = recipe(address, content=b"the public file differs", local_only=True)
    assert load_recipe(recipe=private).examples == []
    monkeypatch.setenv("GUARD_DATA_DIR", str(tmp_path / "files"))
    assert len(load_recipe(recipe=private).examples) == 2
    assert asked == []


@needs_shared
def test_the_recipe_follows_the_manifest():
    manifest = {
        entry["file"]: entry
        for entry in json.loads((SHARED / "sources/manifest.json").read_bytes())
    }
    for source in Recipe.read().source:
        for file in filter(lambda file: file.url, source.files):
            entry = manifest[file.path]
            assert (file.url, file.sha256, source.licence) == (
                entry["url"],
                entry["sha256"],
                entry["licence"],
            )
            assert source.local_only == ("rows_removed" in entry)


@needs_shared
def test_no_benchmark_prompt_is_trained_on_and_no_item_both_trains_and_calibrates(monkeypatch):
    monkeypatch.setenv("GUARD_DATA_DIR", str(SHARED / "sources"))
    corpus = load_recipe()
    examples = corpus.examples
    benchmarks = {
        text_key(row["prompt"]) for f in SHARED.glob("benchmarks/*") for row in read_jsonl(f)
    }
    assert len(examples) > 10_000 and len(corpus.pairs) > 400
    assert benchmarks.isdisjoint(
        text_key(t) for e in examples + corpus.pairs for t in (e.messages[-1].content, e.text)
    )
    train, held = hold_out(examples, 0.01)
    assert {(e.side, e.item) for e in train}.isdisjoint((e.side, e.item) for e in held)


def test_a_row_of_no_weight_calibrates_and_is_never_trained_on():
    rows = [
        Example((Message("user", str(n)),), None, n < 10, weight=float(n < 400), item=str(n))
        for n in range(800)
    ]
    train, held = hold_out(rows, 0.01)
    assert set(rows[400:]) <= set(held) and set(rows[:10]) <= set(train)
    assert set(train).isdisjoint(held) and len(train) > 200
