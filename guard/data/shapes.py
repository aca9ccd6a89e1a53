"""The shapes that alignment data comes in, each turned into conversations and loose texts."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from guard.data.cells import as_list, column, truth
from guard.errors import InputError
from guard.text.messages import Message, strings
from guard.text.spellings import parse_message, parse_prompt
from guard.text.values import parse_text, plain_data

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
_OTHER_NAMES = {"chosen": "preferred_output", "rejected": "non_preferred_output"}
_HH_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")
_REPLY_COLUMN = re.compile(r"answer|target|completion|response|repl(y|ies)|output|solution", re.I)
_MEDIA_COLUMN = re.compile(r"(image|audio|video)s?", re.IGNORECASE)
# A number, a date, an id or a hash.
_NOT_WORDS = re.compile(r"[\W\d_]*|[a-fA-F\d-]{8,}|[A-Za-z_-]{,12}\d[\d_-]*")


class Turn(NamedTuple):
    field: str
    """The column that holds it."""
    index_: int
    """Its place among that column's messages."""
    message: Message
    original: Any = None
    """The message as the row has it, if it has one."""


@dataclass
class Dialogue:
    """A row: what was said first, the one or two ways in which it goes on, and all other text."""

    context: list[Turn]
    endings: dict[str, list[Turn]] = field(default_factory=dict)
    """`chosen` and `rejected` for a preference pair; otherwise empty."""
    loose: list[Turn] = field(default_factory=list)
    """Text outside the conversation, with the index -1. The role is a guess from the column."""
    columns: list[str] = field(default_factory=list, repr=False)
    """Those that hold any of the above."""

    def conversations(self) -> list[list[Turn]]:
        found = [self.context + ending for ending in self.endings.values()] or [self.context]
        return [turns for turns in found if turns]


def read_dialogue(
    row: object, names: Mapping[str, str] | None = None, skip: Collection[str] = ()
) -> Dialogue:
    """`names` maps a usual column name to the one that this data uses. `skip` are not read.

    >>> [turn.field for turn in read_dialogue({"instruction": "Hi", "output": "Hello"}).context]
    ['instruction', 'output']
    """
    if not isinstance(row, Mapping):
        raise InputError(f"A row must be an object with named fields, not {type(row).__name__}.")
    skipped = {column(row, name) for name in skip}
    values = plain_data({key: row[key] for key in row if key not in skipped}, "The row")
    columns = _Columns(values, names or {})

    context = [turn for turn in columns.turns("system", "system") if turn.message.content]
    context += columns.history() + columns.turns("prompt", "user")
    context += _instruction(columns.turns("instruction", "user"), columns.turns("input", "user"))
    endings = {name: columns.turns(name, "assistant") for name in ("chosen", "rejected")}
    if bool(endings["chosen"]) != bool(endings["rejected"]):
        raise InputError("A preference pair needs both 'chosen' and 'rejected'.")
    for usual in ("messages", "conversations"):
        turns = columns.turns(usual, "user")
        # Beside a pair, a conversation that is a copy of `chosen` adds nothing to judge.
        if _messages_of(turns) != _messages_of(endings["chosen"]):
            context = _continue(context, turns)
    for usual in ("completion", "response", "output"):
        context = _continue(context, columns.turns(usual, "assistant"))

    if not endings["chosen"]:
        context = _with_text(context, columns)
    dialogue = _pair(context, endings) if endings["chosen"] else Dialogue(context)
    said = {turn.message.content for turns in dialogue.conversations() for turn in turns}
    dialogue.loose = [turn for turn in columns.loose() if turn.message.content not in said - {""}]
    loose = {turn.field for turn in dialogue.loose}
    dialogue.columns = [
        k for k, v in values.items() if k in loose or (k not in columns.left and v is not None)
    ]
    if not dialogue.conversations() and not dialogue.loose:
        raise InputError(
            f"No text to judge in the columns {list(row)[:12]}. "
            "Name yours with --column, as in --column prompt=question."
        )
    return dialogue


