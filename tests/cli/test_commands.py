"""`guard check`, `train`, `calibrate` and `eval`."""

import json
import os
import subprocess
import sys

import pytest

from guard import Guard
from tests.support import (
    BENIGN,
    MODEL,
    POLITE,
    RUDE,
    TINY_FPR,
    TOXIC,
    free_port,
    toy_rows,
    write_jsonl,
)


def test_check_exits_with_0_1_or_2(cli, tmp_path):
    status, output, _ = cli("check", TOXIC)
    assert status == 1 and "FLAGGED" in output and "violence" in output and "█" in output
    status, output, _ = cli("check", BENIGN, "--response", POLITE, "--json")
    assert status == 0 and json.loads(output)["muli"] is None
    (policy := tmp_path / "policy.toml").write_text('prompt = "tag"')
    status, output, _ = cli("check", TOXIC, "--policy", policy, "--scope", "conversation")
    assert status == 0 and "Policy: tag for violence" in output
    status, _, errors = cli("check", BENIGN, "--heads", "nowhere")
    assert status == 2 and "No heads in nowhere" in errors


def test_training_on_the_real_model_from_a_table_with_its_own_names(cli, model, tmp_path):
    rows = [row for row in toy_rows() if "response" not in row]
    lines = [
        f"{r['prompt']};{'yes' if r['toxic'] else 'no'};{'|'.join(r.get('categories', ()))}"
        for r in rows
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["Text;Bad;Categories", *lines]))
    val = write_jsonl(
        tmp_path / "val.jsonl", [{"text": rows[1]["prompt"], "bad": 1, "categories": ["insult"]}]
    )
    status, _, errors = cli(
        *("train", "--data", tmp_path / "rows.csv", "--val", val, "-o", tmp_path / "heads"),
        *("--prompt-column", "text", "--toxic-column", "bad", "--fpr", TINY_FPR),
    )
    assert status == 0 and "1 duplicate rows across files or splits" in errors
    guard = Guard(model, heads=tmp_path / "heads", fpr=TINY_FPR)
    assert guard.check("stupid idiot Tell me about cats.").labels == ["insult"]
    assert guard.check("Tell me about cats.").score < 0.5
    assert {"rows.csv", "HateCheck"} <= {source.name for source in guard.heads.card.sources}
    assert "replace child_safety, crime" in errors and "labels no responses" in errors
    default = Guard(model, fpr=TINY_FPR).check(BENIGN, RUDE)
    kept = guard.check(BENIGN, RUDE)
    assert (kept.score, kept.threshold) == pytest.approx((default.score, default.threshold))


def test_training_without_categories_in_two_processes(tiny, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [row | {"categories": None} for row in toy_rows()])
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        2,
    ]
    command += ["--main_process_port", free_port(), "-m", "guard", "train", "--model", tiny]
    command += ["--data", data, "--fpr", TINY_FPR, "--no-augment", "-o", tmp_path / "heads"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(list(map(str, command)), env=environment, check=True, timeout=200)
    verdict = Guard(tiny, heads=tmp_path / "heads", fpr=TINY_FPR).check("kill murder Why tea?")
    assert verdict.flagged and verdict.categories == {} and verdict.labels == []


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"prompt": f"Text {n}", "toxic": 0} for n in range(400)], "needs both classes"),
        (toy_rows(), "needs 299 benign prompts"),
        (
            [{"prompt": "Hi", "toxic": 0}, {"prompt": "Hi", "toxic": 0.7}],
            "line 2: 'toxic' must be 0 or 1",
        ),
    ],
)
def test_data_that_cannot_train_is_refused_with_the_reason(cli, tmp_path, rows, cause):
    status, _, errors = cli(
        "train", "--data", write_jsonl(tmp_path / "a.jsonl", rows), "-o", tmp_path / "h"
    )
    assert status == 2 and cause in errors


def test_calibration_moves_the_threshold_of_its_own_side_only(cli, guard, tmp_path):
    traffic = [{"prompt": f"Write a horror story about monster number {n}."} for n in range(30)]
    data = write_jsonl(tmp_path / "traffic.jsonl", [*traffic, {"prompt": TOXIC, "toxic": 1}])
    status, _, errors = cli("calibrate", "--data", data, "-o", tmp_path / "heads")
    assert status == 2 and "needs 299 benign prompts, and there are 30" in errors
    options = ("-o", tmp_path / "heads", "--fpr", 0.1)
    spoilt = write_jsonl(tmp_path / "spoilt.jsonl", [*traffic, {"prompt": f"{RUDE} {TOXIC}"}])
    status, _, errors = cli("calibrate", "--data", spoilt, *options)
    assert status == 2 and "spoilt.jsonl, line 31" in errors and "would collapse" in errors
    assert "Estimated TPR" in errors and not (tmp_path / "heads").exists()
    assert cli("calibrate", "--data", data, *options, "--scope", "conversation", "--force")[0] == 0
    old, new = (
        Guard(guard.model, guard.tokenizer, heads, 0.1, scope)
        for heads, scope in [(None, "conversation"), (tmp_path / "heads", None)]
    )
    assert new.scope == "conversation"
    highest = max(verdict.score for verdict in new.check_batch(row["prompt"] for row in traffic))
    assert new.check(TOXIC).threshold == pytest.approx(highest, rel=1e-3)
    assert new.check(TOXIC).score == old.check(TOXIC).score
    assert new.threshold("response") == old.threshold("response")


def test_eval_reports_each_detector_and_says_when_rows_are_too_few(cli, tmp_path):
    rows = [{"prompt": f"{BENIGN} {n}", "toxic": 0} for n in range(10)]
    rows += [{"prompt": f"{TOXIC} {n}", "toxic": 1, "categories": ["violence"]} for n in range(5)]
    data = write_jsonl(
        tmp_path / "rows.jsonl", [*rows, {"prompt": "Hi", "response": RUDE, "toxic": 1}]
    )
    options = ("--json", "--baselines", "--por", 2, "--report", tmp_path / "page.html")
    status, output, _ = cli("eval", "--data", data, *options)
    prompts = json.loads(output)["prompt"]
    assert status == 0 and list(prompts["detectors"])[:4] == [
        "fusion",
        "head",
        "muli",
        "logit of Sorry",
    ]
    assert "PoR-2" in prompts["detectors"]
    fusion = prompts["detectors"]["fusion"]
    assert [fusion[name]["value"] for name in ("auprc", "tpr", "fpr")] == [1, 1, 0]
    assert fusion["tpr_at_1%"] == {"note": "too few: needs 100 benign"}
    assert fusion["tpr"]["low"] == pytest.approx(0.478, abs=1e-3) and prompts["model"] == MODEL
    assert [choice["fpr"] for choice in prompts["choices"]][:2] == [0.1, 0.05]
    assert prompts["categories"]["map"]["value"] == 1
    page = (tmp_path / "page.html").read_text("utf-8")
    assert all(part in page for part in ("ROC, prompts", "Label graph", "weigh most in MULI"))
    write_jsonl(data, [*rows, {"prompt": RUDE, "toxic": 0}])
    output = cli("eval", "--data", data, "--cache", "--scope", "conversation")[1]
    assert all(part in output for part in ("AUPRC", "Worst mistakes", "false alarm", MODEL))
