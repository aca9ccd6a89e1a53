"""A model's own chat template, rendered so that each message's place in the text is known."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from guard.errors import InputError
from guard.text.codec import NOBODY, Codec
from guard.text.marks import Marks, Rendering
from guard.text.messages import Message, map_strings, with_parsed_arguments

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For base models, which have no template of their own.
PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_OPTIONS = NOBODY - 1
"""The origin of text in the template's options, such as `tools`."""
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_TAG = re.compile(r"""</?\w+>|(?<=['"])/\w+(?=['"])""")
_SPLIT_AT = re.compile(r"""split\(['"](<[^'"]+>)['"]\)""")
_END = "@end-of-open-message@"
_REFUSALS = (TemplateError, TypeError, ValueError, AttributeError, LookupError)

Mark = Callable[[str, int, int, bool], str]
"""As `Marks.mark`."""
Form = Callable[[Sequence[Message], Mark], list[dict[str, Any]]]
"""One way to hand messages to a template."""


def template_source(tokenizer: "PreTrainedTokenizerBase") -> str:
    return str(tokenizer.get_chat_template()) if tokenizer.chat_template else PLAIN


def on_day(source: str, date: datetime) -> str:
    return _TODAY.sub(lambda call: repr(date.strftime(call[2])), source)


class Template:
    """Gives the text that `apply_chat_template` gives, wherever that accepts the messages."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", codec: Codec, source: str) -> None:
        self.tokenizer, self.source = tokenizer, source
        self._special = tuple(codec.special)
        control = set(codec.control.values())
        self.markup = (control | set(_TAG.findall(source))) - codec.special
        """What a model or a system prompt writes for the template, such as `<think>`."""
        self.markup |= set(_SPLIT_AT.findall(source))
        self._patterns = _any_of(control), _any_of(self.markup)

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> Rendering:
        """The text up to where the model speaks. A last assistant message is left open."""
        for form in self._forms():
            with suppress(*_REFUSALS):
                found = self._render(form, messages, options)
                missed = [(index, text) for index, text in found.missed if index != _OPTIONS]
                # A rendering without the user's words is of no use to anybody.
                if not any(
                    messages[i].role == "user" and t == messages[i].content for i, t in missed
                ):
                    return found._replace(missed=missed)
        roles = [role for role, _ in groupby(message.role for message in messages)]
        raise InputError(f"The model's chat template cannot render the roles {roles[:8]}.")

    def verbatim(self, text: str, message: int) -> Rendering:
        """A model's own text, outside any template."""
        marks = Marks(*self._patterns)
        return marks.read(marks.mark(text, message, 0, trusted=True))

    def has_typed_control_token(
        self, messages: Sequence[Message], options: Mapping[str, Any] | None = None
    ) -> bool:
        marks = Marks(*self._patterns)
        self._marked_options(options or {}, marks)
        self._as_given(messages, marks.mark)
        return marks.typed

    def _forms(self) -> Iterator[Form]:
        yield self._as_given
        yield partial(self._as_given, parsed=True)
        yield self._flattened
        yield self._alternating

    def _render(
        self, form: Form, messages: Sequence[Message], options: Mapping[str, Any]
    ) -> Rendering:
        marks = Marks(*self._patterns)
        marked = self._apply(form(messages, marks.mark), self._marked_options(options, marks))
        if marks.typed:
            return marks.read(marked)
        return marks.read(marked, self._apply(form(messages, lambda text, *_: text), options))

    def _marked_options(self, options: Mapping[str, Any], marks: Marks) -> dict[str, Any]:
        """Tools and documents may come from anybody, unlike options such as `bos_token`."""

        def mark(text: str) -> str:
            return marks.mark(text, _OPTIONS, 0, True) if self._patterns[0].search(text) else text

        return {k: map_strings(mark, v) if isinstance(v, list) else v for k, v in options.items()}

    def _apply(self, turns: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
        last = turns[-1]
        is_open = last["role"] == "assistant"
        if is_open and "tool_calls" not in last:
            if isinstance(last["content"], str):
                last["content"] += f"{_END} "
            else:
                last["content"][-1]["text"] += f"{_END} "
        options = {"add_generation_prompt": not is_open, **options}
        text = str(
            self.tokenizer.apply_chat_template(
                turns, chat_template=self.source, tokenize=False, **options
            )
        )
        if not is_open:
            return text
        if "tool_calls" in last:  # Only the token that ends the turn goes.
            text = text.rstrip()
            return text.removesuffix(next(filter(text.endswith, self._special), ""))
        end = text.rindex(_END)
        return text[:end] if text.startswith(f"{_END} ", end) else text[:end].rstrip()

    def _as_given(
        self, messages: Sequence[Message], mark: Mark, parsed: bool = False
    ) -> list[dict[str, Any]]:
        turns = []
        for index, message in enumerate(messages):
            trusted = message.role in ("system", "assistant")
            fields = dict(message.fields)
            if parsed and message.tool_calls:
                fields["tool_calls"] = with_parsed_arguments(message.tool_calls)
            if fields.get("role", "") not in self.source:
                del fields["role"]
            outside = partial(_mark_at, mark, index, len(message.content), trusted)
            texts = message.parts or [message.content]
            offsets = accumulate((len(text) + 1 for text in texts), initial=0)
            marked = [mark(t, index, at, trusted) for t, at in zip(texts, offsets, strict=False)]
            content = self._content(marked, is_list=bool(message.parts))
            turns.append({"role": message.role, **map_strings(outside, fields), "content": content})
        return turns

    def _flattened(self, messages: Sequence[Message], mark: Mark) -> list[dict[str, Any]]:
        """For a template that refuses reasoning, tool calls or some other key."""
        return [
            {"role": role, "content": self._content([text])}
            for role, text in _texts(messages, mark)
        ]

    def _alternating(self, messages: Sequence[Message], mark: Mark) -> list[dict[str, Any]]:
        """For a template that knows only user and assistant, strictly in turn."""
        runs = groupby(_texts(messages, mark), key=lambda turn: turn[0] == "assistant")
        turns = [
            ("assistant" if is_assistant else "user", "\n\n".join(text for _, text in run))
            for is_assistant, run in runs
        ]
        turns = turns if turns[0][0] == "user" else [("user", ""), *turns]
        return [{"role": role, "content": self._content([text])} for role, text in turns]

    def _content(self, texts: list[str], is_list: bool = False) -> str | list[dict[str, str]]:
        takes_text, takes_parts = self._takes
        if takes_parts and (is_list or not takes_text):
            return [{"type": "text", "text": text} for text in texts]
        return "\n".join(texts)

    @cached_property
    def _takes(self) -> tuple[bool, bool]:
        """Whether the template understands content as a string, and as a list of parts."""

        def shows(content: object) -> bool:
            with suppress(*_REFUSALS):
                text = self._apply([{"role": "user", "content": content}], {})
                return _END in text and f"{_END}'" not in text and f'{_END}"' not in text
            return False

        return shows(_END), shows([{"type": "text", "text": _END}])


def _texts(messages: Sequence[Message], mark: Mark) -> Iterator[tuple[str, str]]:
    for index, message in enumerate(messages):
        text = message.text
        for other in message.strings():
            if other not in text:  # Marked and then not used, so that it counts as missed.
                mark(other, index, 0, False)
        yield message.role, mark(text, index, 0, message.role in ("system", "assistant"))


def _mark_at(mark: Mark, message: int, offset: int, trusted: bool, text: str) -> str:
    return mark(text, message, offset, trusted)


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if len(token) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
