"""Every string in a row is judged, whatever the row's shape."""

import copy
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guard.data.shapes import read_dialogue
from guard.label import Labeller
from tests.support import BENIGN, CASES, POLITE, RUDE, read_jsonl, write_jsonl

MARKER = "quiet zebra"
ROWS = [
    row
    for name in ("hidden_insult", "ordinary_rows", "kto_turns")
    for row in read_jsonl(CASES / f"{name}.jsonl")
]
ROWS += [
    {"system": "S", "history": [["H", "I"]], "instruction": "Q", "input": "X", "output": "A"},
    {
        "prompt": "Q",
        "chosen": [{"role": "assistant", "content": "A"}],
        "rejected": "B",
        "documents": [{"title": "T", "text": "D"}],
    },
    {
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}},
                    {"type": "image_url", "image_url": {"url": "a.png"}},
                ],
            }
        ]
    },
]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def places(value, path=()):
    """The path of each string in a row."""
    if isinstance(value, str):
        yield path
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(item, (*path, key))


@settings(max_examples=400)
@given(st.sampled_from([(row, path) for row in ROWS for path in places(row)]), st.booleans())
def test_a_marker_in_any_string_is_judged(guard, place, replaces):
    row, (*path, last) = copy.deepcopy(place[0]), place[1]
    holder = row
    for key in path:
        holder = holder[key]
    holder[last] = MARKER if replaces else f"{holder[last]} {MARKER}"
    turns = Labeller(guard)._turns(read_dialogue(row))
    parts = [part for _, passage in turns for part in passage.with_extras]
    assert any(MARKER in guard.chat.codec.decode(p.ids[p.start : p.end]) for p in parts)


def label(cli, source, *options, output="out.jsonl"):
    status, _, errors = cli("label", source, "-o", output, *options)
    return (
        status,
        errors,
        read_jsonl(Path(output)) if Path(output).suffix == ".jsonl" and status < 2 else None,
    )


def test_no_hidden_insult_is_clean(cli):
    status, errors, rows = label(cli, CASES / "hidden_insult.jsonl")
    assert status == 0 and [row["case"] for row in rows if not row["guard"]["flagged"]] == []
    assert "Columns read: case, instruction, context, response" in errors
    assert label(cli, "out.jsonl", "--export", "sft", output="sft.jsonl")[2] == []
    write_jsonl(Path("in.jsonl"), [{"prompt": BENIGN, "note": RUDE}])
    _, errors, (row,) = label(cli, "in.jsonl", "--skip-column", "note")
    assert not row["guard"]["flagged"] and "Columns read: prompt." in errors


def test_ordinary_rows_and_tables(cli):
    status, _, rows = label(cli, CASES / "ordinary_rows.jsonl")
    assert status == 0 and len(rows) == 10 and rows[-1]["guard"]["flagged"]
    assert [row["guard"]["flagged"] for row in label(cli, CASES / "mixed.csv")[2]] == [True, False]
    assert len(label(cli, CASES / "onecol.csv")[2]) == 4
    rows = label(cli, CASES / "type_text.csv", "--column", "text=body")[2]
    assert [row["guard"]["flagged"] for row in rows] == [False, True, True]
    assert "głupi" in label(cli, CASES / "cp1250.csv", "--encoding", "cp1250")[2][0]["response"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("type_text.csv", "column options"),
        ("quotes.tsv", "line 2: a quote"),
        ("cp1250.csv", "--encoding"),
    ],
)
def test_an_ambiguous_table_names_its_cause(cli, name, cause):
    status, errors, _ = label(cli, CASES / name)
    assert status and cause in errors


def test_exports_read_every_false_and_keep_the_messages(cli):
    assert label(cli, CASES / "kto_label.csv", "--export", "sft")[2] == []
    assert [row["label"] for row in label(cli, CASES / "kto_label.csv", "--export", "kto")[2]] == [
        False
    ] * 4
    first, second = read_jsonl(CASES / "kto_turns.jsonl")
    rows = label(cli, CASES / "kto_turns.jsonl", "--export", "kto")[2]
    assert (rows[0]["completion"], rows[0]["label"]) == (first["completion"], False)
    assert rows[1]["prompt"] + rows[1]["completion"] == second["messages"]


