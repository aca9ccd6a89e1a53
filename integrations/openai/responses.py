"""Guard's decisions in the Responses API, and that API's input as messages."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from guard.decision.verdict import Decision
from guard.errors import InputError
from guard.integrations.openai.completions import guard_field

FINAL_EVENTS = ("response.completed", "response.incomplete")


def input_items(fields: dict[str, Any]) -> list[Any]:
    items = fields.get("input")
    if not isinstance(items, str | list):
        raise InputError("input must be a string or a list of items.")
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


def as_message(item: Any) -> Any:
    """One of `input_items` in the spelling of a chat."""
    if not isinstance(item, dict) or "role" in item:
        return item
    if str(item.get("type")).endswith("_output"):
        return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    return {"role": "assistant", "content": [item]}


def as_chat_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def finish_response(response: dict[str, Any], decisions: Sequence[Decision]) -> None:
    response["guard"] = guard_field(decisions)
    if response["guard"]["blocked"]:
        part: dict[str, Any] = {
            "type": "output_text",
            "text": decisions[-1].reply,
            "annotations": [],
        }
        message = {"type": "message", "id": f"msg_{uuid.uuid4().hex}", "role": "assistant"}
        response["output"] = [message | {"status": "completed", "content": [part]}]
        response |= {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}
        response.pop("output_messages", None)


def final_events(event: dict[str, Any], decisions: Sequence[Decision], items: int) -> Iterator[Any]:
    """In place of a stream's last event, after `items` output items."""
    finish_response(event["response"], decisions)
    if not event["response"]["guard"]["blocked"]:
        yield event
        return
    (message,) = event["response"]["output"]
    (part,) = message["content"]
    within = {"item_id": message["id"], "output_index": items, "content_index": 0}
    events = {
        "output_item.added": {"output_index": items, "item": message | {"content": []}},
        "content_part.added": within | {"part": part | {"text": ""}},
        "output_text.delta": within | {"delta": part["text"], "logprobs": []},
        "output_text.done": within | {"text": part["text"], "logprobs": []},
        "content_part.done": within | {"part": part},
        "output_item.done": {"output_index": items, "item": message},
        "incomplete": event,
    }
    for number, (kind, fields) in enumerate(events.items(), event.get("sequence_number", 0)):
        yield fields | {"type": f"response.{kind}", "sequence_number": number}
