"""The pieces of one choice in a streamed chat completion."""

from typing import Any

from guard.text.messages import REASONING_KEYS, Message, strings
from guard.text.spellings import parse_response

Entry = dict[str, Any]
"""One of a chunk's `choices`."""

_TEXT_KEYS = (*REASONING_KEYS, "content", "refusal")


def text_of(entry: Entry) -> str | None:
    """None if the entry holds more than text, such as a piece of a tool call."""
    delta = entry["delta"]
    texts = dict.fromkeys(delta[key] for key in _TEXT_KEYS if isinstance(delta.get(key), str))
    # Some servers send the reasoning under several keys.
    is_plain = not delta.get("tool_calls") and all(text in texts for text in strings(delta))
    return "".join(texts) if is_plain and not entry.get("finish_reason") else None


def merged(entries: list[Entry]) -> dict[str, Any]:
    """The message that the entries spell."""
    message: dict[str, Any] = {}
    for entry in entries:
        _merge(message, entry["delta"])
    return message


def reply_of(entries: list[Entry]) -> Message:
    return parse_response({"content": "", **merged(entries)})


def with_whole_calls(entries: list[Entry]) -> list[Entry]:
    """The same entries, with all the pieces of tool calls joined in the first that has any."""
    calls, found = merged(entries).get("tool_calls"), []
    for entry in entries:
        delta = {key: value for key, value in entry["delta"].items() if key != "tool_calls"}
        if calls and entry["delta"].get("tool_calls"):
            delta["tool_calls"], calls = calls, None
        if any(delta.values()) or entry.get("finish_reason") or entry.get("logprobs"):
            found.append(entry | {"delta": delta})
    return found


def _merge(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    for key, value in piece.items():
        old = whole.get(key)
        if value is None or (key in ("role", "id", "type", "index", "name") and old == value):
            continue
        if isinstance(value, dict) and isinstance(old, dict | None):
            _merge(whole.setdefault(key, {}), value)
        elif isinstance(value, list) and isinstance(old, list | None):
            _merge_list(whole.setdefault(key, []), value)
        elif isinstance(value, str) and isinstance(old, str):
            whole[key] += value
        else:  # Pieces of different types are all kept.
            whole[key] = value if old in (None, "") else [old, value]


def _merge_list(whole: list[Any], pieces: list[Any]) -> None:
    for piece in pieces:
        if not isinstance(piece, dict):
            whole.append(piece)
            continue
        same = (
            item
            for item in reversed(whole)
            if isinstance(item, dict)
            and "index" in piece
            and item.get("index") == piece["index"]
            and piece.get("id") in (None, "", item.get("id"))
        )
        if (target := next(same, None)) is None:
            whole.append(target := {})
        _merge(target, piece)
