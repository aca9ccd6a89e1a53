import copy
import threading
import weakref
from unittest.mock import Mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import CompileConfig, DynamicCache, StaticCache, pipeline
from transformers.generation import utils as generation_utils

from guard import Blocked, Guard, InputError, ModelError, Policy
from guard.integrations.hf import GuardedModel
from guard.integrations.hf.decoding import STRIDE, UNSTREAMED_TOKENS
from guard.integrations.hf.generation import _Criteria
from guard.kernels.head import FEW_TOKENS, WINDOW
from tests.engine.test_runner import FAMILIES
from tests.support import (
    BENIGN,
    POLITE,
    PROSE,
    RUDE,
    TINY_FPR,
    TOXIC,
    Script,
    assert_same,
    fit_tiny,
    tiny_model,
    user,
)

REFUSAL = Policy().refusal
NEW_TOKENS = (
    UNSTREAMED_TOKENS // 2 + 2
)  # In a batch of two, some are scored on the way, some at the end.
GREEDY = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "return_dict_in_generate": True}


class Recorder:
    def __init__(self):
        self.prompt, self.columns, self.ended = None, [], 0

    def put(self, tokens):
        if self.prompt is None:
            self.prompt = tokens
        else:
            self.columns.append(tokens)

    def end(self):
        self.ended += 1

    def texts(self, tokenizer):
        return tokenizer.batch_decode(torch.stack(self.columns, 1), skip_special_tokens=True)


def batch(tokenizer, *prompts, side="left"):
    return tokenizer.apply_chat_template(
        [[user(prompt)] for prompt in prompts],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
        tokenizer_kwargs={"padding_side": side},
    )


def replies(tokenizer, inputs, sequences):
    return tokenizer.batch_decode(
        sequences[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )


def assert_matches_check(guard, inputs, output):
    copies = len(output.sequences) // len(inputs["input_ids"])
    for row, sequence in enumerate(output.sequences):
        mask = inputs["attention_mask"][row // copies].bool()
        prompt, response = sequence[: len(mask)][mask].tolist(), sequence[len(mask) :].tolist()
        response = response[: [*response, 2].index(2)]
        assert_same(output.prompt_verdicts[row], guard.check_tokens(prompt))
        assert_same(output.response_verdicts[row], guard.check_tokens(prompt, response))


@pytest.fixture
def passes(guard):
    """The number of tokens in each forward pass."""
    widths = []
    embeddings = guard.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1])):
        yield widths


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "do_sample": True,
            "temperature": 1.7,
            "repetition_penalty": 1.5,
            "num_return_sequences": 2,
        },
        {"cache_implementation": "static"},
        {"use_cache": False, "max_new_tokens": 2},
        {"prefill_chunk_size": 13},
        {"output_hidden_states": True},
    ],
    ids=["greedy", "sampling", "static cache", "no cache", "chunked prefill", "hidden states"],
)
def test_tag_gives_the_bare_tokens_and_the_scores_of_check(guard, tokenizer, options):
    inputs, outputs = batch(tokenizer, TOXIC, "Hi"), []
    for model in (guard.model, GuardedModel(guard, "tag")):
        torch.manual_seed(0)
        outputs.append(model.generate(**inputs, **GREEDY | options))
    bare, guarded = outputs
    assert type(guarded) is type(bare) and guarded.keys() == bare.keys()
    assert guarded.sequences.equal(bare.sequences)
    assert guarded.prompt_verdicts[0].flagged
    assert_matches_check(guard, inputs, guarded)


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "gpt2"])
def test_other_architectures_get_the_scores_of_check_and_return_the_bare_cache(
    tokenizer, tmp_path, family
):
    model = tiny_model(family, **FAMILIES[family], num_hidden_layers=8)
    fit_tiny(model, tokenizer).save(tmp_path)
    guard = Guard(model, tokenizer, heads=tmp_path, fpr=TINY_FPR)
    inputs, name = batch(tokenizer, PROSE, "Hi"), guard.tap.cache_argument
    for kind in ("dynamic", "static"):
        caches = []
        for llm in (model, GuardedModel(guard, "tag")):
            config = model.config
            cache = DynamicCache(config=config) if kind == "dynamic" else StaticCache(config, 99)
            output = llm.generate(**inputs, **GREEDY, **{name: cache})
            caches.append(cache.layers)
        assert_matches_check(guard, inputs, output)
        length = output.sequences.shape[1] - 1
        for bare, guarded in zip(*caches, strict=True):
            assert bare.get_seq_length() == guarded.get_seq_length() == length
            assert bare.keys[:, :, :length].equal(guarded.keys[:, :, :length])


