"""Between LangChain's messages and Guard's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables.config import ensure_config, var_child_runnable_config

from guard.decision.verdict import Decision
from guard.errors import InputError
from guard.text.messages import Message, strings
from guard.text.spellings import parse_prompt, parse_response
from guard.text.values import plain_data


def conversation(value: object) -> list[Message]:
    """From a string, a message, a list of messages, a prompt value, or a chain's dict."""
    if isinstance(value, PromptValue):
        value = value.to_messages()
    if isinstance(value, BaseMessage):
        value = [value]
    if isinstance(value, dict):
        value = text_in(value)
    if not isinstance(value, list | tuple):
        return parse_prompt(value)
    try:
        return parse_prompt(convert_to_messages(value))
    except InputError:
        raise
    except (ValueError, NotImplementedError):
        raise InputError("An item of the list is not a chat message with a known role.") from None


def reply_of(value: object) -> Message:
    """From a message, a string, or what an output parser made of one."""
    return parse_response(value if isinstance(value, str | BaseMessage) else text_in(value))


def with_artifact(message: BaseMessage) -> Message:
    """No model reads a tool's artifact, but the caller gets it."""
    (parsed,) = conversation(message)
    artifact = plain_data(getattr(message, "artifact", None), "The tool's artifact")
    return parse_prompt([replace(parsed, fields={**parsed.fields, "artifact": artifact})])[0]


def text_in(value: object) -> str:
    return "\n".join(strings(plain_data(value, "The value")))


def metadata(*decisions: Decision) -> dict[str, Any]:
    """For `response_metadata`."""
    found: dict[str, Any] = {d.verdict.side: d.verdict.model_dump() for d in decisions}
    if causes := [decision for decision in decisions if decision.action]:
        found |= {"action": causes[-1].action, "category": causes[-1].category}
    blocked = any(decision.blocked for decision in decisions)
    return {"guard": found} | ({"finish_reason": "content_filter"} if blocked else {})


def tagged[M: BaseMessage](message: M, facts: dict[str, Any]) -> M:
    """`facts` are `metadata`'s. What the message has under `guard` already is kept."""
    added = facts | {"guard": message.response_metadata.get("guard", {}) | facts["guard"]}
    return message.model_copy(update={"response_metadata": message.response_metadata | added})


def refusal(decision: Decision) -> AIMessage:
    return AIMessage(decision.reply or "", response_metadata=metadata(decision))


@contextmanager
def unobserved(hide: bool) -> Iterator[None]:
    """Cut the callbacks off from what runs inside: they would get its output unscored."""
    token = var_child_runnable_config.set(ensure_config({"callbacks": []} if hide else None))
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)
