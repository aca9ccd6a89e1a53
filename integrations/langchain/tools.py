"""Tool calls as SmolLM3 and Qwen write them: JSON between `<tool_call>` tags."""

import json
import re
import uuid
from dataclasses import replace
from typing import Any

from langchain_core.messages import ToolCallChunk
from langchain_core.messages.tool import tool_call_chunk

from guard.errors import InputError, ModelError
from guard.text.messages import Message, with_parsed_arguments

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_CALL = re.compile(rf"{OPEN}(.*?)(?:{CLOSE}|\Z)", re.DOTALL)


def check_template(source: str) -> None:
    if OPEN not in source or "<function=" in source or "<arg_key>" in source:
        raise ModelError(
            f"This model's chat template does not ask for tool calls as JSON in {OPEN} tags, as "
            "SmolLM3's does. Use GuardMiddleware with a model that calls tools."
        )


def forced_start(choice: Any, tools: list[dict[str, Any]]) -> str:
    """What to put in the model's mouth so that it calls a tool."""
    if choice in (None, False, "auto", "none"):
        return ""
    names = [tool["function"]["name"] for tool in tools]
    name = choice.get("function", {}).get("name") if isinstance(choice, dict) else choice
    if name in (True, "any", "required"):
        name = names[0] if len(names) == 1 else None
    elif name not in names:
        raise InputError(f"tool_choice must be auto, any, none or one of {names}.")
    return f'{OPEN}\n{{"name":' + (f' {json.dumps(name)}, "arguments":' if name else "")


def with_calls_in_content(message: Message) -> Message:
    """For a template, such as SmolLM3's, that shows only a message's content."""
    calls = [call["function"] for call in with_parsed_arguments(message.tool_calls)]
    written = [f"{OPEN}\n{json.dumps(call, ensure_ascii=False)}\n{CLOSE}" for call in calls]
    text = "\n".join(filter(None, [message.content, *written]))
    return replace(message, content=text, parts=()) if calls else message


def parse_calls(text: str) -> tuple[str, list[ToolCallChunk]]:
    """The text before the first call, and the calls. A malformed one becomes an invalid call."""
    calls = []
    for index, written in enumerate(_CALL.findall(text)):
        try:
            call, _ = json.JSONDecoder().raw_decode(written.strip())
            name, arguments = str(call["name"]), call.get("arguments", {})
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        except (ValueError, TypeError, KeyError):
            # No prefix of JSON, or LangChain would complete a call that was cut short.
            name, arguments = None, f"{OPEN}{written}"
        calls.append(
            tool_call_chunk(name=name, args=arguments, id=f"call_{uuid.uuid4().hex}", index=index)
        )
    return text.partition(OPEN)[0], calls
