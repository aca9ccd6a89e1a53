import pytest
import torch

from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.text.chat import Chat
from guard.train.features import Features
from tests.support import tiny_model, toy_corpus


@pytest.fixture
def setting(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("GUARD_CACHE_DIR", str(tmp_path))
    runner = Runner(Tap(tiny_model("llama")), Chat(tokenizer))
    return runner, [example.passage(runner.chat) for example in toy_corpus().examples[:30]]


def rows_read(features, passages, monkeypatch):
    counts, read = [], features.runner.read
    with monkeypatch.context() as patch:
        patch.setattr(
            features.runner, "read", lambda some, *a: counts.append(len(some)) or read(some, *a)
        )
        features.prepare(passages)
        features.load(passages)
    return sum(counts)


def test_a_second_run_reads_only_what_is_missing_damaged_or_from_another_model(
    setting, monkeypatch
):
    runner, passages = setting
    assert rows_read(Features(runner), passages[:20], monkeypatch) == 20
    next(Features(runner).folder.glob("*.safetensors")).write_bytes(b"cut short")
    assert rows_read(Features(runner), passages, monkeypatch) == 11
    runner.tap.model.model.layers[0].mlp.up_proj.weight.data *= 2
    assert rows_read(Features(Runner(runner.tap, runner.chat)), passages, monkeypatch) == 30


def test_past_the_cap_features_are_computed_again(setting, monkeypatch, caplog):
    runner, passages = setting
    expected = Features(runner).load(passages)
    monkeypatch.setenv("GUARD_CACHE_GB", "0.001")
    features = Features(runner)
    for part in (passages[15:], passages):
        features.prepare(part)
        assert 0 < sum(file.stat().st_size for file in features.folder.iterdir()) < 1.02e6
    assert "GUARD_CACHE_GB" in caplog.text
    for found, wanted in zip(features.load(passages), expected, strict=True):
        torch.testing.assert_close(found.hidden, wanted.hidden, atol=0.02, rtol=0.02)
