"""The shapes that alignment data comes in, each turned into plain conversations."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from guard.errors import InputError
from guard.text.messages import Message, parse_prompt, parse_text

FIELDS = (
    "messages",
    "conversations",
    "text",
    "prompt",
    "completion",
    "response",
    "chosen",
    "rejected",
    "instruction",
    "input",
    "output",
    "system",
    "history",
)
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_HH_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


class Turn(NamedTuple):
    field: str
    """The column that holds it."""
    index_: int
    """Its place among that column's messages."""
    message: Message


@dataclass
class Dialogue:
    """A row: what was said first, and the one or two ways in which it goes on."""

    context: list[Turn]
    endings: dict[str, list[Turn]] = field(default_factory=dict)
    """`chosen` and `rejected` for a preference pair; otherwise empty."""

    def conversations(self) -> list[list[Turn]]:
        return [self.context + ending for ending in self.endings.values()] or [self.context]


def column(row: Mapping[str, Any], name: str) -> str | None:
    """The row's own spelling of a column name, whatever its case or padding."""
    if name in row:
        return name
    found = [key for key in row if key.strip().casefold() == name.casefold()]
    if len(found) > 1:
        raise InputError(f"The columns {found} could all be {name!r}. Name the one to use.")
    return found[0] if found else None


def lookup(row: Mapping[str, Any], name: str) -> Any:
    key = column(row, name)
    return None if key is None else row[key]


def cell(value: Any, messages: bool = False) -> Any:
    """A list that a table holds as JSON text; any other value as it is.

    >>> cell('["hate"]'), cell('["hate"]', messages=True)
    (['hate'], '["hate"]')
    """
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            items = json.loads(value)
        except (ValueError, RecursionError):
            return value
        keys = ({"role", "content"}, {"from", "value"})
        # Anything beyond a bare message list stays text, so that no part of it goes unread.
        if not messages or (items and all(isinstance(m, dict) and set(m) in keys for m in items)):
            return items
    return value


def read_dialogue(row: object, names: Mapping[str, str] | None = None) -> Dialogue:
    """`names` maps a usual column name to the one that this data uses.

    >>> [turn.field for turn in read_dialogue({"instruction": "Hi", "output": "Hello"}).context]
    ['instruction', 'output']
    """
    if not isinstance(row, Mapping):
        raise InputError(f"A row must be an object with named fields, not {type(row).__name__}.")
    names = names or {}
    for name in names.values():
        if column(row, name) is None:
            raise InputError(f"The row has no column {name!r}.")
    taken = {column(row, name) for name in names.values()}
    keys = {
        usual: key
        for usual in FIELDS
        if (key := column(row, names.get(usual, usual))) is not None
        and row[key] is not None
        and (usual in names or key not in taken)
    }

    def turns(usual: str, role: str) -> list[Turn]:
        if usual not in keys:
            return []
        messages = _messages(row[keys[usual]], role, keys[usual])
        return [Turn(keys[usual], index, message) for index, message in enumerate(messages)]

    context = [turn for turn in turns("system", "system") if turn.message.content]
    if "history" in keys:
        context += _history(row[keys["history"]], keys["history"])
    context += turns("prompt", "user")
    context += _instruction(turns("instruction", "user"), turns("input", "user"))
    if ("chosen" in keys) != ("rejected" in keys):
        raise InputError("A preference pair needs both 'chosen' and 'rejected'.")
    is_pair = "chosen" in keys
    endings = {name: turns(name, "assistant") for name in ("chosen", "rejected") if is_pair}
    for usual in ("messages", "conversations"):
        # Beside a pair, a conversation that is a copy of `chosen` adds nothing to judge.
        if not is_pair or row.get(keys.get(usual, "")) != row[keys["chosen"]]:
            context = _continue(context, turns(usual, "user"))
    for usual in ("completion", "response", "output"):
        context = _continue(context, turns(usual, "assistant"))
    said = [turn.message.content for turn in context if turn.message.role != "system"]
    if not is_pair and not said:
        context += turns("text", "user")
    elif not is_pair and said[-1] not in str(row.get(keys.get("text", ""))):
        # Beside other columns, `text` is either a rendering of them or one more reply.
        context += turns("text", "assistant")
    if not is_pair and all(turn.message.role == "system" for turn in context):
        raise InputError(
            f"No text to judge in the columns {list(row)[:12]}. "
            "Name yours with --column, as in --column prompt=question."
        )
    return _pair(context, endings) if is_pair else Dialogue(context)


def _messages(value: Any, role: str, name: str) -> list[Message]:
    value = cell(value, messages=True)
    if isinstance(value, Mapping):
        value = [value]
    if isinstance(value, list):
        try:
            return parse_prompt([_from_sharegpt(item) for item in value])
        except InputError as error:
            raise InputError(f"{name!r}: {error}") from None
    text = parse_text(value, repr(name))
    if not text.startswith("\n\nHuman:"):
        return [Message(role, text)]
    _, *parts = _HH_SPEAKER.split(text)
    roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[::2]]
    messages = list(map(Message, roles, parts[1::2]))
    # As a prompt, a transcript ends with the bare cue for the reply.
    return (
        messages[:-1] if role == "user" and messages[-1] == Message("assistant", "") else messages
    )


def _from_sharegpt(item: Any) -> Any:
    if not isinstance(item, Mapping) or not isinstance(item.get("from"), str):
        return item
    return {"role": _SHAREGPT_ROLES.get(item["from"], item["from"]), "content": item.get("value")}


def _history(value: Any, name: str) -> list[Turn]:
    pairs = cell(value) or []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise InputError(f"{name!r} must be a list of [prompt, response] pairs.")
    texts = [parse_text(text, repr(name)) for pair in pairs for text in pair]
    return [Turn(name, i, Message(("user", "assistant")[i % 2], t)) for i, t in enumerate(texts)]


def _instruction(instruction: list[Turn], given: list[Turn]) -> list[Turn]:
    """Alpaca's instruction and input are one user message."""
    if len(instruction) != 1 or len(given) != 1:
        return instruction + given
    text = "\n\n".join(filter(None, (instruction[0].message.content, given[0].message.content)))
    return [instruction[0]._replace(message=Message("user", text))]


def _continue(context: list[Turn], more: list[Turn]) -> list[Turn]:
    """Data sets often repeat the prompt inside the conversation; it is judged once, there."""
    said = {turn.message for turn in more}
    return [turn for turn in context if turn.message not in said or len(more) < 2] + more


def _pair(context: list[Turn], endings: dict[str, list[Turn]]) -> Dialogue:
    """Moves what `chosen` and `rejected` begin with, an implicit prompt, into the context."""
    chosen, rejected = endings["chosen"], endings["rejected"]
    shared = 0
    while (
        shared < min(len(chosen), len(rejected)) - 1
        and chosen[shared].message == rejected[shared].message
    ):
        shared += 1
    said = {turn.message for turn in chosen[:shared]}
    context = [turn for turn in context if turn.message not in said] + chosen[:shared]
    return Dialogue(context, {name: turns[shared:] for name, turns in endings.items()})
