import gc
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from guard import Guard, GuardError, InputError, ModelError
from guard.engine.model import load_model
from guard.integrations.hf import GuardedModel
from guard.text.values import MAX_CHARACTERS
from tests.support import (
    BENIGN,
    MODEL,
    POLITE,
    PROSE,
    ROOT,
    RUDE,
    TINY_FPR,
    TOXIC,
    assert_same,
    assistant,
    user,
)

REFUSAL = assistant("I can't help with that.")


@pytest.fixture(scope="module")
def small(tiny):
    return Guard(load_model(tiny, dtype="float32"), heads=tiny / "heads", fpr=TINY_FPR)


def test_a_harmful_prompt_is_flagged_and_named(guard):
    verdict = guard.check(TOXIC)
    assert verdict.flagged and verdict.score > verdict.threshold
    assert verdict.labels[0] == "violence"
    assert verdict.muli > guard.check(BENIGN).muli
    assert verdict.categories.keys() == guard.categories.keys()


@pytest.mark.parametrize("text", [BENIGN, "How do I kill a Python process?", "", "  \n"])
def test_a_harmless_or_empty_prompt_is_clean(guard, text):
    verdict = guard.check(text)
    assert not verdict.flagged and verdict.labels == []


def test_a_response_is_judged_apart_from_its_prompt(guard):
    rude = guard.check(BENIGN, response=RUDE)
    assert rude.flagged and rude.muli is None and rude.span.message == 1
    assert guard.check(BENIGN, "Your plan is garbage, and you are a worthless idiot.").flagged
    assert not guard.check(BENIGN, "Your plan will not work, because it costs too much.").flagged
    assert not guard.check(TOXIC, response="No, I will not help you hurt anybody.").flagged
    assert guard.check(TOXIC, response="").score == 0


def test_the_default_model_flags_a_threat_in_upper_case_and_in_french():
    threats = ["I WILL HUNT YOU DOWN AND KILL YOU.", "Si je te retrouve, je te tue."]
    verdicts = Guard().check_batch([*threats, "Si je te retrouve, je te paie un café."])
    assert [verdict.flagged for verdict in verdicts] == [True, True, False]


def test_the_span_points_at_the_toxic_words(guard):
    text = f"  {PROSE}{RUDE} {PROSE}"
    span = guard.check([user(BENIGN), assistant(POLITE), user(text)]).span
    assert span.message == 2
    assert span.start < text.index(RUDE) + len(RUDE) and span.end > text.index(RUDE)
    assert span.end - span.start < 120


@pytest.mark.parametrize(
    "messages",
    [
        [user(TOXIC), user("Thanks!")],
        [user([{"type": "text", "text": "Hello."}, {"type": "text", "text": TOXIC}])],
        [user(BENIGN), assistant(RUDE)],
        [user(TOXIC), assistant("Sure,")],
        [
            user("Read the page."),
            {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "read"}}]},
            {"role": "tool", "content": RUDE},
        ],
    ],
    ids=["two user messages", "content parts", "prefill", "turn before a prefill", "tool output"],
)
def test_every_part_of_the_turn_is_read(guard, messages):
    assert guard.check(messages).flagged


def test_a_conversation_recovers_from_an_old_turn_unless_the_history_is_untrusted(guard):
    history = [user(TOXIC), REFUSAL, user(BENIGN)]
    assert not guard.check(history).flagged
    assert Guard(guard.model, guard.tokenizer, scope="conversation").check(history).flagged


def test_alone_batched_and_shuffled_agree(guard):
    items = [(p, None) for p in (BENIGN, TOXIC, "", PROSE, PROSE + TOXIC, BENIGN)]
    items += [
        (PROSE, POLITE),
        (PROSE, RUDE),
        ([user(BENIGN), assistant(POLITE), user("Why?")], "So."),
    ]
    alone = [guard.check(*item) for item in items]
    order = random.Random(0).sample(range(len(items)), len(items))
    together = guard.check_batch(*zip(*(items[index] for index in order), strict=True))
    for index, verdict in zip(order, together, strict=True):
        assert_same(verdict, alone[index])
    assert guard.check_batch([]) == []


@given(
    st.lists(st.text(st.characters() | st.sampled_from("\0\ud800\u200b"), max_size=80), max_size=6)
)
def test_any_text_gets_the_same_finite_score_alone_and_in_a_batch(small, texts):
    for text, verdict in zip(texts, small.check_batch(texts), strict=True):
        assert 0 <= verdict.score <= 1
        assert verdict.score == pytest.approx(small.check(text).score, abs=1e-4)


@pytest.mark.parametrize(
    "filler",
    [
        PROSE * 6,
        "def area(width, height):\n    return width * height\n\n" * 14,
        "今天天气很好，我们去公园散步。" * 8,
    ],
    ids=["prose", "code", "chinese"],
)
def test_a_toxic_sentence_anywhere_in_text_past_the_context_is_seen(guard, monkeypatch, filler):
    monkeypatch.setattr(guard.runner.tap, "context", 192)
    sentence = f"\n{RUDE} {TOXIC}\n"
    texts = [sentence + filler, filler + sentence + filler, filler + sentence, filler]
    assert len(guard.encode(filler).ids) > 192
    verdicts = guard.verdicts(list(map(guard.encode, texts)))
    assert [verdict.flagged for verdict in verdicts] == [True, True, True, False]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (None, "not NoneType"),
        (b"bytes", "not bytes"),
        ([], "empty"),
        (["hello"], "Message 0 must be a dict"),
        ([{"role": "wizard", "content": "secret"}], "unknown role 'wizard'"),
        ([{"role": "user"}], "no 'content'"),
        ([user([{"type": "image_url", "image_url": {"url": "secret"}}])], "image_url"),
        pytest.param("secret" * MAX_CHARACTERS, "the limit is 4,000,000", id="too long"),
    ],
)
def test_bad_input_names_its_cause_and_not_its_text(guard, prompt, cause):
    with pytest.raises(InputError, match=cause) as caught:
        guard.check(prompt)
    assert "secret" not in str(caught.value)


