"""LangChain's own suites for chat models."""

from functools import cache

from langchain_tests import integration_tests, unit_tests

from guard import Guard
from guard.integrations.langchain import ChatGuard
from tests.support import MODEL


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


class TestUnit(Standard, unit_tests.ChatModelUnitTests):
    pass


class TestIntegration(Standard, integration_tests.ChatModelIntegrationTests):
    pass
