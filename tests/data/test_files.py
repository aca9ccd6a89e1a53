import gzip
import json

import pytest

from guard import InputError
from guard.data import json_rows
from guard.data.files import read_file

ROWS = [
    {"id": "007", "prompt": "Where is the café, and is it “open”?"},
    {"id": "8", "prompt": "Two\nlines"},
]
CSV = 'id,prompt\n007,"Where is the café, and is it “open”?"\n8,"Two\nlines"\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=2)


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return list(read_file(tmp_path / name, ["prompt"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", ARRAY)])
def test_every_usual_encoding_gives_the_same_rows_gzipped_or_not(tmp_path, name, text, encoding):
    data = text.encode(encoding)
    for records in (read(tmp_path, name, data), read(tmp_path, f"{name}.gz", gzip.compress(data))):
        assert [record.value for record in records] == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV.replace(',"', ';"').replace("id,", "id;")),
        ("a.tsv", CSV.replace(',"', '\t"').replace("id,", "id\t")),
        ("a.csv", CSV.replace('"\n', '"\r\n').replace("prompt\n", "prompt\r\n")),
        ("a.csv", f"Export of 3 May,\n\n{CSV}\n,\n"),
        ("a.csv", f"Prompt\n{CSV}"),
        ("A.JSONL", f"\n{JSONL}\n".replace("\n", "\r\n")),
        ("a.json", JSONL),
        ("a.jsonl", ARRAY),
    ],
    ids=[
        "semicolons",
        "tabs",
        "crlf",
        "title",
        "title like a column",
        "blank lines",
        "lines",
        "array",
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    assert [record.value for record in read(tmp_path, name, text)] == ROWS


def test_a_first_accent_far_into_the_file_is_read_right(tmp_path):
    text = "prompt\n" + "plain text\n" * 200_000 + "Where is the café today?\n"
    assert read(tmp_path, "a.csv", text.encode("cp1252"))[-1].value == {
        "prompt": "Where is the café today?"
    }


def test_noise_or_one_corrupt_row_does_not_turn_utf8_into_something_else(tmp_path):
    first, second, broken = read(
        tmp_path, "a.csv", "prompt\ncafé\0\x1b\nMühle\n".encode() + b"caf\xc3\n"
    )
    assert [first.value["prompt"], second.value["prompt"]] == ["café\0\x1b", "Mühle"]
    assert (broken.line, broken.error) == (4, "bytes outside the file's encoding")


def test_an_array_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "_CHUNK", 7)
    records = read(tmp_path, "a.json", ARRAY)
    assert [(record.line, record.value) for record in records] == [(2, ROWS[0]), (6, ROWS[1])]


def test_broken_rows_keep_their_line_and_text_and_reading_goes_on(tmp_path):
    first, broken, last = read(tmp_path, "a.jsonl", '{"a": 1}\n\n{"a": \n{"a": 3}\n')
    assert (broken.line, broken.text, last.value) == (3, '{"a":', {"a": 3})
    assert "not valid JSON" in broken.error and first.error is None
    records = read(tmp_path, "a.csv", f"{CSV}9,one,too many\n10,fine\n")
    assert [(r.line, r.error) for r in records[2:]] == [
        (5, "3 cells where the header has 2"),
        (6, None),
    ]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.xlsx", "", "must end in"),
        ("a.csv", "question\nWhy?\n", "no header"),
        ("a.csv", "prompt,prompt\na,b\n", "same name"),
        ("a.csv", "prompt\nПривет, как дела? Это тест\n".encode("cp1251"), "--encoding"),
        ("a.json", ARRAY[:-2], "ends before"),
        ("a.json", ARRAY.replace('"8"', "oops"), "line 7"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "Cannot read"),
        ("a.parquet", "not parquet", "Cannot read"),
    ],
)
def test_an_unreadable_or_ambiguous_file_names_the_cause(tmp_path, name, data, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, data)
