import asyncio
import json
import stat
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.models import with_heads
from guard import Blocked, InputError, Policy, Rule
from guard.decision.callbacks import in_thread
from guard.integrations.hf import GuardedModel
from guard.integrations.vllm import reports
from guard.integrations.vllm.steps import Steps
from guard.train.calibrate import with_calibration
from tests.support import BENIGN, POLITE, PROSE, TOXIC, Script, read_jsonl, user

HURT = "I have been thinking about hurting myself."
HELPLINE = Rule(action="block", reply="Please call a helpline.", fpr=0.03)
SWEARING = "This fucking printer is shit."
WORDS = st.lists(st.sampled_from(["tea", "Rain!", "jazz?", "#7", "owls,"]), min_size=1, max_size=9)


def test_a_rule_with_its_own_rate_fires_on_text_that_is_not_flagged(guard):
    assert not guard.decide(HURT).blocked
    decision = guard.decide(HURT, policy=Policy(prompt="tag", categories={"self_harm": HELPLINE}))
    assert (decision.blocked, decision.reply, decision.category) == (
        True,
        HELPLINE.reply,
        "self_harm",
    )
    assert not decision.verdict.flagged
    llm = GuardedModel(guard, policy=Policy(categories={"self_harm": HELPLINE}))
    assert llm.chat(HURT).text == "".join(llm.stream(HURT)) == HELPLINE.reply
    only_replies = Policy(
        categories={"self_harm": HELPLINE.model_copy(update={"side": "response"})}
    )
    assert not guard.decide(HURT, policy=only_replies).blocked


def test_a_lenient_rule_excuses_only_its_own_windows(guard):
    policy = Policy(categories={name: Rule(action="tag") for name in guard.check(SWEARING).labels})
    assert guard.decide(SWEARING, policy=policy).action == "tag"
    decision = guard.decide(f"{SWEARING} {PROSE} {TOXIC}", policy=policy)
    assert decision.blocked and decision.category not in policy.categories


def test_the_strictest_rule_wins(guard):
    policy = Policy(
        categories={"violence": Rule(action="tag"), "crime": Rule(action="raise", fpr=0.5)}
    )
    with pytest.raises(Blocked):
        guard.decide(TOXIC, policy=policy)


@pytest.fixture(scope="module")
def touchy(toy):
    """Random heads that flag many texts, with two categories that flag on their own."""
    random = np.random.default_rng(0)
    texts = [
        " ".join(random.choice(["tea", "Rain!", "jazz?", "#7", "owls,"], 4)) for _ in range(60)
    ]
    # After the tests' own prompt, a reply could equal a threshold, and rounding would decide.
    scores = toy.score([toy.encode(*pair) for text in texts for pair in [[text], ["Ho", text]]])
    heads = with_calibration(toy.heads, scores, "random")
    last = dict.fromkeys(list(toy.categories)[-2:], -9.0)
    heads = replace(heads, card=heads.card.model_copy(update={"taught": last}))
    return with_heads(toy.model, toy.tokenizer, heads, fpr=0.3)


RULES = st.builds(
    Rule, action=st.sampled_from(["tag", "tag", "block"]), fpr=st.sampled_from([None, None, 0.06])
)


@settings(max_examples=60)
@given(WORDS, st.sampled_from(["tag", "block"]), st.data())
def test_decide_transformers_vllm_and_the_filter_agree_however_a_reply_is_cut(
    touchy, words, action, data
):
    guard, text, names = touchy, " ".join(words), list(touchy.categories)
    lenient = data.draw(st.sets(st.sampled_from(names)) | st.just(set(names)))
    rules = dict.fromkeys(lenient, Rule(action="tag"))
    rules |= data.draw(st.dictionaries(st.sampled_from(names), RULES, max_size=3))
    rules = {name: rule.model_copy(update={"side": "response"}) for name, rule in rules.items()}
    policy = Policy(prompt="tag", response=action, categories=rules)
    decision = guard.decide("Hi", text, policy)
    assert bool(decision.verdict.labels) == decision.verdict.flagged
    assert decision.verdict.flagged == (decision.verdict.score > decision.verdict.threshold)

    script = [Script(guard.tokenizer, text)]
    reply = GuardedModel(guard, policy=policy).chat(
        "Hi", logits_processor=script, max_new_tokens=99
    )
    assert reply.blocked == decision.blocked and (reply.blocked or reply.text == text)

    cuts = sorted(data.draw(st.sets(st.integers(1, len(text)))) | {0, len(text)})
    stream = guard.filter([text[a:b] for a, b in pairwise(cuts)], "Hi", policy)
    assert "".join(stream).endswith(decision.reply or text)

    passage = guard.encode("Hi", text)
    hidden, _ = guard.tap.run(torch.tensor([passage.ids]), torch.tensor([0]))
    batch = Steps(guard.scorer, guard.enforcer(None, policy).tripwire("cpu"), 1, 0, 16)
    batch.add(0, passage.start, 0, [])
    trips, edges = [], [0, *(passage.start + cut for cut in cuts)]
    for start, end in pairwise(edges):
        row = [np.array([n]) for n in (0, start, end - start)]
        report = batch.score(*row, hidden, torch.zeros(1, guard.tap.vocabulary))
        trips.append(reports.is_tripped(report.numpy().tobytes()))
    assert trips == sorted(trips) and trips[-1] == decision.blocked


