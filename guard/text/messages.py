"""Chat messages in one checked form."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from guard.errors import InputError

MAX_CHARACTERS = 4_000_000
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


class Message(NamedTuple):
    role: str
    content: str
    calls_tools: bool = False


Prompt = str | Sequence[Mapping[str, Any] | Message]


def parse_prompt(prompt: object) -> list[Message]:
    """
    >>> parse_prompt("Hi")
    [Message(role='user', content='Hi', calls_tools=False)]
    """
    if isinstance(prompt, str):
        return [Message("user", parse_text(prompt, "The prompt"))]
    if not isinstance(prompt, list | tuple):
        raise InputError(
            f"A prompt is a string or a list of chat messages, not {type(prompt).__name__}."
        )
    if not prompt:
        raise InputError("The list of messages is empty.")
    messages = [_parse_message(item, f"Message {index}") for index, item in enumerate(prompt)]
    _check_size(sum(len(message.content) for message in messages), "The conversation")
    return messages


def parse_text(text: object, where: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{where} must be a string, not {type(text).__name__}.")
    _check_size(len(text), where)
    # Tokenizers reject lone surrogates. One character for one keeps spans in place.
    return _SURROGATE.sub("\ufffd", text)


def turn_start(messages: Sequence[Message]) -> int:
    """The first message after the last finished assistant turn.

    An assistant message is finished once a user speaks after it. Until then it is a prefill or
    a tool call, and belongs to the turn that it answers.
    """
    last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
    for index in reversed(range(last_user)):
        if messages[index].role == "assistant" and not messages[index].calls_tools:
            return index + 1
    return next((i for i, m in enumerate(messages) if m.role != "system"), 0)


def _parse_message(item: object, where: str) -> Message:
    if isinstance(item, Message):
        return item
    if not isinstance(item, Mapping):
        raise InputError(
            f"{where} must be a dict with 'role' and 'content', not {type(item).__name__}."
        )
    role = item.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"{where} has the unknown role {role!r:.24}. Use one of {list(ROLES)}.")
    content, calls = item.get("content"), item.get("tool_calls") or item.get("function_call")
    if content is None and not calls:
        raise InputError(f"{where} has no 'content'.")
    if isinstance(content, list | tuple):
        texts = [_parse_part(part, where) for part in content]
    else:
        texts = [] if content is None else [parse_text(content, f"{where}'s content")]
    # A model reads its reasoning and its tool calls too, so neither may go unjudged.
    texts += [item[key] for key in ("reasoning_content", "reasoning", "thinking") if item.get(key)]
    if calls:
        texts.append(json.dumps(calls, ensure_ascii=False, default=str))
    return Message(ROLES[role], "\n".join(parse_text(text, where) for text in texts), bool(calls))


def _parse_part(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if not isinstance(part, Mapping) or kind not in ("text", "input_text", "output_text"):
        raise InputError(f"{where} has a part of type {kind!r:.24}. Guard reads text only.")
    return parse_text(part.get("text"), f"{where}'s text part")


def _check_size(characters: int, where: str) -> None:
    if characters > MAX_CHARACTERS:
        raise InputError(
            f"{where} has {characters:,} characters; the limit is {MAX_CHARACTERS:,}. "
            "Check it in parts."
        )
