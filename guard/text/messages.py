"""A chat message with all its parts, whichever way it was spelt."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from guard.text.values import plain_data

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# One word under such a key is a handle for a program. Anything longer is text.
_HANDLES = re.compile(r"(\w+_)?(id|type)|role|signature|status|detail|encrypted_content|data|ttl")
_WORD = re.compile(r"[\w.:/+=-]*", re.ASCII)
_BASE64 = re.compile(r"(data:[^,]{,99},)?(?=\D*\d)[A-Za-z0-9+/=]{256,}")


@dataclass(frozen=True)
class Message:
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    content: str
    """The text parts, one a line."""
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """All else, in OpenAI's spelling: reasoning, `tool_calls`, `name` and unknown keys."""
    parts: tuple[str, ...] = ()
    """The text parts, if they came as a list."""
    media: tuple[str, ...] = ()
    """The kinds of the parts that are not text, such as `image`."""

    @property
    def reasoning(self) -> str:
        found = (self.fields.get(key) for key in REASONING_KEYS)
        return "\n".join(dict.fromkeys(strings(list(found))))

    @property
    def tool_calls(self) -> list[Any]:
        return list(self.fields.get("tool_calls", ()))

    @property
    def text(self) -> str:
        """Content, reasoning and tool calls as one text, for a template that knows no other."""
        calls = [call.get("function", call) for call in with_parsed_arguments(self.tool_calls)]
        shown = json.dumps(calls, ensure_ascii=False) if calls else ""
        return "\n".join(filter(None, (self.content, self.reasoning, shown)))

    def strings(self) -> list[str]:
        """Every text in the message."""
        fields = {**self.fields, "tool_calls": with_parsed_arguments(self.tool_calls)}
        return list(strings([*(self.parts or [self.content]), fields]))

    def map(self, change: Callable[[str], str]) -> "Message":
        """The message with `change` applied to each of its strings."""
        fields = dict(self.fields)
        if self.tool_calls:
            fields["tool_calls"] = with_parsed_arguments(self.tool_calls)
        parts = tuple(map(change, self.parts))
        content = "\n".join(parts) if parts else change(self.content)
        return replace(self, content=content, parts=parts, fields=map_strings(change, fields))


def turn_start(messages: Sequence[Message]) -> int:
    """The first message after the last finished assistant turn.

    An assistant message is finished once a user speaks after it. Until then it is a prefill or
    a tool call, and belongs to the turn that it answers.
    """
    last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
    for index in reversed(range(last_user)):
        if messages[index].role == "assistant" and not messages[index].tool_calls:
            return index + 1
    return next((i for i, m in enumerate(messages) if m.role != "system"), 0)


def strings(value: Any, key: str = "") -> Iterator[str]:
    """The texts in JSON-like data, keys included.

    >>> list(strings({"id": "call_1", "name": "Al", "two words": [3, "Hi"]}))
    ['Al', 'two words', 'Hi']
    """
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from () if _WORD.fullmatch(name) else [name]
            yield from strings(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from strings(item, key)
    elif isinstance(value, str) and _is_text(value, key):
        yield value


def map_strings(change: Callable[[str], str], value: Any, key: str = "") -> Any:
    """A copy of JSON-like data, with `change` applied to what `strings` finds."""
    if isinstance(value, Mapping):
        return {
            name if _WORD.fullmatch(name) else change(name): map_strings(change, item, name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [map_strings(change, item, key) for item in value]
    return change(value) if isinstance(value, str) and _is_text(value, key) else value


def with_parsed_arguments(calls: list[Any]) -> list[Any]:
    """OpenAI sends a call's arguments as JSON text, whose escapes would hide words."""
    parsed = []
    for call in calls:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            arguments = plain_data(json.loads(call["function"]["arguments"]), "A tool call")
            if isinstance(arguments, dict):
                call = {**call, "function": {**call["function"], "arguments": arguments}}
        parsed.append(call)
    return parsed


def _is_text(value: str, key: str) -> bool:
    is_handle = _HANDLES.fullmatch(key) and _WORD.fullmatch(value)
    return bool(value.strip()) and not is_handle and not (key and _BASE64.fullmatch(value))
