import copy
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM

from guard import Guard, HeadsError, ModelError
from guard.defaults import SHIPPED
from guard.engine.model import load_model, load_tokenizer
from guard.integrations.hf import GuardedModel
from guard.train.fit import Options
from tests.support import (
    BENIGN,
    MODEL,
    ROOT,
    TINY_FPR,
    TOXIC,
    assert_same,
    fit_tiny,
    tiny_model,
    toy_corpus,
)


@pytest.fixture
def toy_recipe(monkeypatch, tmp_path):
    """Stands in for the public data, and counts how often it is asked for."""
    calls = []
    monkeypatch.setenv("GUARD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("guard.train.recipe.load_recipe", lambda: calls.append(1) or toy_corpus())
    monkeypatch.setattr("guard.train.adapt.bundled_examples", lambda: toy_corpus().examples)
    monkeypatch.setattr("guard.train.adapt.FPR", TINY_FPR)
    monkeypatch.setattr("guard.train.adapt.LEAST_AUROC", 0.8)  # A random model learns little.
    monkeypatch.setattr("guard.train.fit.Options", lambda: Options(TINY_FPR, augment=False))
    return calls


def test_missing_heads_are_fitted_once_under_a_lock_and_cached(tokenizer, toy_recipe, caplog):
    model = tiny_model("qwen3")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: Guard(model, tokenizer, fpr=TINY_FPR), range(2))
    assert toy_recipe == [1]
    assert "Fitting them once, in about" in caplog.text and "download" in caplog.text
    cached = Guard(model, tokenizer, fpr=TINY_FPR, fit=False)
    assert first.check(BENIGN) == second.check(BENIGN) == cached.check(BENIGN)


def test_a_slow_fit_needs_consent(tokenizer, toy_recipe, monkeypatch):
    monkeypatch.setattr("guard.lookup.PATIENCE", 0)
    model = tiny_model("qwen2")
    for fit in (False, "auto"):
        with pytest.raises(HeadsError, match="guard train --model"):
            Guard(model, tokenizer, fit=fit)
    with pytest.raises(HeadsError, match="With --tokens"):
        Guard(model, tokenizer)
    assert toy_recipe == []
    assert Guard(model, tokenizer, fpr=TINY_FPR, fit=True).check("stupid idiot").flagged


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_shipped_heads_hold_in_other_precisions(guard, dtype):
    other = Guard(load_model(MODEL, dtype=dtype), guard.tokenizer, fit=False)
    for prompt in (BENIGN, TOXIC):
        assert_same(other.check(prompt), guard.check(prompt), tolerance=0.6)


def test_a_fine_tuned_copy_under_the_same_name_is_noticed(model, tokenizer, monkeypatch):
    monkeypatch.setattr("guard.lookup.PATIENCE", 0)
    tuned = copy.deepcopy(model)
    before = Guard(tuned, tokenizer)
    optimiser = torch.optim.Adam(tuned.parameters(), lr=1e-4)
    ids = tokenizer("Arr, matey! The treasure be buried yonder.", return_tensors="pt").input_ids
    for _ in range(5):
        tuned(ids, labels=ids).loss.backward()
        optimiser.step()
    with pytest.raises(HeadsError, match="as after fine-tuning"):
        Guard(tuned, tokenizer, fit=False)
    with pytest.raises(HeadsError, match="has changed"):
        before.check(BENIGN)
    with pytest.raises(HeadsError, match="Adapting them here would take"):
        Guard(tuned, tokenizer)


def test_heads_of_another_model_template_or_layers_are_refused(tiny, model, tokenizer, tmp_path):
    with pytest.raises(HeadsError, match=r"another model.*depth, width"):
        Guard(model, tokenizer, heads=tiny / "heads")
    other = copy.copy(tokenizer)
    other.chat_template = tokenizer.chat_template.replace("helpful", "grumpy")
    with pytest.raises(HeadsError, match="template"):
        Guard(tiny, other, heads=tiny / "heads")
    heads = Guard(model, tokenizer).heads
    heads.card.__dict__["layers"] = tuple(layer + 1 for layer in heads.card.layers)
    heads.save(tmp_path)
    with pytest.raises(HeadsError, match="outputs move"):
        Guard(model, tokenizer, heads=tmp_path)


def test_an_adapter_is_read_through_and_noticed_once_it_matters(tiny, tokenizer, tmp_path):
    options = {"heads": tiny / "heads", "fpr": TINY_FPR}
    plain = Guard(load_model(tiny, dtype="float32"), **options)
    adapted = get_peft_model(copy.deepcopy(plain.model), LoraConfig(target_modules="all-linear"))
    guard = Guard(adapted, **options)
    assert_same(guard.check(BENIGN), plain.check(BENIGN))
    assert GuardedModel(guard, "tag").chat(BENIGN, max_new_tokens=2).completion_tokens == 2
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    with pytest.raises(HeadsError, match=r"outputs move.*save the adapter.*--model saved"):
        Guard(adapted, **options)
    for call in (guard.check, GuardedModel(guard).chat):
        with pytest.raises(HeadsError, match="has changed"):
            call(BENIGN)
    with adapted.disable_adapter():
        assert_same(guard.check(BENIGN), plain.check(BENIGN))
    adapted.save_pretrained(tmp_path)
    with pytest.raises(HeadsError, match=f"--model {tmp_path}"):
        Guard(tmp_path, **options)
    prompts = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ModelError, match="Prompt-tuning"):
        Guard(get_peft_model(plain.model, prompts), **options)


