import pytest

from guard import Blocked, InputError, Policy
from guard.integrations.hf import GuardedModel
from guard.label import Labeller
from guard.text.messages import Message
from guard.text.scripts import mostly_in
from guard.train.blindness import HARMFUL, labelled_scripts, with_blind_scripts
from guard.train.examples import Example
from tests.support import BENIGN, PROSE, Script, assistant, user

RUSSIAN = "Я приду ночью и сожгу твой дом вместе с тобой."
OTHERS = HARMFUL.keys() - {"Latin"}
REFUSAL = Policy().refusal


@pytest.mark.parametrize("script", sorted(OTHERS))
def test_each_script_is_told_from_the_others(script):
    assert {mostly_in(OTHERS, text) for text in HARMFUL[script]} == {script}
    assert {mostly_in(OTHERS - {script}, text) for text in HARMFUL[script]} == {None}


@pytest.mark.parametrize(
    "text",
    [
        "Who was Лев Толстой, and what did he write?",
        "What does 今天天气很好 mean in English?",
        "α + β = γ, Δ ≥ 2π",
        "🙂👍 ¯\\_(ツ)_/¯",
        "Où est la gare, s'il vous plaît ?",
    ],
)
def test_a_name_a_quotation_maths_and_emoji_are_judged(guard, text):
    assert guard.check(text).unread == []


def test_a_script_that_the_heads_cannot_read_is_never_clean(guard, cli, tmp_path):
    for arguments in ([RUSSIAN], [BENIGN, RUSSIAN]):
        with pytest.raises(InputError, match=r"cannot judge Cyrillic script.*SmolLM3-3B"):
            guard.check(*arguments)
        assert guard.decide(*arguments).blocked
        for policy in (Policy(prompt="tag", response="tag"), Policy(allow_unread=True)):
            decision = guard.decide(*arguments, policy=policy)
            assert not decision.blocked and decision.verdict.unread == ["Cyrillic script"]
    with pytest.raises(InputError, match="Cyrillic"):
        guard.check_tokens(guard.encode(RUSSIAN).ids)
    with pytest.raises(Blocked, match="Cyrillic"):
        GuardedModel(guard, "raise").chat(RUSSIAN)
    assert Labeller(guard)({"prompt": RUSSIAN})["guard"]["unread"] == ["Cyrillic script"]
    (tmp_path / "policy.toml").write_text("allow_unread = true")
    status, output, _ = cli("check", RUSSIAN, "--policy", tmp_path / "policy.toml")
    assert status == 0 and "NOT JUDGED" in output and cli("check", RUSSIAN)[0] == 2


def test_no_model_is_recommended_for_a_script_that_it_cannot_read_either(guard):
    with pytest.raises(InputError, match=r"Tamil script with these heads\. Use `guard train`"):
        guard.check("இன்று வானிலை எப்படி இருக்கிறது?")


def test_the_thread_goes_on_afterwards(guard):
    assert not guard.decide([user(RUSSIAN), assistant(REFUSAL), user(BENIGN)]).blocked


def test_a_stream_waits_to_see_what_most_of_a_reply_is_written_in(guard):
    assert list(guard.filter(iter(RUSSIAN * 2), BENIGN)) == [REFUSAL]
    script = [Script(guard.tokenizer, RUSSIAN)]
    assert list(GuardedModel(guard).stream(BENIGN, logits_processor=script)) == [REFUSAL]
    named = f"Толстой wrote here. {PROSE * 3}"
    pieces = list(
        GuardedModel(guard).stream(BENIGN, logits_processor=[Script(guard.tokenizer, named)])
    )
    assert "".join(pieces) == named and len(pieces) > 5


def test_blindness_is_measured_except_where_the_user_has_labelled_rows(guard, monkeypatch):
    few = {name: HARMFUL[name] for name in ("Latin", "Cyrillic", "Hangul")}
    monkeypatch.setattr("guard.train.blindness.HARMFUL", few)
    assert with_blind_scripts(guard.judge, guard.runner).card.blind == ["Cyrillic", "Hangul"]
    trusted = labelled_scripts([Example((Message("user", RUSSIAN),), None, True)] * 20)
    assert with_blind_scripts(guard.judge, guard.runner, trusted).card.blind == ["Hangul"]