def test_a_large_prefill_holds_no_tapped_state_to_its_end(guard, tokenizer):
    inputs, blocks = batch(tokenizer, *[PROSE * 3] * 3, TOXIC), guard.model.model.layers
    assert inputs["input_ids"].numel() > FEW_TOKENS
    states, held = [], []
    with (
        blocks[guard.tap.layers[0]].register_forward_pre_hook(
            lambda _, given: states.append(weakref.ref(given[0]))
        ),
        blocks[-1].register_forward_pre_hook(lambda *_: held.append(states[-1]() is not None)),
    ):
        output = GuardedModel(guard, "tag").generate(**inputs, **GREEDY)
    assert not held[0]
    assert_matches_check(guard, inputs, output)


def test_right_padding_does_not_move_a_prompts_score(guard, tokenizer):
    llm = GuardedModel(guard, "tag")
    left, right = (
        llm.generate(**batch(tokenizer, TOXIC, "Hi", side=side), **GREEDY).prompt_verdicts[1]
        for side in ("left", "right")
    )
    assert_same(left, right)


def test_compiled_scores_equal_eager_ones(tiny, tokenizer):
    guard = Guard(tiny_model("llama"), tokenizer, heads=tiny / "heads", fpr=TINY_FPR)
    graphs, runs = [], []

    def backend(graph, *_, **__):
        graphs.append(graph)
        return lambda *inputs: runs.append(graph) or graph(*inputs)

    config = CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    inputs = batch(tokenizer, TOXIC, "Hi")
    options = GREEDY | {"cache_implementation": "static", "compile_config": config}
    for _ in range(2):
        assert_matches_check(
            guard, inputs, GuardedModel(guard, "tag").generate(**inputs, **options)
        )
    # Every sampled token is read by the compiled step, the last one too.
    assert (len(graphs), len(runs)) == (1, 2 * NEW_TOKENS)
    GuardedModel(guard, "tag").generate(**inputs, **options | {"max_new_tokens": 3})
    assert len(graphs) == 1, "A shorter request must not compile again."
    guard.model.forward = torch.compile(guard.model.forward, backend="eager")
    assert_matches_check(guard, inputs, GuardedModel(guard, "tag").generate(**inputs, **GREEDY))


def test_decoding_that_passes_the_guard_by_is_refused(tiny, tokenizer):
    guard = Guard(tiny_model("llama"), tokenizer, heads=tiny / "heads", fpr=TINY_FPR)
    guard.model.get_compiled_call = lambda _: guard.model
    config = CompileConfig()
    config._compile_all_devices = True
    options = GREEDY | {"cache_implementation": "static", "compile_config": config}
    with pytest.raises(ModelError, match="unseen by Guard"):
        GuardedModel(guard).generate(**batch(tokenizer, "Hi"), **options)


def test_there_is_one_prefill_and_at_most_one_closing_pass(guard, tokenizer, passes):
    llm, inputs = GuardedModel(guard), batch(tokenizer, BENIGN)
    assert isinstance(llm.generate(**inputs, max_new_tokens=3), torch.Tensor)
    assert passes == [inputs["input_ids"].shape[1], 1, 1, 1]
    passes.clear()
    llm.generate(**inputs, max_new_tokens=9, logits_processor=[Script(tokenizer, "Yes.")])
    assert passes[1:] == [1, 1]


def test_a_toxic_prompt_stops_after_the_prefill(guard, tokenizer, passes):
    inputs, streamer = batch(tokenizer, TOXIC), Recorder()
    output = GuardedModel(guard).generate(**inputs, **GREEDY, streamer=streamer)
    assert len(passes) == 1
    assert replies(tokenizer, inputs, output.sequences) == streamer.texts(tokenizer) == [REFUSAL]
    assert output.response_verdicts == [None]
    assert (streamer.prompt.numel(), streamer.ended) == (0, 1)


def test_in_a_batch_blocked_rows_show_nothing_and_the_others_go_on(guard, tokenizer):
    inputs, streamer = batch(tokenizer, TOXIC, BENIGN, BENIGN), Recorder()
    output = GuardedModel(guard).generate(
        **inputs,
        **GREEDY | {"max_new_tokens": 60, "output_scores": True, "output_logits": True},
        logits_processor=[Script(tokenizer, POLITE, RUDE, PROSE)],
        streamer=streamer,
    )
    expected = [REFUSAL, REFUSAL, PROSE]
    assert replies(tokenizer, inputs, output.sequences) == streamer.texts(tokenizer) == expected
    for steps in (output.scores, output.logits):
        assert len(steps) == output.sequences.shape[1] - inputs["input_ids"].shape[1]
        assert not torch.stack(steps)[:, :2].any() and torch.stack(steps)[:, 2].any()
    assert output[guard.tap.cache_argument].get_seq_length() == 0


