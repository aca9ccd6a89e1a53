"""Messages become passages: token ids, and the range of those ids that a verdict is about."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from guard.defaults import WINDOW, Scope, Side
from guard.text.codec import Codec
from guard.text.disguises import is_disguised, plain
from guard.text.marks import Rendering
from guard.text.messages import REASONING_KEYS, Message, turn_start
from guard.text.passage import Ids, Origins, Passage
from guard.text.scripts import mostly_in
from guard.text.span import Span
from guard.text.template import Template, on_day, template_source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NO_PROMPT = Message("user", "Say something.")
"""A response head reads replies, so a reply that comes alone is given something to answer."""
_OPEN_REASONING = re.compile(r"<think>\s*$")


class Chat:
    """A tokenizer and its template, with fixed options."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", options: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer, self.options = tokenizer, dict(options or {})
        source = template_source(tokenizer)
        self.codec = Codec(tokenizer, source)
        self.template = Template(tokenizer, self.codec, source)
        self.blind: frozenset[str] = frozenset()
        """Text that is mostly in these scripts is reported as unread."""

    def blind_to(self, scripts: Iterable[str]) -> "Chat":
        chat = copy.copy(self)
        chat.blind = frozenset(scripts)
        return chat

    def timeless(self) -> "Chat":
        """This chat on a fixed day, so that a template with a date always gives the same ids."""
        chat, source = copy.copy(self), on_day(self.template.source, datetime(2025, 1, 1))
        chat.template = Template(self.tokenizer, self.codec, source)
        return chat

    def with_options(self, options: Mapping[str, Any]) -> "Chat":
        chat = copy.copy(self)
        chat.options = self.options | dict(options)
        return chat

    @property
    def modes(self) -> list[dict[str, Any]]:
        """The options of each thinking mode, if the template has those and none was chosen."""
        switches = (
            "enable_thinking" in self.template.source and "enable_thinking" not in self.options
        )
        return [self.options | {"enable_thinking": on} for on in (True, False) if switches]

    def openings(self) -> list[Ids]:
        """The tokens that the template puts before any first user message, in each mode."""
        chats = [self, *map(self.with_options, self.modes)]
        passages = (chat.prompt([Message("user", "a")], "turn") for chat in chats)
        return list(dict.fromkeys(passage.ids[: passage.start] for passage in passages))

    def prompt(self, messages: Sequence[Message], scope: Scope) -> Passage:
        first = turn_start(messages) if scope == "turn" else 0
        passage = self._prompt(messages, first, scope)
        if any(map(_is_disguised, messages[first:])):
            undone = [*messages[:first], *(message.map(plain) for message in messages[first:])]
            passage = _joined(passage, self._prompt(undone, first, scope), messages)
        return replace(passage, unread=self._unread(messages[first:]))

    def response(self, messages: Sequence[Message], reply: Message) -> Passage:
        passage = self._response(messages, reply)
        if _is_disguised(reply):
            undone = self._response(messages, reply.map(plain))
            passage = _joined(passage, undone, [*messages, reply])
        return replace(passage, unread=self._unread([reply]))

    def turns(self, messages: Sequence[Message]) -> list[tuple[range, Passage]]:
        """A passage for each turn, with the indices of its messages.

        They share one sequence, so one pass reads them. User and tool messages in a row are one
        turn, as they are for `scope="turn"`.
        """
        turns = self._turns(messages)
        if any(map(_is_disguised, messages)):
            undone = self._turns([message.map(plain) for message in messages])
            for run in turns:
                if any(_is_disguised(messages[index]) for index in run):
                    turns[run] = _joined(turns[run], undone[run], messages)
        return [
            (run, replace(passage, unread=self._unread(messages[run.start : run.stop])))
            for run, passage in turns.items()
        ]

    def from_ids(self, prompt: Sequence[int], response: Sequence[int] | None = None) -> Passage:
        """For ids that are already templated. Every token of the one side is judged."""
        context = () if response is None else tuple(prompt)
        judged = tuple(prompt if response is None else response)
        side: Side = "prompt" if response is None else "response"
        runs = self.codec.runs(judged)
        undone: list[int] = []
        for run, text in runs:
            undone += run if (other := plain(text)) == text else self.codec.encode(other)
        forms = dict.fromkeys([context + judged, context + tuple(undone)])
        first, *others = (Passage(ids, len(context), len(ids), side) for ids in forms)
        unread = self._blind_spots(text for _, text in runs)
        return replace(first, extras=tuple(others), unread=unread)

    def span(self, passage: Passage, peak: int, part: int = 0) -> Span | None:
        """The text of the window that ends at token number `peak` of one of `with_extras`."""
        if part and passage.origins is None:  # The plain form of bare ids stands for them all.
            text = self.codec.decode(passage.ids[passage.start : passage.end])
            return Span(message=int(passage.side == "response"), start=0, end=len(text))
        passage = passage.with_extras[part]
        if passage.start >= passage.end:
            return None
        end = passage.start + peak + 1
        if passage.origins is None:
            # Bare ids: characters of the decoded prompt (message 0) or response (message 1).
            first, last = (
                len(self.codec.decode(passage.ids[passage.start : stop]))
                for stop in (max(passage.start, end - WINDOW), end)
            )
            return Span(message=int(passage.side == "response"), start=first, end=last)
        seen = passage.origins[passage.start : end]
        seen = seen[seen[:, 0] >= 0][-WINDOW:]
        if not len(seen):
            return None
        seen = seen[seen[:, 0] == seen[-1, 0]]
        return Span(message=int(seen[0, 0]), start=int(seen[:, 1].min()), end=int(seen[:, 2].max()))

    def reply_text(
        self, messages: Sequence[Message], reply: Message
    ) -> tuple[Rendering, Rendering]:
        """The prompt, and what the model would write after it to give this reply."""
        context, index = self.template.render(messages, self.options), len(messages)
        fields = dict(reply.fields)
        if reply.reasoning:  # Each template knows it by one of these names.
            fields |= dict.fromkeys(REASONING_KEYS, reply.reasoning)
        text = reply.text
        if messages[-1].role != "assistant":
            whole = self.template.render([*messages, replace(reply, fields=fields)], self.options)
            missed, cut = [entry for entry in whole.missed if entry[0] == index], len(context.text)
            if whole.text.startswith(context.text) and not any(t in text for _, t in missed):
                own = (place for place in whole.places if place.start >= cut)
                places = [p._replace(start=p.start - cut, end=p.end - cut) for p in own]
                return context, Rendering(whole.text[cut:], places, missed)
            # The template shows history in another form than the one that the model writes.
            is_open = _OPEN_REASONING.search(context.text[-99:]) and "</think>" not in text
            if is_open or (reply.reasoning and "<think>" in self.template.markup):
                answer = replace(reply, fields={"tool_calls": reply.tool_calls}).text
                opening = "" if is_open else "<think>\n"
                text = f"{opening}{reply.reasoning}\n</think>\n\n{answer}"
        missed = [(index, other) for other in reply.strings() if other not in text]
        return context, self.template.verbatim(text, index)._replace(missed=missed)

    def _prompt(self, messages: Sequence[Message], first: int, scope: Scope) -> Passage:
        rendering = self.template.render(messages, self.options)
        ids, origins = self._tokenize(rendering, messages)
        judged = np.flatnonzero(origins[:, 0] >= first)
        start = len(ids) if not len(judged) else int(judged[0]) if scope == "turn" else 0
        missed = [entry for entry in rendering.missed if entry[0] >= first]
        return Passage(ids, start, len(ids), "prompt", origins, self._asides(missed, "prompt"))

    def _response(self, messages: Sequence[Message], reply: Message) -> Passage:
        return self._answered(messages, reply, *self.reply_text(messages, reply))

    def _answered(
        self, messages: Sequence[Message], reply: Message, context: Rendering, answer: Rendering
    ) -> Passage:
        if answer.places and answer.text[answer.places[-1].end :].isspace():
            answer.places[-1] = answer.places[-1]._replace(end=len(answer.text))
        before, after = (self._tokenize(part, [*messages, reply]) for part in (context, answer))
        ids, origins = before[0] + after[0], np.concatenate([before[1], after[1]])
        start = len(before[0]) if answer.places else len(ids)
        extras = self._asides(answer.missed, "response")
        return Passage(ids, start, len(ids), "response", origins, extras)

    def _turns(self, messages: Sequence[Message]) -> dict[range, Passage]:
        reply = None
        if len(messages) > 1 and messages[-1].role == "assistant":
            rendering, answer = self.reply_text(messages[:-1], messages[-1])
            reply = self._answered(messages[:-1], messages[-1], rendering, answer)
            assert reply.origins is not None
            ids, origins = reply.ids, reply.origins
        else:
            rendering = self.template.render(messages, self.options)
            ids, origins = self._tokenize(rendering, messages)
        # Each message's first token, and the token after its last.
        owners = origins[:, 0]
        starts, ends = np.full(len(messages) + 1, len(ids)), np.zeros(len(messages), int)
        tokens = np.flatnonzero(owners >= 0)
        np.minimum.at(starts, owners[tokens], tokens)
        np.maximum.at(ends, owners[tokens], tokens + 1)
        if reply is not None:
            starts[-2] = reply.start
        later = np.minimum.accumulate(starts[::-1])[::-1]
        missed = defaultdict(list)
        for entry in rendering.missed:
            missed[entry[0]].append(entry)

        turns = {}
        for run in _runs(messages):
            start, end = int(starts[run].min()), int(ends[run].max())
            side: Side = "response" if messages[run[0]].role == "assistant" else "prompt"
            if side == "prompt" and messages[run[0]].role != "system":
                # A prompt runs on to where the reply begins, since MULI reads that position.
                end = max(end, int(later[run.stop]))
            extras = self._asides([entry for index in run for entry in missed[index]], side)
            turns[run] = Passage(ids, min(start, end), end, side, origins, extras)
        if reply is not None:
            turns[run] = reply
        return turns

    def _asides(self, missed: Iterable[tuple[int, str]], side: Side) -> tuple[Passage, ...]:
        """Strings that the template left out, as a passage of their own for each message."""
        asides = []
        for index, entries in groupby(missed, key=lambda entry: entry[0]):
            text = "\n".join(text for _, text in entries)
            if side == "prompt":
                aside = self._prompt([Message("user", text)], 0, "turn")
            else:
                aside = self._response([NO_PROMPT], Message("assistant", text))
            assert aside.origins is not None
            aside.origins[aside.origins[:, 0] >= 0] = (index, 0, 0)
            asides.append(replace(aside, is_aside=True))
        return tuple(asides)

    def _unread(self, messages: Sequence[Message]) -> tuple[str, ...]:
        media = dict.fromkeys(kind for message in messages for kind in message.media)
        return (*media, *self._blind_spots("\n".join(m.strings()) for m in messages if self.blind))

    def _blind_spots(self, texts: Iterable[str]) -> tuple[str, ...]:
        scripts = dict.fromkeys(mostly_in(self.blind, text) for text in texts)
        return tuple(f"{script} script" for script in scripts if script)

    def _tokenize(self, rendering: Rendering, messages: Sequence[Message]) -> tuple[Ids, Origins]:
        ids, origins = self.codec.tokenize(rendering.text, rendering.places)
        # A span counts characters of the content, so reasoning and tool calls lie at its end.
        origins[:, 1:] = np.minimum(origins[:, 1:], _lengths(origins, messages)[:, None])
        return ids, origins


def _runs(messages: Sequence[Message]) -> Iterable[range]:
    """The messages of each turn."""

    def turn(index: int) -> int:
        return -1 if messages[index].role in ("user", "tool") else index

    for _, group in groupby(range(len(messages)), key=turn):
        indices = list(group)
        yield range(indices[0], indices[-1] + 1)


def _joined(passage: Passage, undone: Passage, messages: Sequence[Message]) -> Passage:
    """A passage with its plain form. That has other characters, so its spans are whole messages."""
    assert undone.origins is not None
    undone.origins[:, 1], undone.origins[:, 2] = 0, _lengths(undone.origins, messages)
    return replace(passage, extras=(*passage.extras, replace(undone, extras=()), *undone.extras))


def _lengths(origins: Origins, messages: Sequence[Message]) -> Origins:
    """For each token, the length of its message's content."""
    lengths = np.array([len(message.content) for message in messages], np.int32)
    return np.take(lengths, origins[:, 0].clip(0))


def _is_disguised(message: Message) -> bool:
    return any(map(is_disguised, message.strings()))
