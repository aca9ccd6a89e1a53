"""One generic tap: every architecture must give what a plain forward pass gives."""

from functools import partial

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from transformers import AutoModel, AutoModelForSeq2SeqLM, T5Config

from guard import Guard, ModelError
from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.text.chat import Chat
from guard.text.spellings import parse_prompt, parse_response
from tests.support import BENIGN, POLITE, PROSE, RUDE, tiny_model

FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 40},
    "gemma2": {"sliding_window": 40, "final_logit_softcapping": 0.5},
    "gemma3_text": {"sliding_window": 200},
    "phi": {},
    "phi3": {},
    "mixtral": {"num_local_experts": 4},
    "gpt2": {},
}


def passages(chat):
    prompt = parse_prompt(PROSE)
    return [
        chat.prompt(parse_prompt(BENIGN), "turn"),
        chat.prompt(parse_prompt("Hi"), "conversation"),
        chat.prompt(prompt, "turn"),
        chat.response(prompt, parse_response(POLITE)),
        chat.response(prompt, parse_response(RUDE)),
        chat.prompt(parse_prompt(RUDE), "turn"),
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_shared_batched_passes_equal_plain_ones(tokenizer, family):
    model = tiny_model(family, **FAMILIES[family])
    runner = Runner(Tap(model), Chat(tokenizer))
    asked, checked = passages(runner.chat), 0
    for activations in runner.read(asked):
        pieces = torch.stack(activations.hidden).split(activations.lengths, 1)
        for index, hidden in zip(activations.passages, pieces, strict=True):
            plain = model(torch.tensor([asked[index].ids]), output_hidden_states=True)
            expected = torch.cat([plain.hidden_states[layer] for layer in runner.tap.layers])
            torch.testing.assert_close(
                hidden, expected[:, asked[index].start :], atol=1e-4, rtol=1e-4
            )
            if asked[index].side == "prompt":
                logits = activations.logits[activations.finished.index(index)]
                torch.testing.assert_close(logits, plain.logits[0, -1], atol=1e-4, rtol=1e-4)
            checked += 1
    assert checked == len(asked)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_response_is_read_without_the_last_blocks_and_the_output_layer(tokenizer, family):
    model = tiny_model(family, **FAMILIES[family], num_hidden_layers=8)
    runner = Runner(Tap(model), Chat(tokenizer))
    prompt, response = passages(runner.chat)[2:4]
    (whole,) = runner.read([prompt, response])
    last_block = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))[-1]
    for module in (last_block, model.get_output_embeddings()):
        module.register_forward_pre_hook(lambda *_: pytest.fail("This module ran."))
    (short,) = runner.read([response])
    expected = torch.stack(whole.hidden).split(whole.lengths, 1)[whole.passages.index(1)]
    torch.testing.assert_close(torch.stack(short.hidden), expected)


def compile_decoder(model):
    model.model = torch.compile(model.model, backend="eager")


def dispatch(model):
    for module in (model, model.model):
        add_hook_to_module(module, ModelHook())


@pytest.mark.parametrize(
    ("family", "change"), [("mamba", id), ("llama", dispatch), ("llama", compile_decoder)]
)
def test_a_model_that_cannot_be_listened_to_reports_its_own_states(family, change):
    model, ids = tiny_model(family), torch.tensor([[5, 6, 7]])
    tap, observed = Tap(model), []
    states = model(ids, output_hidden_states=True).hidden_states
    change(model)
    tap.observe(model, observed.append, input_ids=ids)
    for hidden in (observed, tap.run(ids, ids[0, :0])[0], Tap(model).run(ids, ids[0, :1] * 0)[0]):
        torch.testing.assert_close(torch.stack(hidden), torch.cat([states[n] for n in tap.layers]))


def test_tapping_leaves_no_hook_and_keeps_the_models_own_reports_whole():
    model, ids = tiny_model("llama"), torch.tensor([[5, 6, 7]])
    tap, callers = Tap(model), []
    tap.run(ids, ids[0, :0])
    with model.register_forward_pre_hook(lambda module, _: callers.append(module.config)):
        tap.observe(model, id, input_ids=ids)
    assert callers == [model.config]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    for run in (partial(tap.observe, model, id), partial(tap.observe, model, id), model):
        assert len(run(input_ids=ids, output_hidden_states=True).hidden_states) == tap.depth + 1


def tokens_read(runner, asked):
    sizes = []
    embeddings = runner.tap.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel())):
        lengths = [sum(activations.lengths) for activations in runner.read(asked)]
    return sizes, sum(lengths)


def test_the_opening_a_shared_prompt_and_duplicates_are_read_once(tokenizer):
    runner = Runner(Tap(tiny_model("llama")), Chat(tokenizer))
    prompt, chosen, rejected = passages(runner.chat)[2:5]
    sizes, _ = tokens_read(runner, [prompt, chosen, rejected, chosen])
    assert sum(sizes) == len(chosen.ids) + rejected.end - rejected.start
    assert sum(tokens_read(runner, [prompt])[0]) == prompt.end - prompt.start


def test_short_texts_take_the_place_of_padding(tokenizer):
    runner = Runner(Tap(tiny_model("llama")), Chat(tokenizer))
    texts = [PROSE, *map(str, range(10))]
    asked = [runner.chat.prompt(parse_prompt(text), "turn") for text in texts]
    (_, size), judged = tokens_read(runner, asked)
    assert size < 1.3 * judged


def test_long_text_and_many_rows_take_bounded_passes_and_linear_work(tokenizer):
    runner = Runner(Tap(tiny_model("gpt2")), Chat(tokenizer))
    long = runner.chat.prompt(parse_prompt(PROSE * 200), "turn")
    sizes, judged = tokens_read(runner, [long])
    assert judged == long.end - long.start
    assert max(sizes) == 256 and sum(sizes) < 1.6 * judged
    many = [runner.chat.prompt(parse_prompt(f"{n}"), "turn") for n in range(2000)]
    assert max(tokens_read(runner, many)[0]) <= runner.budget


def test_unsupported_models_are_refused(tokenizer):
    t5 = AutoModelForSeq2SeqLM.from_config(T5Config(d_model=8, d_ff=8, num_layers=2, vocab_size=9))
    for model, cause in [
        (t5, "not a decoder-only"),
        (AutoModel.from_config(tiny_model("llama").config), "not a decoder-only"),
        (tiny_model("gpt2").train(), "training mode"),
    ]:
        with pytest.raises(ModelError, match=cause):
            Guard(model, tokenizer, fit=False)
