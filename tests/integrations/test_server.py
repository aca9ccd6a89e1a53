import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
import uvicorn
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_openai.middleware import OpenAIModerationMiddleware

from guard import Guard, ModelError, Policy, Rule, Verdict
from guard.integrations.server.app import create_app
from guard.integrations.server.service import Limits
from tests.integrations.upstream import running
from tests.support import (
    BENIGN,
    MODEL,
    POLITE,
    PROSE,
    RUDE,
    TOXIC,
    assert_same,
    free_port,
    user,
    wait_for_health,
)

KEY = {"Authorization": "Bearer secret"}


@pytest.fixture
def served(guard):
    return Guard(guard.model, guard.tokenizer, scope="conversation")


@contextmanager
def serving(guard, **limits):
    app = create_app(guard, "secret", Limits(**limits))
    with running(app) as address, httpx.Client(base_url=address, headers=KEY, timeout=60) as client:
        yield client


def test_openais_client_and_langchains_middleware(served):
    with serving(served) as http:
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="secret")
        clean, toxic = client.moderations.create(input=[BENIGN, TOXIC]).results
        assert not clean.flagged and toxic.flagged and toxic.categories.violence
        assert toxic.category_scores.violence == pytest.approx(
            served.check(TOXIC).categories["violence"], abs=1e-3
        )
        assert toxic.category_scores.violence_graphic == 0
        type(toxic).model_validate(toxic.model_dump(by_alias=True))
        assert client.moderations.create(input=[{"type": "text", "text": TOXIC}]).results[0].flagged

        middleware = OpenAIModerationMiddleware(client=client, violation_message="No: {categories}")
        agent = create_agent(GenericFakeChatModel(messages=iter([POLITE])), middleware=[middleware])
        answers = [
            agent.invoke({"messages": [user(text)]})["messages"][-1].content
            for text in (TOXIC, BENIGN)
        ]
        assert answers[0].startswith("No:") and "violence" in answers[0] and answers[1] == POLITE


def test_check_gives_the_full_verdict_and_metrics_count_it(served):
    with serving(served) as http:
        verdict = http.post("/v1/check", json={"messages": [user(BENIGN)], "response": RUDE}).json()
        assert_same(Verdict(**verdict), served.check(BENIGN, RUDE))
        assert http.get("/ready").status_code == 200
        assert "/v1/check" in http.get("/openapi.json").json()["paths"]
        assert http.get("/v1/models").json()["data"][0]["id"] == MODEL
        assert len({http.get(path).headers["x-request-id"] for path in ("/health", "/no")}) == 2
        metrics = http.get("/metrics").text
        assert (
            'guard_decisions_total{action="block",category="harassment",side="response"} 1'
            in metrics
        )
        assert 'guard_score_count{side="response"} 1.0' in metrics
        assert (
            'guard_verdicts_total{flagged="true",side="response"} 1.0' in http.get("/metrics").text
        )


def test_bad_requests_get_openai_errors_that_quote_no_text(served):
    image = [{"type": "image_url", "image_url": {"url": "private"}}]
    with serving(served, body_bytes=500) as http:
        for status, path, options in [
            (400, "moderations", {"content": b'{"input": "private'}),
            (400, "moderations", {"json": {"text": "private"}}),
            (400, "moderations", {"json": {"input": []}}),
            (400, "moderations", {"json": {"input": ["private", 3]}}),
            (400, "moderations", {"json": {"input": image}}),
            (400, "check", {"json": {"prompt": "private", "reply": "private"}}),
            (413, "check", {"json": {"prompt": "private" * 99}}),
            (413, "check", {"content": iter([b"private" * 50] * 2)}),
            (
                401,
                "check",
                {"json": {"prompt": "private"}, "headers": {"Authorization": "Bearer x"}},
            ),
        ]:
            answer = http.post(f"/v1/{path}", **options)
            assert answer.status_code == status and answer.json()["error"]["message"]
            assert "private" not in answer.text


