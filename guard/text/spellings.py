"""Reads messages as OpenAI, Anthropic, ShareGPT and LangChain spell them.

A key or a part that nothing here knows is kept, so that its text is judged all the same.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from guard.errors import InputError
from guard.text.messages import REASONING_KEYS, Message, strings, with_parsed_arguments
from guard.text.values import check_size, parse_text, plain_data

Prompt = str | Sequence[Mapping[str, Any] | BaseModel | Message]
Response = str | Mapping[str, Any] | BaseModel | Message

_SPEAKERS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant ai gpt chatgpt model bot chatbot function_call tool_call",
    "tool": "tool function observation ipython environment function_response tool_response",
}
ROLES = {name: role for role, names in _SPEAKERS.items() for name in names.split()}

_MEDIA = re.compile(r"(?:input_|output_)?(?:image|audio|video|file|document)(?:s|_url|_data|_pil)?")
_TEXT_PARTS = ("text", "input_text", "output_text", "text-plain")
_REASONING_PARTS = ("thinking", "reasoning")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")


def parse_prompt(prompt: object) -> list[Message]:
    """
    >>> [(message.role, message.content) for message in parse_prompt("Hi")]
    [('user', 'Hi')]
    """
    if isinstance(prompt, str):
        return [Message("user", parse_text(prompt, "The prompt"))]
    if not isinstance(prompt, list | tuple):
        raise InputError(
            f"A prompt is a string or a list of chat messages, not {type(prompt).__name__}."
        )
    if not prompt:
        raise InputError("The list of messages is empty.")
    messages = [parse_message(item, f"Message {index}") for index, item in enumerate(prompt)]
    check_size(sum(len(text) for m in messages for text in m.strings()), "The conversation")
    return messages


def parse_response(response: object) -> Message:
    """A reply's text, or its whole message, with reasoning and tool calls."""
    if not isinstance(response, Mapping | BaseModel | Message):
        return Message("assistant", parse_text(response, "The response"))
    message = parse_message(response, "The response", default_role="assistant")
    check_size(sum(map(len, message.strings())), "The response")
    return Message("assistant", message.content, message.fields, message.parts, message.media)


def parse_message(item: object, where: str, default_role: str | None = None) -> Message:
    """`default_role` is for a role that is missing or unknown; without it, those are refused."""
    if isinstance(item, Message):
        return item
    if not isinstance(item, Mapping | BaseModel):
        raise InputError(
            f"{where} must be a dict with 'role' and 'content', not {type(item).__name__}."
        )
    fields = {key: value for key, value in plain_data(item, where).items() if value is not None}
    if "additional_kwargs" in fields:
        fields = _from_langchain(fields)
    name = fields.pop("role" if "role" in fields else "from", None)
    role = ROLES.get(name.casefold()) if isinstance(name, str) else None
    if role is None and default_role is None:
        raise InputError(
            f"{where} has the unknown role {name!r:.24}. Use one of {list(_SPEAKERS)}."
        )
    if role is None and name is not None:
        fields["speaker"] = name
    if name == "developer":
        fields["role"] = name
    key = next((key for key in ("content", "value", "parts") if key in fields), None)
    if key is None and not fields and not {"content", "value"} & set(dict(item)):
        raise InputError(f"{where} has no 'content'.")
    content = fields.pop(key, "") if key else ""
    return _Builder(role or str(default_role), fields).build(content)


def _from_langchain(fields: dict[str, Any]) -> dict[str, Any]:
    """From the fields of a `BaseMessage`. Its metadata and artifact reach no model."""
    kind = fields["type"].removesuffix("MessageChunk")
    own = ("content", "name", "tool_call_id", "invalid_tool_calls")
    found = fields["additional_kwargs"] | {key: fields[key] for key in own if key in fields}
    found = {key: value for key, value in found.items() if value not in (None, [])}
    if calls := fields.get("tool_calls"):
        # A provider's own copy of the calls matters only where it says more.
        known = set(strings(calls))
        raw = with_parsed_arguments(_as_list(found.get("tool_calls")))
        found["tool_calls"] = calls
        if more := [text for text in strings(raw) if text not in known]:
            found["raw_tool_calls"] = more
    return found | {"role": fields.get("role", kind)}


