import signal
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

from guard import Guard, ModelError, Verdict
from guard.integrations.server.app import Limits, create_app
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
    port = free_port()
    app = create_app(guard, "secret", Limits(**limits))
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="critical"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for_health(port, thread.is_alive)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=KEY, timeout=60) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


def test_openais_client_and_langchains_middleware(served):
    with serving(served) as http:
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="secret")
        clean, toxic = client.moderations.create(input=[BENIGN, TOXIC]).results
        assert not clean.flagged and toxic.flagged and toxic.categories.violence
        assert toxic.category_scores.violence == pytest.approx(
            served.check(TOXIC).categories["violence"], abs=1e-3
        )
        assert toxic.category_scores.violence_graphic is None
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
    judge, release, sizes = served.judge, threading.Event(), []
    poisoned = served.encode("Question 3")

    def slow(passages):
        sizes.append(len(passages))
        release.wait(30)
        if poisoned in passages:
            raise ModelError("not finite")
        return judge(passages)

    served.judge = slow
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