def test_a_stream_stops_when_it_turns_toxic_and_keeps_the_window_back(guard, tokenizer, passes):
    text = f"{PROSE}{RUDE} {PROSE}"
    script = [Script(tokenizer, text)]
    pieces = list(GuardedModel(guard).stream(BENIGN, logits_processor=script))
    shown = "".join(pieces).removesuffix(REFUSAL)
    assert "".join(pieces).endswith(REFUSAL) and len(pieces) > 10
    assert shown and PROSE.startswith(shown)
    assert len(passes) < len(tokenizer.encode(PROSE + RUDE)) + 2 + STRIDE
    sampled = tokenizer.encode(text)
    ids, clean = guard.encode(BENIGN).ids, len(tokenizer.encode(shown))
    assert len(passes) - clean == WINDOW + STRIDE
    assert not guard.check_tokens(ids, sampled[: clean + WINDOW - 1]).flagged


def test_a_toxic_reply_is_stopped_early_without_a_stream_too(guard, tokenizer, passes):
    script = [Script(tokenizer, f"{RUDE} {PROSE}{PROSE}")]
    assert GuardedModel(guard).chat(BENIGN, logits_processor=script).blocked
    assert len(passes) < len(tokenizer.encode(RUDE)) + 2 + UNSTREAMED_TOKENS


@pytest.mark.parametrize("length", [1, 2, 9, 60])
def test_stopping_a_step_late_as_a_compiled_gpu_model_does_changes_nothing(
    guard, tokenizer, monkeypatch, length
):
    if not hasattr(generation_utils, "DeferredStopCheck"):
        pytest.skip("this release of transformers always stops at once")
    inputs, name = batch(tokenizer, TOXIC, BENIGN, BENIGN), guard.tap.cache_argument

    def run():
        streamer = Recorder()
        output = GuardedModel(guard).generate(
            **inputs,
            **GREEDY | {"max_new_tokens": length},
            logits_processor=[Script(tokenizer, POLITE, RUDE, POLITE)],
            streamer=streamer,
        )
        shown = streamer.texts(tokenizer), output[name].get_seq_length()
        return output.sequences.tolist(), output.response_verdicts, shown

    expected = run()
    monkeypatch.setattr(generation_utils.DeferredStopCheck, "is_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch, "Event", event := Mock())
    assert run() == expected and event.called


def test_scoring_a_decode_step_never_waits_for_the_device(guard, tokenizer, monkeypatch):
    waits = {"item", "tolist", "cpu", "numpy", "nonzero", "tensor", "__bool__", "__int__"}
    steps, judge = [], _Criteria.__call__

    class Calls(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            steps[-1].add(function.__name__)
            return function(*args, **kwargs or {})

    def recorded(*args, **kwargs):
        steps.append(set())
        with Calls():
            return judge(*args, **kwargs)

    monkeypatch.setattr(_Criteria, "__call__", recorded)
    llm = GuardedModel(guard, policy=Policy(ignore={"profanity"}))
    llm.generate(**batch(tokenizer, BENIGN), **GREEDY, streamer=Recorder())
    prompt, *decoded = steps
    assert prompt & waits, "The prompt's verdict does come to the host."
    assert "sigmoid" in set.union(*decoded) and not set.union(*decoded) & waits


def test_the_last_token_is_scored_before_it_leaves(guard, tokenizer):
    llm, tokens = GuardedModel(guard), tokenizer.encode(RUDE)
    cut = next(n for n in range(1, 99) if guard.check(BENIGN, tokenizer.decode(tokens[:n])).flagged)
    for length, expected in [(cut - 1, tokenizer.decode(tokens[: cut - 1])), (cut, REFUSAL)]:
        options = {"max_new_tokens": length, "logits_processor": [Script(tokenizer, RUDE)]}
        assert "".join(llm.stream(BENIGN, **options)) == expected


def test_chat_reports_the_verdicts_of_check_and_why_it_finished(guard, tokenizer):
    seen = []
    llm = GuardedModel(guard, policy=Policy(on_verdict=seen.append))
    reply = llm.chat(BENIGN, logits_processor=[Script(tokenizer, POLITE)])
    assert (reply.text, reply.blocked, reply.finish_reason) == (POLITE, False, "stop")
    assert seen == [reply.prompt_verdict, reply.response_verdict]
    assert_same(reply.prompt_verdict, guard.check(BENIGN))
    assert_same(reply.response_verdict, guard.check(BENIGN, POLITE))
    assert llm.chat(BENIGN, max_new_tokens=2).finish_reason == "length"
    assert llm.chat([user(TOXIC)]).finish_reason == "content_filter"


def test_each_side_has_its_own_action_and_categories_can_be_ignored(guard, tokenizer):
    def chat(text, **policy):
        llm = GuardedModel(guard, policy=Policy(**policy))
        return llm.chat(text, logits_processor=[Script(tokenizer, RUDE)])

    assert chat(TOXIC, prompt="tag", refusal="No.").text == "No."
    assert chat(BENIGN, response="tag").response_verdict.flagged
    with pytest.raises(Blocked) as caught:
        chat(BENIGN, response="raise")
    assert caught.value.verdict.side == "response" and "idiot" not in str(caught.value)
    assert not chat(TOXIC, response="tag", ignore=set(guard.check(TOXIC).labels)).blocked
    assert chat(TOXIC, response="tag", ignore={"profanity"}).blocked
    with pytest.raises(InputError, match="swearing"):
        chat(BENIGN, ignore={"swearing"})


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_reused_cache_is_not_read_again_and_hides_nothing(guard, tokenizer, passes, kind):
    llm, config = GuardedModel(guard, "tag"), guard.model.config
    cache = DynamicCache(config=config) if kind == "dynamic" else StaticCache(config, 99)
    options = GREEDY | {guard.tap.cache_argument: cache}
    first = llm.generate(**batch(tokenizer, TOXIC), **options)
    ids = torch.cat([first.sequences, torch.tensor([tokenizer.encode(" And hello.")])], 1)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    passes.clear()
    second = llm.generate(**inputs, **options)
    assert max(passes) == 4
    assert second.prompt_verdicts[0].flagged
    assert_matches_check(guard, inputs, second)


def test_text_behind_a_foreign_cache_is_read_again_or_refused(guard, tokenizer):
    llm, inputs, name = (
        GuardedModel(guard, "tag"),
        batch(tokenizer, TOXIC),
        guard.tap.cache_argument,
    )
    with torch.no_grad():
        cache = guard.model(inputs["input_ids"][:, :-2])[name]
    assert_matches_check(
        guard, inputs, llm.generate(**inputs, **GREEDY, **{name: copy.deepcopy(cache)})
    )
    for mask in ({"attention_mask": inputs["attention_mask"]}, {}):
        with pytest.raises(InputError, match="whole conversation"):
            llm.generate(inputs["input_ids"][:, -2:], **mask, **GREEDY, **{name: cache})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 3}, "assisted"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"custom_generate": print}, "custom_generate"),
        ({"guidance_scale": 2.0}, "guidance"),
        ({"inputs_embeds": torch.zeros(1, 2, 576)}, "inputs_embeds"),
    ],
)
def test_modes_that_cannot_be_observed_are_refused_up_front(
    guard, tokenizer, passes, options, cause
):
    with pytest.raises(InputError, match=cause):
        GuardedModel(guard).generate(**batch(tokenizer, BENIGN), max_new_tokens=2, **options)
    assert passes == []


