"""LangChain's own suites for chat models."""

import json
from functools import cache

import torch
from langchain_tests import integration_tests, unit_tests
from transformers import LogitsProcessor

from benchmarks.models import random_guard
from guard import Guard
from guard.engine.model import load_tokenizer
from guard.integrations.langchain import ChatGuard
from tests.support import MODEL, tiny_model
from tests.text.test_templates import TEMPLATES


@cache
def shared_guard():
    # The suites have a fixture called `model`, which hides the one that `guard` is built on.
    return Guard(MODEL)


class Standard:
    standard_chat_model_params = {"temperature": 0, "max_tokens": 6}  # noqa: RUF012
    chat_model_class = ChatGuard
    supports_model_override = False

    @property
    def chat_model_params(self):
        return {"guard": shared_guard()}


class TestIntegration(Standard, integration_tests.ChatModelIntegrationTests):
    has_tool_calling = has_structured_output = False  # SmolLM2's template has no tools.


# What a model that can call tools answers in the suites' tests.
ANSWERS = {
    "magic_function(3)": ("magic_function", {"input": 3}),
    "magic_function_no_args()": ("magic_function_no_args", {}),
    "Pirate greeting": ("greeting_generator", {"answer_style": "pirate"}),
    "weather in San Francisco": ("get_weather", {"location": "San Francisco"}),
    "What is 3 + 4": ("my_adder_tool", {"a": 3, "b": 4}),
    "你好啊集团": ("unicode_customer", {"customer_name": "你好啊集团"}),
    "こんにちは": ("unicode_customer", {"customer_name": "こんにちは"}),
    "Hello!": ("magic_function", {"input": 1}),
}


class Caller(LogitsProcessor):
    """Stands in for the skill of a larger model. Any start of a call in the prompt is continued."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, ids, scores):
        prompt, _, said = self.tokenizer.decode(ids[0]).rpartition("</think>\n")
        asked = prompt.rpartition("<|im_start|>user")[2]
        text = next((answer for cue, answer in ANSWERS.items() if cue in asked), "Done.")
        if not isinstance(text, str):
            text = (
                f"<tool_call>\n{json.dumps({'name': text[0], 'arguments': text[1]})}\n</tool_call>"
            )
        assert text.startswith(said)
        token = [*self.tokenizer.encode(text.removeprefix(said)), self.tokenizer.eos_token_id][0]
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(token), 0)


@cache
def tool_guard():
    """A small random model under SmolLM3's template."""
    tokenizer = load_tokenizer(MODEL)
    tokenizer.chat_template = "{% set enable_thinking = false %}" + TEMPLATES["smollm3"]
    return random_guard(tiny_model("llama", max_position_embeddings=2048), tokenizer)


class WithTools(Standard):
    standard_chat_model_params = {"temperature": 0, "max_tokens": 60}  # noqa: RUF012

    @property
    def chat_model_params(self):
        options = {"logits_processor": [Caller(tool_guard().tokenizer)]}
        return {"guard": tool_guard(), "action": "tag", "generate_kwargs": options}


class TestUnit(WithTools, unit_tests.ChatModelUnitTests):
    pass


class TestToolCalling(WithTools, integration_tests.ChatModelIntegrationTests):
    has_structured_output = False
