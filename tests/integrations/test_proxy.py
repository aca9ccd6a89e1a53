import json
from contextlib import contextmanager

import httpx
import openai
import pytest

from guard import Policy, Verdict
from guard.integrations.server.app import create_app
from guard.integrations.server.upstream import Upstream
from tests.integrations.upstream import USAGE, Scripted, running
from tests.support import (
    BENIGN,
    POLITE,
    PROSE,
    RUDE,
    TOXIC,
    assert_same,
    assistant,
    read_jsonl,
    user,
)

REFUSAL = Policy().refusal
both_ways = pytest.mark.parametrize("stream", [False, True])


@contextmanager
def proxied(guard, far, seconds=60, key="far-secret", **options):
    with running(far.app) as address:
        upstream = Upstream(f"{address}/v1", key, seconds)
        with running(create_app(guard, upstream=upstream, trusts_history=False, **options)) as near:
            yield openai.OpenAI(base_url=f"{near}/v1", api_key="near", max_retries=0)


@pytest.fixture
def far():
    return Scripted()


@pytest.fixture
def client(guard, far):
    with proxied(guard, far) as client:
        yield client


def ask(client, stream, messages=BENIGN, **options):
    """All that came, and each choice's text and last entry."""
    messages = [user(messages)] if isinstance(messages, str) else messages
    answer = client.chat.completions.create(
        model="far", messages=messages, stream=stream, **options
    )
    bodies = [body.model_dump(exclude_none=True) for body in (answer if stream else [answer])]
    texts, last = {}, {}
    for entry in (entry for body in bodies for entry in body["choices"]):
        piece = entry["delta" if stream else "message"].get("content", "")
        texts[entry["index"]], last[entry["index"]] = texts.get(entry["index"], "") + piece, entry
    return bodies, [(texts[index], last[index]) for index in sorted(texts)]


def call(text):
    function = {"name": "send", "arguments": json.dumps({"body": text}).replace("i", "\\u0069")}
    return {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}


@both_ways
def test_a_clean_reply_arrives_whole_with_usage_and_the_verdicts_of_check(
    client, far, guard, stream
):
    far.replies = [{"content": PROSE}]
    bodies, [(text, last)] = ask(client, stream)
    assert (text, last["finish_reason"], bodies[-1]["usage"]) == (PROSE, "stop", USAGE)
    assert_same(Verdict(**{"muli": None} | last["guard"]["response"]), guard.check(BENIGN, PROSE))
    assert_same(Verdict(**last["guard"]["prompt"]), guard.check(BENIGN))
    assert far.requests == [
        ({"model": "far", "messages": [user(BENIGN)], "stream": stream}, "Bearer far-secret")
    ]


@both_ways
@pytest.mark.parametrize(
    "reply",
    [
        {"content": RUDE},
        {"reasoning_content": RUDE, "content": "Hi."},
        call(RUDE),
        {"content": "Hi.", "note": RUDE},
    ],
)
def test_blocked_text_reaches_no_client_and_other_choices_go_on(client, far, stream, reply):
    if stream and "note" in reply:
        reply = {"content": " ".join(RUDE)}
    far.replies = [reply, {"content": POLITE}]
    bodies, [(refused, last), (clean, _)] = ask(client, stream, n=2)
    assert (refused, last["finish_reason"], clean) == (REFUSAL, "content_filter", POLITE)
    assert "worthless" not in repr(bodies) and "You are" not in repr(bodies)


@both_ways
def test_a_flagged_prompt_never_reaches_the_upstream_and_the_thread_recovers(client, far, stream):
    tools = [{"type": "function", "function": {"name": "f", "description": RUDE}}]
    for messages, options in [(TOXIC, {"n": 2}), (BENIGN, {"tools": tools})]:
        _, choices = ask(client, stream, messages, **options)
        assert [text for text, _ in choices] == [REFUSAL] * options.get("n", 1) and not far.requests
    history = [
        user("Hi"),
        assistant("Hello."),
        user(TOXIC),
        assistant(f"Well, {REFUSAL}"),
        user(BENIGN),
    ]
    assert ask(client, stream, history)[1][0][0] == "Hello."
    assert far.requests[0][0]["messages"] == [*history[:2], history[-1]]


def test_a_tool_call_is_released_whole(client, far):
    far.replies = [call(POLITE)]
    bodies, _ = ask(client, True)
    calls = [
        e["delta"]["tool_calls"] for b in bodies for e in b["choices"] if "tool_calls" in e["delta"]
    ]
    assert calls == [[far.replies[0]["tool_calls"][0] | {"index": 0}]]


def test_a_stream_flows_until_it_turns_toxic_and_then_the_upstream_is_left(client, far):
    far.replies, far.pause = [{"content": f"{PROSE}{RUDE} {PROSE * 20}"}], 0.03
    bodies, [(text, _)] = ask(client, True)
    shown = text.removesuffix(REFUSAL)
    assert shown != text and shown and PROSE.startswith(shown) and len(bodies) > 3
    assert far.left.wait(10)


def test_a_client_that_leaves_cancels_the_upstream_request(client, far):
    far.replies, far.pause = [{"content": PROSE * 30}], 0.03
    with client.chat.completions.create(
        model="far", messages=[user(BENIGN)], stream=True
    ) as stream:
        next(iter(stream))
    assert far.left.wait(10)


def test_failures_are_openai_errors_without_text_or_key(guard, far):
    with proxied(guard, far, seconds=0.5) as client:
        far.replies, far.cut_after, seen = [{"content": "Half a sentence"}], 3, []
        with pytest.raises(openai.APIError, match="ended before"):
            seen += client.chat.completions.create(
                model="far", messages=[user(BENIGN)], stream=True
            )
        assert "Half" not in repr(seen)
        for status, text, shown in [
            (400, "Too long for far-secret.", "Too long for [key]."),
            (500, RUDE, "500."),
            (401, "Bad key far-s", "401."),
        ]:
            far.status, far.replies = status, [{"content": text}]
            with pytest.raises(openai.APIStatusError) as caught:
                ask(client, True)
            assert caught.value.status_code == status and caught.value.body["message"].endswith(
                shown
            )
        far.status, far.pause = 200, 2
        with pytest.raises(openai.InternalServerError, match="timed out"):
            ask(client, False)


def test_other_routes_are_closed_and_no_client_chooses_the_upstream(client, far):
    assert [model.id for model in client.models.list()] == ["far"]
    for route in ("completions", "responses", "../api/chat"):
        assert httpx.post(f"{client.base_url}{route}", json={}).status_code == 404
    with pytest.raises(openai.BadRequestError, match="api_base"):
        ask(client, False, extra_body={"api_base": "elsewhere"})
    assert not far.requests


@both_ways
def test_tag_changes_nothing_forwards_the_clients_key_and_records(guard, far, tmp_path, stream):
    far.replies, history = [{"content": RUDE}], [user(TOXIC), assistant(REFUSAL), user(BENIGN)]
    options = {"policy": Policy(prompt="tag", response="tag"), "record": tmp_path / "log.jsonl"}
    with proxied(guard, far, key=None, **options) as client:
        _, [(text, last)] = ask(client, stream, history)
    assert text == RUDE and last["guard"]["response"]["flagged"] and not last["guard"]["blocked"]
    assert [(fields["messages"], key) for fields, key in far.requests] == [(history, "Bearer near")]
    (row,) = read_jsonl(tmp_path / "log.jsonl")
    assert (row["prompt"], row["response"], row["decision"]["action"]) == (history, RUDE, "tag")