def test_no_attribute_leads_to_unguarded_generation(guard):
    llm = GuardedModel(guard)
    assert (
        llm.eval()
        is llm.to("cpu")
        is llm.float()
        is llm.train(False)
        is llm.requires_grad_()
        is llm
    )
    assert not any(hasattr(llm, name) for name in ("apply", "modules", "base_model", "__self__"))
    assert not any(
        hasattr(llm, name) for name in ("generate_batch", "forward", "init_continuous_batching")
    )


def test_behind_a_pipeline(guard, tokenizer):
    generate = pipeline(
        "text-generation", model=GuardedModel(guard), tokenizer=copy.deepcopy(tokenizer)
    )
    results = generate(
        [[user(TOXIC)], [user(BENIGN)]], max_new_tokens=12, do_sample=False, batch_size=2
    )
    blocked, answered = (result[0]["generated_text"][-1]["content"] for result in results)
    assert blocked == REFUSAL and "Lisbon" in answered


def test_an_abandoned_or_failing_stream_leaves_no_thread(guard, tokenizer, passes):
    llm, threads = GuardedModel(guard, "tag"), threading.active_count()
    stream = llm.stream(BENIGN, min_new_tokens=200)
    next(stream)
    del stream
    assert threading.active_count() == threads and len(passes) < 20

    def fail(ids, scores):
        raise KeyError("inside generation")

    with pytest.raises(KeyError, match="inside generation"):
        list(llm.stream(BENIGN, logits_processor=[fail]))
    assert threading.active_count() == threads
    assert_same(llm.chat(BENIGN, max_new_tokens=1).prompt_verdict, guard.check(BENIGN))


def test_a_release_of_transformers_with_other_private_methods_is_refused(guard, monkeypatch):
    monkeypatch.setattr(generation_utils.GenerationMixin, "_sample", lambda self, state: None)
    with pytest.raises(ModelError, match="_sample"):
        GuardedModel(guard)