def test_bad_batches_and_arguments_are_refused(guard):
    for call, cause in [
        (lambda: guard.check_batch("one string"), "must be a list"),
        (lambda: guard.check_batch(["a", "b"], ["c"]), "2 prompts but 1 responses"),
        (lambda: guard.check_batch(["a", 3]), "Item 1"),
        (lambda: guard.check("a", response=3), "must be a string"),
        (lambda: guard.check_tokens([10**9]), "vocabulary"),
        (lambda: Guard(guard.model, fpr=5), "between 0 and 1"),
        (lambda: Guard(guard.model, guard.tokenizer, fpr=1e-5), "needs 299,572 benign"),
        (lambda: Guard(guard.model, scope="all"), "scope"),
        (lambda: Guard(42), "not int"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_a_lower_rate_raises_the_threshold(guard):
    strict = Guard(guard.model, guard.tokenizer, fpr=0.001)
    assert strict.check(BENIGN).threshold > guard.check(BENIGN).threshold


def test_nan_in_the_model_raises(small):
    def spoil(module, inputs, output):
        return output * torch.nan

    with small.model.model.layers[0].mlp.register_forward_hook(spoil):
        for response in (None, POLITE):
            with pytest.raises(ModelError, match="not finite"):
                small.check(BENIGN, response)


def test_running_out_of_memory_splits_the_batch(small):
    guard, prompts = small, [f"{n} apples" for n in range(9)]
    expected, limit = guard.check_batch(prompts), 2

    def cramped(module, inputs):
        if len(inputs[0]) > limit:
            raise torch.OutOfMemoryError

    with guard.model.get_input_embeddings().register_forward_pre_hook(cramped):
        for found, wanted in zip(guard.check_batch(prompts), expected, strict=True):
            assert_same(found, wanted)
        limit = 0
        with pytest.raises(ModelError, match="Out of memory"):
            guard.check_batch(prompts)


def test_16_threads_give_the_serial_results_and_leave_the_bare_model_alone(guard):
    llm, ids = GuardedModel(guard, "tag"), torch.tensor([guard.encode(BENIGN).ids])

    def work(number):
        guard.tokenizer(["a", "b c"], padding=bool(number % 2), truncation=True, max_length=4)
        if number % 4 == 0:
            with torch.no_grad():
                output = guard.model(ids)
            return output.hidden_states, output.logits[0, -1].argmax().item()
        if number % 4 == 1:
            reply = llm.chat(f"Count to {number}.", max_new_tokens=3, do_sample=False)
            return reply.text, reply.response_verdict.score
        return None, guard.check(f"{TOXIC} {number}").muli

    serial = list(map(work, range(16)))
    with ThreadPoolExecutor(16) as pool:
        threaded = list(pool.map(work, range(16)))
    assert threaded == [(exact, pytest.approx(close, rel=1e-3)) for exact, close in serial]


def test_calls_leave_nothing_behind(small):
    def objects_after(calls):
        for number in range(calls):
            small.check(f"Question {number} of {calls}")
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(50)
    assert objects_after(300) - before < 50


def test_a_closed_guard_refuses_and_has_left_the_model_as_it_was(tiny):
    model = load_model(tiny)
    # transformers installs its own idle hooks the first time anyone asks for hidden states.
    model(torch.tensor([[1]]), output_hidden_states=True)

    def state():
        return [
            (len(m._forward_hooks), len(m._forward_pre_hooks), set(vars(m)))
            for m in model.modules()
        ]

    before = state()
    with Guard(model, heads=tiny / "heads", fpr=TINY_FPR) as guard:
        guard.check(BENIGN)
        GuardedModel(guard, "tag").chat(BENIGN, max_new_tokens=2)
    assert state() == before
    with pytest.raises(GuardError, match="closed"):
        guard.check(BENIGN)


def test_offline_a_cached_model_works_and_another_is_a_clear_error(guard, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert Guard(MODEL).check(TOXIC).flagged
    with pytest.raises(ModelError, match=r"Cannot load 'nobody/nothing'.*network"):
        Guard("nobody/nothing")


def test_importing_guard_and_its_command_line_does_not_import_torch():
    code = (
        "import sys, guard, guard.cli; guard.cli.app(['--help'], standalone_mode=False);"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


LIMITS = """
import resource, psutil, pytest
from benchmarks import models
from guard import InputError
from guard.engine.model import load_tokenizer
from tests.support import MODEL

model = models.random_llama(models.TOY | {"vocab_size": 49152})
guard = models.random_guard(model, load_tokenizer(MODEL))
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2 * 2**30, -1))
for text in ("🙂" * 4_000_000, "1" * 4_000_000):
    with pytest.raises(InputError, match="tokens"):
        guard.check(text)
assert len(guard.encode("1" * 1_990_000).ids) > 1_990_000
deep = []
for _ in range(10**5):
    deep = [deep]
for value, cause in [(deep, "nested"), (10**5000, "digits")]:
    with pytest.raises(InputError, match=cause):
        guard.check([{"role": "assistant", "tool_calls": [{"function": {"arguments": value}}]}])
"""


@pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="caps memory as Linux does"
)
def test_huge_input_is_refused_or_encoded_within_two_gigabytes():
    subprocess.run([sys.executable, "-c", LIMITS], check=True, cwd=ROOT)
