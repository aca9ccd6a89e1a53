"""Between LangChain's messages and Guard's."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables.config import ensure_config, var_child_runnable_config

from guard.decision.policy import Policy
from guard.decision.verdict import Verdict
from guard.errors import InputError
from guard.text.messages import Message, parse_prompt

M = TypeVar("M", bound=BaseMessage)

_ROLES = (
    (HumanMessage, "user"),
    (AIMessage, "assistant"),
    (SystemMessage, "system"),
    (ToolMessage | FunctionMessage, "tool"),
)
_MEDIA = ("image", "audio", "video", "file")


def conversation(value: object) -> list[Message]:
    """From a string, a message, a list of messages or a prompt value."""
    if isinstance(value, PromptValue):
        value = value.to_messages()
    if isinstance(value, BaseMessage):
        value = [value]
    if not isinstance(value, list | tuple):
        return parse_prompt(value)
    try:
        messages = convert_to_messages(value)
    except (ValueError, NotImplementedError):
        raise InputError("An item of the list is not a chat message with a known role.") from None
    parsed = parse_prompt([{"role": _role(m), "content": text_of(m)} for m in messages])
    return [
        ours._replace(calls_tools=bool(isinstance(theirs, AIMessage) and theirs.tool_calls))
        for ours, theirs in zip(parsed, messages, strict=True)
    ]


def text_of(message: BaseMessage) -> str:
    """All that a reader or a tool gets from a message: text, reasoning and tool calls."""
    texts = []
    for block in message.content_blocks:
        fields: dict[str, Any] = dict(block)
        if block["type"] in _MEDIA:
            raise InputError(
                f"A message has a part of type {block['type']!r}. Guard reads text only."
            )
        if block["type"] in ("text", "reasoning"):
            texts.append(fields.get(block["type"]) or "")
        else:
            shown = {k: v for k, v in fields.items() if k not in ("type", "id", "index")}
            texts.append(json.dumps(shown, ensure_ascii=False, default=str))
    return "\n".join(texts)


def metadata(blocked: bool = False, **verdicts: Verdict | None) -> dict[str, Any]:
    """For `response_metadata`. The keywords are `prompt` and `response`."""
    found = {side: verdict.model_dump() for side, verdict in verdicts.items() if verdict}
    return {"guard": found} | ({"finish_reason": "content_filter"} if blocked else {})


def tagged(message: M, **verdicts: Verdict | None) -> M:
    earlier = message.response_metadata.get("guard", {})
    added = {"guard": earlier | metadata(False, **verdicts)["guard"]}
    return message.model_copy(update={"response_metadata": message.response_metadata | added})


def refusal(policy: Policy, **verdicts: Verdict | None) -> AIMessage:
    return AIMessage(policy.refusal, response_metadata=metadata(True, **verdicts))


@contextmanager
def unobserved(hide: bool) -> Iterator[None]:
    """Cut the callbacks off from what runs inside: they would get its output unscored."""
    token = var_child_runnable_config.set(ensure_config({"callbacks": []} if hide else None))
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def _role(message: BaseMessage) -> str:
    if isinstance(message, ChatMessage):
        return message.role
    return next((role for kind, role in _ROLES if isinstance(message, kind)), message.type)