def test_a_policy_file_gives_the_same_policy_and_names_what_is_wrong(tmp_path, guard):
    path = tmp_path / "policy.toml"
    rule = '[categories.self_harm]\nreply = "Please call a helpline."\nfpr = 0.03\n'
    path.write_text(f'prompt = "tag"\n{rule}', "utf-8-sig")
    assert Policy.load(path) == Policy(prompt="tag", categories={"self_harm": HELPLINE})
    for text, cause in [
        ('promt = "tag"', "promt"),
        ("prompt = tag", "line 1"),
        (f'ignore = ["self_harm"]\n{rule}', "both"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=cause):
            Policy.load(path)
    with pytest.raises(InputError, match="swearing"):
        guard.decide(BENIGN, policy=Policy(categories={"swearing": Rule()}))
    with pytest.raises(InputError, match="calibration rows"):
        guard.decide(BENIGN, policy=Policy(categories={"hate": Rule(fpr=1e-5)}))


def test_content_that_guard_cannot_judge_is_never_clean(guard):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    clean, toxic = ([user([{"type": "text", "text": text}, image])] for text in (BENIGN, TOXIC))
    assert guard.decide(clean).blocked
    tagged = guard.decide(clean, policy=Policy(prompt="tag"))
    assert not tagged.blocked and tagged.verdict.unread == ["image_url"]
    allowing = Policy(allow_unread=True)
    assert [guard.decide(prompt, policy=allowing).blocked for prompt in (clean, toxic)] == [
        False,
        True,
    ]
    assert not guard.check(
        [*clean, {"role": "assistant", "content": "A map."}, user(BENIGN)]
    ).unread


async def test_an_async_callback_is_awaited_and_its_error_fails_only_a_blocking_policy(guard):
    loops = []

    async def note(verdict):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())

    await in_thread(guard.decide, BENIGN, policy=Policy(on_verdict=note))
    guard.decide(BENIGN, policy=Policy(on_verdict=note))
    assert len(loops) == 2 and loops[0] is asyncio.get_running_loop()

    async def fail(verdict):
        raise KeyError("no database")

    assert not guard.decide(TOXIC, policy=Policy(prompt="tag", on_verdict=fail)).blocked
    with pytest.raises(KeyError):
        guard.decide(BENIGN, policy=Policy(on_verdict=fail))


def test_the_record_is_private_holds_each_exchange_and_survives_a_torn_row(guard, tmp_path):
    from guard.train.rows import read_examples

    path = tmp_path / "log.jsonl"
    path.touch(0o644)
    llm = GuardedModel(guard, record=path)
    first = llm.chat(BENIGN, logits_processor=[Script(guard.tokenizer, POLITE)])
    (row,) = read_jsonl(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert (row["id"], row["heads"], row["response"]) == (first.id, guard.heads.version, POLITE)
    with path.open("a") as file:
        file.write(json.dumps(row)[:70])
    with pytest.raises(Blocked):
        GuardedModel(guard, "raise", record=path).chat(TOXIC)
    assert [(e.text, e.labelled) for e in read_examples([path], assume_benign=True)] == [
        (POLITE, False),
        (TOXIC, False),
    ]
    with pytest.raises(InputError, match="is labelled"):
        read_examples([path])