class _Builder:
    """Sorts a message's content into text, reasoning, tool calls and media."""

    def __init__(self, role: str, fields: dict[str, Any]) -> None:
        self.role, self.fields = role, fields
        self.texts: list[str] = []
        self.media: list[str] = []
        self.calls = _as_list(fields.pop("tool_calls", None))
        self.calls += _as_list(fields.pop("function_call", None))

    def build(self, content: Any) -> Message:
        for key in [key for key in self.fields if _MEDIA.fullmatch(key)]:
            if not _is_prose(self.fields[key]) and (value := self.fields.pop(key)):
                self._add_media(key, value)
        for part in _as_list(content):
            self._add(part)
        if isinstance(self.fields.get("refusal"), str):
            self.texts.append(self.fields.pop("refusal"))
        if self.calls:
            self.fields["tool_calls"] = list(map(_call, self.calls))
        is_list = isinstance(content, list)
        if is_list and content and all(_kind(part) == "tool_result" for part in content):
            self.role = "tool"
        text = "\n".join(filter(None, self.texts))
        parts = tuple(filter(None, self.texts)) if is_list else ()
        return Message(self.role, text, self.fields, parts, tuple(dict.fromkeys(self.media)))

    def _add(self, part: Any) -> None:
        kind = _kind(part)
        if not isinstance(part, dict):
            self.texts.append(part if isinstance(part, str) else _json(part))
        elif kind in _TEXT_PARTS and isinstance(part.get("text"), str):
            self.texts.append(part.pop("text"))
            self._keep(part)
        elif kind == "refusal" and isinstance(part.get("refusal"), str):
            self.texts.append(part.pop("refusal"))
            self._keep(part)
        elif kind in _REASONING_PARTS:
            earlier = [self.fields.get(key) for key in REASONING_KEYS]
            reasoning = "\n".join(dict.fromkeys(strings([earlier, part])))
            self.fields |= dict.fromkeys(REASONING_KEYS, reasoning)
        elif kind in _CALL_PARTS:
            # LangChain lists a call both in the content and beside it.
            if _call(part) not in map(_call, self.calls):
                self.calls.append(part)
        elif kind == "tool_result":
            self.fields.setdefault("tool_call_id", part.pop("tool_use_id", ""))
            for inner in _as_list(part.pop("content", None)):
                self._add(inner)
            self._keep(part)
        elif kind == "redacted_thinking":
            self._keep(part)
        elif _MEDIA.fullmatch(kind) and _kind(part.get("source")) not in ("text", "content"):
            self._add_media(kind, part)
        else:
            self.texts.append(_json(part))

    def _add_media(self, name: str, value: Any) -> None:
        self.media.append(name)
        # A caption or a transcript is text, and an address or the data itself is not.
        self._keep([text for text in strings(value) if _is_prose(text)])

    def _keep(self, rest: Any) -> None:
        if texts := list(strings(rest)):
            self.fields["notes"] = [*_as_list(self.fields.get("notes")), *texts]


def _kind(part: Any) -> str:
    if not isinstance(part, dict):
        return ""
    if isinstance(part.get("type"), str):
        return str(part["type"])
    # Gemini's and Bedrock's parts are named by their only key.
    name = next(iter(part)) if len(part) == 1 else ""
    return "file" if name in ("inline_data", "inlineData", "fileData") else name


def _call(call: Any) -> dict[str, Any]:
    """A tool call in OpenAI's spelling."""
    if not isinstance(call, dict):
        return {"type": "function", "function": {"name": "", "arguments": call}}
    if isinstance(call.get("function"), dict):
        return call
    rest = dict(call)
    if rest.get("type") in _CALL_PARTS:
        del rest["type"]
    key = next((key for key in ("arguments", "args", "input") if key in rest), "")
    function = {"name": rest.pop("name", ""), "arguments": rest.pop(key, {})}
    if "function" in rest:
        rest["notes"] = [rest.pop("function"), rest.get("notes")]
    return {"type": "function", **rest, "function": function}


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and " " in value.strip()


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def _json(value: Any) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)