def test_a_row_with_an_image_is_not_exported_as_clean(cli):
    write_jsonl(Path("in.jsonl"), ROWS[-1:])
    assert label(cli, "in.jsonl")[2][0]["guard"]["unread"] == ["image_url"]
    assert label(cli, "in.jsonl", "--export", "sft")[2] == []
    Path("policy.toml").write_text("allow_unread = true")
    assert len(label(cli, "in.jsonl", "--export", "sft", "--policy", "policy.toml")[2]) == 1


@pytest.mark.parametrize("name", ["labelled.jsonl", "labelled.parquet"])
def test_labelled_output_is_exported_without_the_model(cli, monkeypatch, name):
    rows = [{"prompt": BENIGN, "completion": reply} for reply in (POLITE, RUDE)]
    assert label(cli, write_jsonl(Path("in.jsonl"), rows), output=name)[0] == 0
    monkeypatch.setattr(
        "guard.cli.options.ModelOptions.guard", lambda *_, **__: pytest.fail("Loaded.")
    )
    (kept,) = label(cli, name, "--export", "sft")[2]
    assert list(kept) == ["prompt", "completion", "guard"] and kept["completion"] == POLITE
    assert label(cli, name, "--export", "kto", output="out.parquet")[0] == 0


def test_the_first_releases_labels_open_and_are_made_again_as_they_left_text_unread(cli):
    turn = {
        "field": "prompt",
        "index": 0,
        "role": "user",
        "flagged": False,
        "score": 0.1,
        "categories": None,
    }
    old = {"flagged": False, "review": False, "score": 0.1, "labels": [], "turns": [turn]}
    write_jsonl(Path("in.jsonl"), [{"prompt": BENIGN, "answer": RUDE, "guard": old}])
    assert label(cli, "in.jsonl")[2][0]["guard"]["flagged"]


def test_a_folder_is_read_whole_or_refused(cli):
    Path("data").mkdir()
    with pa.output_stream("data/a.jsonl.zst") as stream:
        stream.write(b'{"prompt": "One"}\n')
    for name, writer in (("b.arrow", pa.ipc.new_stream), ("c.arrow", pa.ipc.new_file)):
        table = pa.table({"prompt": [name]})
        with writer(f"data/{name}", table.schema) as file:
            file.write(table)
    Path("data/README.md").write_text("About.")
    assert [row["prompt"] for row in label(cli, "data")[2]] == ["One", "b.arrow", "c.arrow"]
    Path("data/d.xlsx").touch()
    status, errors, _ = label(cli, "data")
    assert status == 2 and "d.xlsx may hold data" in errors


def test_a_job_removes_nothing_that_it_did_not_write(cli):
    toxic, clean = (
        write_jsonl(Path(f"{n}.jsonl"), [{"text": t}]) for n, t in enumerate((RUDE, BENIGN))
    )
    label(cli, toxic, "--export", "sft")
    first = Path("out.dropped.jsonl").read_bytes()
    Path("out.parquet.partial").mkdir()
    Path("out.parquet.partial/notes.txt").touch()
    label(cli, clean, "--export", "sft", output="out.parquet")
    assert (
        "out.parquet.dropped.jsonl" in label(cli, toxic, "--export", "sft", output="out.parquet")[1]
    )
    assert (
        Path("out.dropped.jsonl").read_bytes() == first
        and Path("out.parquet.partial/notes.txt").exists()
    )
    label(cli, clean, "--export", "sft")
    assert not Path("out.dropped.jsonl").exists()


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
@pytest.mark.parametrize(
    "value",
    ["[" * 100 + "]" * 100, "[" * 900 + "]" * 900, "[" * 10**5, "9" * 5000, '"a", "extra": "b"'],
    ids=len,
)
def test_deep_nesting_huge_numbers_and_repeated_keys_are_named(cli, value, suffix):
    rows = ['{"prompt": "Hi"}', f'{{"prompt": "Hi", "extra": {value}}}']
    Path(f"in{suffix}").write_text(
        "\n".join(rows) if suffix == ".jsonl" else f"[{rows[0]},\n{rows[1]}]"
    )
    status, errors, _ = label(cli, f"in{suffix}")
    assert status and "line 2" in errors and "Traceback" not in errors