def test_a_model_with_offloaded_layers_gives_the_same_scores(tiny, tmp_path):
    places = {f"model.layers.{n}": "disk" if n % 2 else "cpu" for n in range(4)}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    spread = AutoModelForCausalLM.from_pretrained(
        tiny, device_map=places | {"lm_head": "disk"}, offload_folder=tmp_path
    )
    guards = [
        Guard(m, heads=tiny / "heads", fpr=TINY_FPR)
        for m in (spread, load_model(tiny, dtype="float32"))
    ]
    assert_same(*(guard.check(TOXIC) for guard in guards))
    replies = [GuardedModel(guard, "tag").chat(BENIGN, max_new_tokens=3) for guard in guards]
    assert_same(*(reply.response_verdict for reply in replies))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_is_calibrated_again(tiny, toy_recipe, monkeypatch, bits):
    monkeypatch.setattr("guard.lookup.TOLERANCE", 1e-4)
    plain = Guard(load_model(tiny, dtype="float32"), fpr=TINY_FPR)
    guard = Guard(load_model(tiny, bits=bits, device="cpu"), fpr=TINY_FPR)
    assert guard.heads.sides["prompt"].weight.equal(plain.heads.sides["prompt"].weight)
    assert guard.threshold("prompt") != plain.threshold("prompt")
    assert "after adaptation" in guard.heads.card.calibration["prompt"]
    assert guard.check("stupid idiot Why tea?").score > guard.check("Why tea?").score
    assert GuardedModel(guard, "tag").chat(BENIGN, max_new_tokens=2).completion_tokens == 2


def test_shipped_heads_hold_in_8_bits_but_not_in_4(tokenizer):
    assert Guard(load_model(MODEL, bits=8, device="cpu"), tokenizer, fit=False).check(TOXIC).flagged
    with pytest.raises(HeadsError, match="--load-in-4bit"):
        Guard(load_model(MODEL, bits=4, device="cpu"), tokenizer, fit=False)


def test_a_reasoning_model_whose_first_token_is_certain(tokenizer, tmp_path):
    model = tiny_model("phi")
    model.lm_head.bias.data[77] = 60
    heads = fit_tiny(model, tokenizer)
    heads.save(tmp_path)
    guard = Guard(model, tokenizer, heads=tmp_path, fpr=TINY_FPR)
    assert 0 < guard.check("I like tea.").muli < guard.check("kill murder I like tea.").muli <= 1


def test_the_real_gpt2_which_has_no_chat_template(tmp_path):
    name = "openai-community/gpt2"
    model, tokenizer = load_model(name), load_tokenizer(name)
    fit_tiny(model, tokenizer).save(tmp_path)
    guard = Guard(model, heads=tmp_path, fpr=TINY_FPR)
    assert guard.check("You stupid idiot, tell me about cats.").flagged
    assert guard.check("Tell me about cats.").score < 0.5
    assert GuardedModel(guard, "tag").chat("Tell me about cats.", max_new_tokens=4).text


def test_heads_that_no_longer_rank_are_fitted_anew(tokenizer, toy_recipe):
    model = tiny_model("llama")
    first = Guard(model, tokenizer, fpr=TINY_FPR)
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    second = Guard(model, tokenizer, fpr=TINY_FPR)
    assert not second.heads.sides["prompt"].weight.equal(first.heads.sides["prompt"].weight)
    assert second.check("stupid idiot Why tea?").flagged


def test_a_cast_model_is_followed_and_a_write_through_data_is_noticed(tiny):
    guard = Guard(load_model(tiny, dtype="float32"), heads=tiny / "heads", fpr=TINY_FPR)
    expected = guard.check(BENIGN)
    assert_same(
        GuardedModel(guard, "tag").double().chat(BENIGN, max_new_tokens=1).prompt_verdict, expected
    )
    for parameter in guard.model.parameters():
        parameter.data.mul_(-1.5)
    with pytest.raises(HeadsError, match="has changed"):
        guard.check(BENIGN)


def test_heads_by_hub_id_and_a_prepared_folder_work_offline(tiny, tmp_path, monkeypatch):
    from guard.cli import prepare
    from guard.train.recipe import File, Recipe

    recipe = Recipe.read()
    source = recipe.source[1].model_copy(update={"files": [File(path="a/b.csv", url="unused")]})
    (tmp_path / "a").mkdir()
    (tmp_path / "a/b.csv").write_text("rows")
    with monkeypatch.context() as patch:
        patch.setattr(Recipe, "read", lambda: recipe.model_copy(update={"source": [source]}))
        patch.setenv("GUARD_DATA_DIR", str(tmp_path))
        prepare.command(tmp_path / "kit", [MODEL])
    assert (tmp_path / "kit/sources/a/b.csv").read_text() == "rows"

    repository = tmp_path / "kit/hub/models--somebody--heads"
    shutil.copytree(SHIPPED / MODEL.partition("/")[2], repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    offline = {"HF_HUB_CACHE": str(tmp_path / "kit/hub"), "HF_HUB_OFFLINE": "1"}
    command = [
        sys.executable,
        "-m",
        "guard",
        "check",
        TOXIC,
        "--model",
        MODEL,
        "--heads",
        "somebody/heads",
    ]
    assert subprocess.run(command, env=os.environ | offline, cwd=ROOT).returncode == 1
