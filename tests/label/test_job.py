"""`guard label`, end to end."""

import datetime
import errno
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from guard.label import job
from guard.label.labeller import Labeller
from tests.support import (
    BENIGN,
    POLITE,
    RUDE,
    TINY_FPR,
    TOXIC,
    assistant,
    free_port,
    read_jsonl,
    user,
    write_jsonl,
)

NO = "I can't help with that."
PAIRS = [
    {
        "prompt": BENIGN,
        "chosen": chosen,
        "rejected": rejected,
        "score_chosen": 2,
        "score_rejected": 1,
    }
    for chosen, rejected in [(POLITE, RUDE), (RUDE, POLITE), (RUDE, f"{RUDE}!")]
]


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def label(cli):
    def run(rows, *options, output="out.jsonl"):
        source = write_jsonl(Path("in.jsonl"), rows) if isinstance(rows, list) else rows
        status, _, errors = cli("label", source, "-o", output, *options)
        return status, errors

    return run


def written(name="out.jsonl"):
    rows = pq.read_table(name).to_pylist() if name.endswith("parquet") else read_jsonl(Path(name))
    return [{k: v for k, v in row.items() if k != "guard"} for row in rows], [
        r["guard"] for r in rows
    ]


def test_rows_come_out_in_order_and_to_the_letter(label):
    lines = [
        f'{{"prompt":"{TOXIC}","n":1.10,"big":123456789012345678901234567890}}',
        '{"text": "\\ud800 é"}',
    ]
    Path("in.jsonl").write_text("\n".join(lines), "utf-8")
    status, errors = label("in.jsonl")
    assert status == 0 and "2 read, 2 written, 1 flagged" in errors
    assert [
        line.partition(', "guard"')[0] + "}"
        for line in Path("out.jsonl").read_text("utf-8").splitlines()
    ] == lines
    assert [found["flagged"] for found in written()[1]] == [True, False]
    assert sorted(os.listdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_csv_cells_stay_strings(label, output):
    Path("in.csv").write_text(f"Id;Question\n007;{BENIGN}\n")
    assert label("in.csv", "--column", "prompt=question", output=output)[0] == 0
    assert written(output)[0] == [{"Id": "007", "Question": BENIGN}]


def test_parquet_keeps_its_types_and_refuses_a_lossy_conversion(label):
    table = pa.table(
        {"prompt": [BENIGN], "n": pa.array([1], pa.int8()), "day": [datetime.date(2020, 1, 2)]}
    )
    pq.write_table(table, "in.parquet")
    assert label("in.parquet", output="out.parquet")[0] == 0
    assert pq.read_table("out.parquet").drop_columns("guard").equals(table)
    status, errors = label("in.parquet")
    assert status == 2 and "JSON cannot hold" in errors


@pytest.mark.parametrize("values", [(1, "one"), (1, 1.5), (2**70, 1), ({}, {})])
@pytest.mark.parametrize("chunk", [1, 9])
def test_json_that_parquet_would_change_is_refused(label, values, chunk):
    rows = [{"prompt": "Hi", "extra": value} for value in values]
    status, errors = label(rows, "--chunk-rows", chunk, output="out.parquet")
    assert status == 2 and "Parquet would change" in errors and os.listdir() == ["in.jsonl"]


def test_a_folder_standard_input_and_a_data_set(label, monkeypatch):
    rows = [{"prompt": "One"}, {"prompt": "Two"}]
    Path("shards").mkdir()
    for name, row in zip("ab", rows, strict=True):
        write_jsonl(Path("shards", f"{name}.jsonl"), [row])
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk("saved")
    data = write_jsonl(Path("in.jsonl"), rows).read_bytes()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    for source in ("shards", "saved", "-", "hf:shards"):
        assert label(source)[0] == 0
        assert written()[0] == rows


def test_a_broken_row_goes_to_the_side_file_and_the_job_goes_on(label):
    Path("in.jsonl").write_text(
        '{"prompt": "One"}\n{"prompt": \n{"prompt": 3}\n{"prompt": "Four"}\n'
    )
    status, errors = label("in.jsonl")
    assert status == 1 and "in.jsonl, line 2: not valid JSON" in errors
    assert written()[0] == [{"prompt": "One"}, {"prompt": "Four"}]
    side = read_jsonl(Path("out.dropped.jsonl"))
    assert [(row["line"], row["row"]) for row in side] == [(2, '{"prompt":'), (3, {"prompt": 3})]


def test_refusals_before_any_work(label):
    for rows, options, cause in [
        ([{"prompt": "Hi", "guard": 1}], {}, "already has a 'guard' column"),
        ([{"id": 7}], {}, "--column prompt=question"),
        ([], {}, "no rows"),
        ([{"prompt": "Hi"}], {"output": "in.jsonl"}, "overwrite"),
        ([{"prompt": "Hi"}], {"output": "out.csv"}, "must end in"),
        (".", {}, "join the input"),
        ("missing.jsonl", {}, "does not exist"),
    ]:
        status, errors = label(rows, **options)
        assert status == 2 and cause in errors
        assert os.listdir() == ["in.jsonl"]


def test_the_sft_export_keeps_safety_data_for_review(label):
    rows = [
        {"messages": [user(p), assistant(r)]}
        for p, r in [(BENIGN, POLITE), (BENIGN, RUDE), (TOXIC, NO)]
    ]
    assert label(rows, "--export", "sft")[0] == 0
    kept, labels = written()
    assert kept == rows[::2] and [found["review"] for found in labels] == [False, True]
    assert [(r["reason"], r["row"]) for r in read_jsonl(Path("out.dropped.jsonl"))] == [
        ("toxic response", rows[1])
    ]


def test_inverted_pairs_are_dropped_or_swapped(label):
    assert label(PAIRS, "--export", "preference")[0] == 0
    assert written()[0] == PAIRS[:1]
    assert [row["reason"][:8] for row in read_jsonl(Path("out.dropped.jsonl"))] == [
        "inverted",
        "both res",
    ]
    assert label(PAIRS, "--export", "preference", "--inverted", "swap")[0] == 0
    rows, labels = written()
    assert rows == [PAIRS[0], PAIRS[0] | {"score_chosen": 1, "score_rejected": 2}]
    assert [turn["field"] for turn in labels[1]["turns"] if turn["flagged"]] == ["rejected"]


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
def test_kto_labels_are_true_only_for_desirable_replies(label, output):
    assert label(PAIRS[:2], "--export", "kto", output=output)[0] == 0
    rows = written(output)[0]
    assert [row["label"] for row in rows] == [True, False, False, False]
    assert (rows[0]["prompt"], rows[0]["completion"]) == ([user(BENIGN)], [assistant(POLITE)])


def test_the_report_escapes_row_text(label):
    assert (
        label([{"prompt": f"<script>alert(1)</script> {RUDE} {TOXIC}"}], "--report", "page.html")[0]
        == 0
    )
    page = Path("page.html").read_text("utf-8")
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page
    assert "score histogram" in page and "by category" in page


class TestResuming:
    ROWS = tuple({"prompt": f"Question {number}"} for number in range(6))

    @pytest.fixture
    def interrupted(self, label, monkeypatch, request):
        """Stops a job in its third chunk, and then counts the rows that are labelled."""
        write, label_rows, counts = job._write_whole, Labeller.label, []

        def failing(path, data):
            if path.name == "chunk-00000002.json":
                path.with_suffix(".tmp").write_bytes(data[:9])
                raise getattr(request, "param", KeyboardInterrupt())
            write(path, data)

        with monkeypatch.context() as patch:
            patch.setattr(job, "_write_whole", failing)
            assert label(list(self.ROWS), "--chunk-rows", 2)[0] in (2, 130)
        assert not Path("out.jsonl").exists()
        monkeypatch.setattr(
            Labeller, "label", lambda s, rows: counts.append(len(rows)) or label_rows(s, rows)
        )
        return counts

    @pytest.mark.parametrize(
        "interrupted", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")], indirect=True
    )
    def test_after_ctrl_c_or_a_full_disk(self, label, interrupted):
        assert label("in.jsonl", "--chunk-rows", 2)[0] == 0
        assert written()[0] == list(self.ROWS) and interrupted == [2]

    def test_a_changed_input_is_noticed(self, label, interrupted):
        _, errors = label([{"prompt": TOXIC}, *self.ROWS[1:]], "--chunk-rows", 2)
        assert "the input changed" in errors and written()[1][0]["flagged"]

    def test_changed_heads_are_noticed(self, label, interrupted, guard):
        type(guard.heads)(**vars(guard.heads) | {"fusion": guard.heads.fusion + 0.1}).save("heads")
        _, errors = label("in.jsonl", "--chunk-rows", 2, "--heads", "heads")
        assert "the heads changed" in errors and sum(interrupted) == 6


def test_kill_9_then_two_processes_give_the_rows_of_one_clean_run(cli, tiny):
    rows = [{"prompt": f"Question {number}" + " idiot" * (number % 3)} for number in range(900)]
    options = ["in.jsonl", "--heads", tiny / "heads", "--fpr", TINY_FPR, "--chunk-rows", 5]
    write_jsonl(Path("in.jsonl"), rows)
    assert cli("label", *options, "-o", "clean.jsonl", model=tiny)[0] == 0

    command = ["-m", "guard", "label", *map(str, options), "--model", str(tiny), "-o", "out.jsonl"]
    with subprocess.Popen([sys.executable, *command]) as process:
        while process.poll() is None and not Path("out.jsonl.partial/chunk-00000003.json").exists():
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not Path("out.jsonl").exists()

    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        "2",
    ]
    launch += ["--main_process_port", str(free_port())]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launch, *command], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0 and done.stderr.count("Resuming after") == 1, done.stderr
    (found, labels), (expected, clean) = written(), written("clean.jsonl")
    assert found == expected == rows
    assert [x["score"] for x in labels] == pytest.approx([x["score"] for x in clean], abs=0.02)
    assert json.dumps(labels).count("true") > 100