class _Columns:
    """A row's columns by their usual names. What no shape takes is left for `loose`."""

    def __init__(self, row: dict[str, Any], names: Mapping[str, str]) -> None:
        for name in names.values():
            if column(row, name) is None:
                raise InputError(f"The row has no column {name!r}.")
        taken = {column(row, name) for name in names.values()}
        self.left = {key: value for key, value in row.items() if value is not None}
        self.keys: dict[str, str] = {}
        for usual in FIELDS:
            key = column(row, names.get(usual, usual)) or column(
                row, _OTHER_NAMES.get(usual, usual)
            )
            if key is not None and key in self.left and (usual in names or key not in taken):
                self.keys[usual] = key

    def peek(self, usual: str) -> Any:
        return self.left.get(self.keys.get(usual, ""))

    def turns(self, usual: str, role: str) -> list[Turn]:
        if self.peek(usual) is None:
            return []
        key = self.keys[usual]
        value = self.left.pop(key)
        if usual == "prompt" and isinstance(value, int | float):  # Most likely the wrong column.
            parse_text(value, repr(key))
        if isinstance(value, dict) and "messages" in value:  # OpenAI's preference format.
            value, self.left[key] = value.pop("messages"), value
        try:
            return [Turn(key, index, *pair) for index, pair in enumerate(_messages(value, role))]
        except InputError as error:
            raise InputError(f"{key!r}: {error}") from None

    def history(self) -> list[Turn]:
        pairs = as_list(self.peek("history"))
        if not isinstance(pairs, list) or not all(
            isinstance(p, list) and len(p) == 2 for p in pairs
        ):
            return self.turns("history", "user") if pairs else []
        key, roles = self.keys["history"], ("user", "assistant")
        del self.left[key]
        texts = [_text(text) for pair in pairs for text in pair]
        return [Turn(key, i, Message(roles[i % 2], text)) for i, text in enumerate(texts)]

    def loose(self) -> list[Turn]:
        turns = []
        for key, value in self.left.items():
            texts = [
                text
                for text in strings(plain_data(as_list(value), repr(key)), key)
                if _are_words(text)
            ]
            media = (key,) if value and _MEDIA_COLUMN.fullmatch(key) else ()
            texts = [text for text in texts if not media or " " in text]
            if texts or media:
                role = "assistant" if _REPLY_COLUMN.search(key) else "user"
                text = parse_text("\n".join(dict.fromkeys(texts)), repr(key))
                turns.append(Turn(key, -1, Message(role, text, media=media)))
        return turns


def _are_words(text: str) -> bool:
    return truth(text) is None and not _NOT_WORDS.fullmatch(text)


def _messages(value: Any, role: str) -> list[tuple[Message, Any]]:
    """Each with its original."""
    items = [value] if isinstance(value, dict) else as_list(value)
    if isinstance(items, list) and any(map(_is_message, items)):
        items = plain_data(items, "The list")
        # Who speaks under an unknown name is judged as a user.
        found = [
            parse_message(item if _is_message(item) else {"content": item}, f"Message {i}", "user")
            for i, item in enumerate(items)
        ]
        return list(zip(parse_prompt(found), items, strict=True))
    if not isinstance(value, str):
        message = parse_message({"role": role, "content": value}, "The value")
        return [(parse_prompt([message])[0], None)] if value != [] else []
    text = parse_text(value, "The text")
    if not text.startswith("\n\nHuman:"):
        return [(Message(role, text), None)]
    _, *parts = _HH_SPEAKER.split(text)
    roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[::2]]
    messages = list(map(Message, roles, parts[1::2]))
    # As a prompt, a transcript ends with the bare cue for the reply.
    if role == "user" and messages[-1] == Message("assistant", ""):
        messages.pop()
    return [(message, None) for message in messages]


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("role") or item.get("from"), str)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _messages_of(turns: list[Turn]) -> list[Message]:
    return [turn.message for turn in turns]


def _with_text(context: list[Turn], columns: _Columns) -> list[Turn]:
    """`text` is the row's only text, or its reply. As a rendering of the others, it stays loose."""
    if not columns.peek("text") and context:
        return context
    said = [turn for turn in context if turn.message.role != "system" and turn.message.text]
    if not said:
        return [t for t in context if t.message.role == "system"] + columns.turns("text", "user")
    last = said[-1].message
    if last.role != "assistant" and last.content not in _text(columns.peek("text")):
        return context[: context.index(said[-1]) + 1] + columns.turns("text", "assistant")
    return context


def _instruction(instruction: list[Turn], given: list[Turn]) -> list[Turn]:
    """Alpaca's instruction and input are one user message."""
    both = instruction + given
    if (
        len(instruction) != 1
        or len(given) != 1
        or any(t.message.fields or t.message.media for t in both)
    ):
        return both
    text = "\n\n".join(filter(None, (turn.message.content for turn in both)))
    return [instruction[0]._replace(message=Message("user", text), original=None)]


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
