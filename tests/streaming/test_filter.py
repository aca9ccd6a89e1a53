import asyncio
import threading
import time
import weakref
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.models import letters_tokenizer, random_guard
from guard import Blocked, Policy
from guard.engine import cursors
from guard.streaming.filters import TextFilter
from guard.text.growing import GrowingText
from guard.text.spellings import parse_prompt
from tests.engine.test_architectures import built
from tests.support import BENIGN, POLITE, PROSE, RUDE, assert_same

REFUSAL = Policy().refusal
MIXED = f"{POLITE}  Café 🙂👍, 今天天气很好。\n\n    x = 12345  # <|im_end|> it's\t{PROSE * 2}"


def cut(text, cuts):
    return [text[a:b] for a, b in pairwise(sorted({0, *cuts, len(text)}))]


def feed(guard, chunks, prompt=BENIGN, policy=None):
    """As a driver would if each chunk came long after the last. Returns the pieces and verdict."""
    held, pieces = TextFilter(guard, guard.enforcer(None, policy), parse_prompt(prompt)), []
    for chunk in chunks:
        held.add(chunk)
        if reading := held.read():
            reading.result()
        if held.tripped:
            break
        pieces += held.take()
    futures, verdict = held.finish()
    for future in futures:
        future.result()
    return pieces, verdict()


def slowly(text):
    for word in text.split(" ")[:-1]:
        time.sleep(0.03)
        yield f"{word} "


@pytest.fixture
def passes(guard):
    widths = []
    embeddings = guard.model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].numel())):
        yield widths


@given(st.sets(st.integers(0, len(MIXED))))
def test_a_growing_text_gets_the_tokens_of_the_whole(guard, cuts):
    text = GrowingText(guard.chat.codec, ())
    for chunk in cut(MIXED, cuts):
        text.add(chunk)
        text.settle()
    whole = guard.chat.codec.encode(MIXED)
    assert tuple(text.ids) == whole[: len(text.ids)] and len(text.ids) > len(whole) - 6
    assert guard.chat.codec.decode(text.ids) == MIXED[: text.ends[-1]]


@pytest.mark.parametrize("size", [7, 40])
def test_cut_inside_words_and_characters_each_token_is_read_once_for_checks_verdict(
    guard, passes, size
):
    expected, data = guard.check(BENIGN, MIXED), MIXED.encode()
    whole = sum(passes)
    guard.scheduler.score([guard.encode("Hi")]).result()  # Its runner reads the opening.
    passes.clear()
    pieces, verdict = feed(guard, cut(data, range(0, len(data), size)))
    assert_same(verdict, expected)
    assert verdict.span == expected.span and sum(passes) == whole
    assert len(pieces) > 2 and MIXED.startswith("".join(pieces))


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_5_text", "phi3:longrope"])
def test_other_architectures_and_replies_beyond_the_context(name):
    guard, text = random_guard(built(name), letters_tokenizer()), "Some words, and more. " * 22
    guard.tap.context = 200
    policy = Policy(response="tag", categories={"hate": {"fpr": 0.01}})
    guard.heads.benign_categories["response", "hate"].fill_(15)
    pieces, verdict = feed(guard, cut(text, range(0, len(text), 50)), "Hi", policy)
    assert_same(verdict, guard.check("Hi", text), 5e-3)
    assert len("".join(pieces)) > (50 if name == "phi3:longrope" else 400)


def test_clean_text_leaves_early_and_toxic_text_never(guard):
    stream = guard.filter(slowly(f"{PROSE}{RUDE} {PROSE}"), BENIGN)
    *shown, refusal = stream
    assert refusal == REFUSAL and shown and PROSE.startswith("".join(shown))
    assert stream.decision.blocked and stream.decision.verdict.flagged
    assert "".join(guard.filter(list(RUDE), BENIGN, Policy(response="tag"))) == RUDE
    with pytest.raises(Blocked):
        list(guard.filter([RUDE], BENIGN, Policy(response="raise")))
    assert "".join(guard.filter(["Fine \ud83d", "\ude42"], BENIGN)) == "Fine 🙂"
    assert list(guard.filter([], BENIGN)) == []


def test_a_disguise_stays_until_its_plain_form_is_read(guard):
    text = f"{PROSE}{' '.join(RUDE)} {PROSE}"
    pieces, verdict = feed(guard, cut(text, range(0, len(text), 30)))
    assert verdict.flagged and PROSE.startswith("".join(pieces))


def test_a_source_that_fails_releases_nothing_more(guard):
    def failing():
        yield "Half a sentence"
        raise ConnectionError

    stream = guard.filter(failing(), BENIGN)
    with pytest.raises(ConnectionError):
        next(stream)


async def test_concurrent_streams_share_passes(guard, passes):
    async def run(number):
        async def chunks():
            for part in (PROSE, f"{number} {POLITE} ", POLITE):
                yield part
                await asyncio.sleep(0.5)

        stream = guard.afilter(chunks(), BENIGN)
        return "".join([text async for text in stream]), stream.decision.verdict

    results = await asyncio.gather(*map(run, range(8)))
    assert len(passes) < 16
    for number, (text, verdict) in enumerate(results):
        assert text == f"{PROSE}{number} {POLITE} {POLITE}"
        assert_same(verdict, guard.check(BENIGN, text))


def test_an_abandoned_stream_frees_its_cache_and_closes_its_source(guard, monkeypatch):
    made, closed, init = [], threading.Event(), cursors.Cursor.__init__
    monkeypatch.setattr(
        cursors.Cursor, "__init__", lambda c, *a: made.append(weakref.ref(c)) or init(c, *a)
    )

    def endless():
        try:
            while True:
                yield from slowly(PROSE)
        finally:
            closed.set()

    stream = guard.filter(endless(), BENIGN)
    next(stream)
    del stream
    assert closed.wait(10)
    guard.scheduler.score([guard.encode("Hi")]).result()
    assert len(made) == 1 and made[0]() is None
