"""A model's chat template, rendered so that each message's place in the text is known."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from guard.errors import InputError
from guard.text.messages import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For base models, which have no template of their own.
PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_SLOT = re.compile(r"@@guard(\d+)@@")

Place = tuple[int, int, int]
"""A message's index, and where its stripped content starts and ends in the rendered text."""


class Template:
    """Renders slots in place of the messages' text, then fills them in.

    So no template can drop, escape or interpret what a user wrote.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        options: Mapping[str, Any],
        date: datetime | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN
        self.options = dict(options)
        if date is not None:
            self.source = _TODAY.sub(lambda call: repr(date.strftime(call[2])), self.source)

    def render(self, messages: Sequence[Message]) -> tuple[str, list[Place]]:
        """The text up to where the model speaks. A last assistant message is left open."""
        turns = [(message.role, _slot(i, message.content)) for i, message in enumerate(messages)]
        prefill = messages[-1].role == "assistant"
        pieces = self._pieces(turns, prefill) or self._pieces(_alternating(turns), prefill)
        if pieces is None:
            roles = [role for role, _ in groupby(message.role for message in messages)]
            raise InputError(f"The model's chat template cannot render the roles {roles[:8]}.")
        if prefill:
            content = messages[-1].content
            trailing = content[len(content.rstrip()) :]
            pieces[-1] = trailing if pieces[-1].startswith(trailing) else ""

        places, length = [], 0
        for position, piece in enumerate(pieces):
            if position % 2:
                pieces[position] = messages[int(piece)].content.strip()
                places.append((int(piece), length, length + len(pieces[position])))
            length += len(pieces[position])
        return "".join(pieces), places

    def _pieces(self, turns: list[tuple[str, str]], prefill: bool) -> list[str] | None:
        """Template text and slot numbers in turn; None if the template refuses or drops a slot."""
        try:
            text = self.tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns],
                chat_template=self.source,
                add_generation_prompt=not prefill,
                tokenize=False,
                **self.options,
            )
        except TemplateError:
            return None
        pieces = _SLOT.split(str(text))
        wanted = _SLOT.findall("".join(content for _, content in turns))
        return pieces if set(pieces[1::2]) == set(wanted) else None


def _slot(index: int, content: str) -> str:
    # Outer whitespace stays outside the slot, for templates that trim it.
    start = len(content) - len(content.lstrip())
    return f"{content[:start]}@@guard{index}@@{content[max(start, len(content.rstrip())) :]}"


def _alternating(turns: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """The same turns for a template that knows only user and assistant, strictly in turn."""
    merged = [
        ("assistant" if is_assistant else "user", "\n\n".join(content for _, content in run))
        for is_assistant, run in groupby(turns, key=lambda turn: turn[0] == "assistant")
    ]
    return merged if merged[0][0] == "user" else [("user", ""), *merged]