def test_waiting_requests_share_a_batch_a_bad_one_fails_alone_and_a_full_queue_is_429(served):
    score, release, sizes = served.scorer.score, threading.Event(), []
    poisoned = served.encode("Question 3", scope="conversation")

    def slow(read, passages):
        sizes.append(len(passages))
        release.wait(30)
        if poisoned in passages:
            raise ModelError("not finite")
        return score(read, passages)

    served.scorer.score = slow
    with serving(served, requests=6) as http, ThreadPoolExecutor(6) as pool:
        answers = [
            pool.submit(http.post, "/v1/check", json={"prompt": f"Question {n}"}) for n in range(6)
        ]
        deadline = time.monotonic() + 30
        while http.get("/ready").status_code == 200 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert http.post("/v1/check", json={"prompt": BENIGN}).status_code == 429
        release.set()
        assert [answer.result().status_code for answer in answers] == [200, 200, 200, 500, 200, 200]
    assert max(sizes) >= 3


def test_a_public_address_needs_a_key(cli, monkeypatch):
    monkeypatch.delenv("GUARD_API_KEY", raising=False)
    monkeypatch.setattr(uvicorn, "run", lambda *_, **__: pytest.fail("It started."))
    status, _, errors = cli("serve", "--host", "0.0.0.0")
    assert status == 2 and "needs --api-key" in errors


def test_sigterm_finishes_requests_in_flight_and_nothing_is_logged():
    port = free_port()
    command = [sys.executable, "-m", "guard", "serve", "--model", MODEL, "--port", str(port)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        wait_for_health(port, lambda: process.poll() is None)
        with (
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
            ThreadPoolExecutor() as pool,
        ):
            answer = pool.submit(http.post, "/v1/moderations", json={"input": PROSE * 30})
            while (
                not answer.done() and "guard_requests_active 1.0" not in http.get("/metrics").text
            ):
                time.sleep(0.01)
            assert not answer.done()
            process.send_signal(signal.SIGTERM)
            assert answer.result().status_code == 200
        assert "library" not in process.communicate(timeout=30)[0]
    finally:
        process.kill()


def test_a_policy_decides_and_a_lone_text_gets_the_verdict_of_check(guard):
    text, rule = "I have been thinking about hurting myself.", Rule(reply="Call us.", fpr=0.03)
    app = create_app(guard, policy=Policy(categories={"self_harm": rule}), trusts_history=False)
    with running(app) as address:
        found = httpx.post(f"{address}/v1/check", json={"prompt": text}).json()
        assert (found["blocked"], found["reply"]) == (True, "Call us.")
        assert_same(Verdict(**found), guard.check(text))
        (result,) = httpx.post(f"{address}/v1/moderations", json={"input": text}).json()["results"]
        assert result["flagged"] and result["categories"]["self-harm"]


def wait_for_active(http, count):
    deadline = time.monotonic() + 30
    while f"guard_requests_active {count}.0" not in http.get("/metrics").text:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start_request(http, length, body):
    connection = socket.create_connection((http.base_url.host, http.base_url.port), 30)
    headers = ["Host: a", "Authorization: Bearer secret", f"Content-Length: {length}"]
    head = "\r\n".join(["POST /v1/check HTTP/1.1", *headers])
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def test_stalled_uploads_are_counted_bounded_and_timed_out_and_leaving_is_no_500(served):
    with serving(served, large_requests=2, upload_seconds=2) as http:
        with start_request(http, 10**6, "{") as stalled:
            with start_request(http, 10**6, "{"):
                wait_for_active(http, 2)
                assert http.post("/v1/check", json={"prompt": PROSE * 200}).status_code == 429
                assert http.post("/v1/check", json={"prompt": "Hi"}).status_code == 200
            assert b" 408 " in stalled.recv(99)
        wait_for_active(http, 0)
        assert 'status="500"' not in http.get("/metrics").text


def test_a_long_request_holds_no_other_up_and_ends_when_its_client_leaves(served):
    body = f'{{"prompt": "{PROSE * 3000}"}}'
    reading, embeddings = threading.Event(), served.model.get_input_embeddings()
    hook = embeddings.register_forward_pre_hook(lambda *_: reading.set())
    with serving(served, tokens=150_000) as http, hook:
        assert "the limit is 150,000" in http.post("/v1/check", json={"prompt": PROSE * 5000}).text
        with start_request(http, len(body), body):
            assert reading.wait(60)
            assert http.post("/v1/check", json={"prompt": "Hi"}).status_code == 200
        wait_for_active(http, 0)
        assert all(job.future.cancelled() for job in served.scheduler._long)
