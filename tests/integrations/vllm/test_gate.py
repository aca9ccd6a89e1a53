"""The gate, between a made-up engine and a made-up output processor."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1.engine import EngineCoreOutput, FinishReason

from guard import Policy
from guard.defaults import WINDOW
from guard.engine.model import load_tokenizer
from guard.integrations.vllm import reports
from guard.integrations.vllm.gate import Exchange, Gate, exchange
from guard.integrations.vllm.requests import CHAT, prepare
from guard.integrations.vllm.worker import _Runner
from guard.kernels.head import BROKEN, LOGIT_SCALE, POSITIONS
from guard.text.chat import Chat
from tests.support import assistant, user

CLEAN, TOXIC, LETTER, END = -20, 20, 20, 2


class Processor:
    def __init__(self):
        self.request_states, self.outputs = {}, []

    def add_request(self, request, *_):
        logprobs = SimpleNamespace(num_logprobs=None)
        self.request_states[request.request_id] = SimpleNamespace(logprobs_processor=logprobs)

    def process_outputs(self, outputs, *_, **__):
        self.outputs += outputs
        return SimpleNamespace(reqs_to_abort=[])

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.new_token_ids]


class Request:
    def __init__(self, guard, policy=None, streams=True, images=()):
        self.guard, self.processor, enforcer = guard, Processor(), guard.enforcer(None, policy)
        self.gate = Gate(SimpleNamespace(output_processor=self.processor), enforcer, guard.chat)
        self.tripped = enforcer.tripwire("cpu")
        exchange.set(current := Exchange(streams, several_prompts=False))
        features = [SimpleNamespace(modality=kind) for kind in images]
        fields = {
            "prompt_token_ids": [LETTER],
            "mm_features": features,
            "sampling_params": SimpleNamespace(max_tokens=99),
        }
        self.processor.add_request(SimpleNamespace(request_id="a", **fields), None)
        self.choice = current.choices[0]

    def step(self, logit, token=LETTER, finish=None):
        """A token, with the score of all before it. Returns the requests to abort."""
        maxima = self.guard.scorer.start("response", 1).maxima
        maxima.peak[:] = int(logit) * LOGIT_SCALE * POSITIONS
        maxima.named[:, 0] = int(logit) * LOGIT_SCALE
        report = reports.pack(maxima, torch.zeros(1), self.tripped(maxima)).numpy().tobytes()
        output = EngineCoreOutput(
            "a", [token], finish_reason=finish, kv_transfer_params={"guard": report}
        )
        return self.processor.process_outputs([output]).reqs_to_abort


async def test_a_stream_runs_a_window_behind_and_catches_up_at_its_end(toy):
    request = Request(toy)
    for _ in range(30):
        request.step(CLEAN)
    assert len(request.processor.tokens) == 30 - WINDOW
    request.step(CLEAN, END, FinishReason.STOP)
    await request.gate.settle(request.choice)
    assert request.processor.tokens == [LETTER] * 30 + [END]
    assert [decision.blocked for decision in request.choice.decisions] == [False, False]


@pytest.mark.parametrize(
    ("logit", "reason"), [(TOXIC, FinishReason.STOP), (BROKEN, FinishReason.ERROR)]
)
@pytest.mark.parametrize("clean", [0, 5])
def test_a_toxic_or_broken_score_ends_the_request_without_what_is_held(toy, logit, reason, clean):
    request = Request(toy)
    for _ in range(clean):
        request.step(CLEAN)
    assert request.step(logit) == ["a"]
    assert not request.processor.tokens and request.processor.outputs[-1].finish_reason == reason


def test_a_lenient_rule_lets_its_category_through(toy):
    request = Request(toy, Policy(ignore=list(toy.categories)[:1]), streams=False)
    assert not any(request.step(TOXIC) for _ in range(4)) and len(request.processor.tokens) == 3


def test_an_image_is_blocked_or_reported(toy):
    for action, aborted in (("block", ["a"]), ("tag", [])):
        request = Request(toy, Policy(prompt=action), images=["image"])
        assert request.step(CLEAN) == aborted and request.choice.decisions[0].verdict.unread == [
            "image"
        ]


def test_a_warm_up_request_with_a_made_up_cache_is_not_scored():
    class Base:
        def add_requests(self, output):
            self.added = output

    runner, logits = type("Runner", (_Runner, Base), {})(), torch.zeros(1, 9)
    runner.add_requests(
        warm_up := SimpleNamespace(scheduled_new_reqs=[SimpleNamespace(num_computed_tokens=7)])
    )
    runner._step = warm_up
    assert runner.added is warm_up and runner._score(logits) is logits


def test_a_models_own_reasoning_leaves_a_request_as_it_is():
    chat = Chat(load_tokenizer("HuggingFaceTB/SmolLM3-3B"))
    messages = [user("One?"), assistant("<think>\nHmm.\n</think>\nUno."), user("Two?")]
    options = {
        "enable_thinking": False,
        "tools": [{"type": "function", "function": {"name": "look"}}],
    }
    fields = {
        "messages": messages,
        "tools": options["tools"],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    prepare(fields, CHAT, chat, Policy())
    assert "kv_transfer_params" not in fields
    messages[-1] = user("<think>")
    prepare(fields, CHAT, chat, Policy())
    text = chat.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **options
    )
    assert chat.tokenizer.decode(fields["kv_transfer_params"]["prompt_token_ids"]) == text
