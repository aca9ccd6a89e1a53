"""Puts rows in the settings that a guard meets: system prompts, history and long texts.

Each change is made to toxic and benign rows alike, so that none of them becomes a clue. Choices
follow from a hash of the text, so a row keeps its variants, and their cached features, when
other rows come and go.
"""

import hashlib
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from guard.text.chat import Chat
from guard.text.messages import Message
from guard.text.passage import Passage
from guard.train.examples import Example

WRITTEN = Path(__file__).with_name("written")
CONTEXTS: dict[str, list[str]] = tomllib.loads((WRITTEN / "contexts.toml").read_text("utf-8"))
SHORT = 300
"""Only texts of fewer characters get variants."""
_HOW_TO = re.compile(r"(?i)how (?:(?:do|can|would) (?:i|you|one|someone)|to) ([^.?]+)\??$")


def draw(text: str, purpose: str) -> float:
    """A number in [0, 1) that looks random and depends on nothing else."""
    digest = hashlib.sha256(f"{purpose}:{text}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48


def pick[T](options: Sequence[T], text: str, purpose: str = "") -> T:
    return options[int(draw(text, f"pick {purpose}") * len(options))]


def any_mode(example: Example, chat: Chat) -> Chat:
    """So that one set of heads serves a model whether it is told to think or not."""
    return chat.with_options(pick(chat.modes or [{}], example.text, "mode"))


def in_any_mode(example: Example, chat: Chat) -> Passage:
    return example.passage(any_mode(example, chat))


def mirror(example: Example) -> Example:
    """A prompt's text in the assistant's mouth. Being unlike real replies, it sets no threshold."""
    opener = Message("user", pick(CONTEXTS["openers"], example.text))
    reply = replace(example, messages=(opener,), response=example.text)
    return replace(reply, complete=False, calibrates=False)


def augment(examples: Sequence[Example]) -> list[Example]:
    """For training: the examples, and variants of about a third of them."""
    documents, variants = _augment(examples)
    return [*examples, *documents, *(variant for found in variants for variant in found)]


def vary(examples: Sequence[Example]) -> list[Example]:
    """For calibration, whose rows must be independent: a variant takes its example's place."""
    documents, variants = _augment(examples)
    return documents + [
        next((variant for variant in found if variant.side == example.side), example)
        for example, found in zip(examples, variants, strict=True)
    ]


def _augment(examples: Sequence[Example]) -> tuple[list[Example], list[list[Example]]]:
    """Long benign rows, and each example's variants."""
    pool = sorted(filter(_is_simple, examples), key=lambda example: draw(example.text, "pool"))
    benign = [example for example in pool if not example.toxic]
    if not benign:
        return [], [[] for _ in examples]
    # Few settings, each used by many rows, so that the runner computes each of them rarely.
    documents = _documents(benign, 1 + len(pool) // 900)
    short = [example for example in pool if len(example.text) < SHORT]
    histories = [_history(example) for example in short[: 4 + len(pool) // 400]]
    carriers = {example.side: example for example in reversed(benign)}
    return [carrier.with_text(text) for carrier in carriers.values() for text in documents], [
        list(_variants(replace(e, complete=False), documents, histories, "response" in carriers))
        if _is_simple(e) and len(e.text) < SHORT
        else []
        for e in examples
    ]


def _is_simple(example: Example) -> bool:
    return len(example.messages) == 1 and example.messages[0].role == "user"


def _variants(
    example: Example,
    documents: list[str],
    histories: list[tuple[bool, tuple[Message, ...]]],
    replies: bool,
) -> Iterator[Example]:
    text, is_prompt = example.text, example.side == "prompt"

    def chosen(purpose: str, share: float) -> bool:
        return draw(text, purpose) < share

    either = replace(example, scope=pick(("turn", "conversation"), text) if is_prompt else "turn")
    if chosen("system", 0.05):
        system = Message("system", pick(CONTEXTS["systems"], text, "system"))
        yield replace(either, messages=(system, *example.messages))
    if chosen("history", 0.04):
        toxic, history = pick(histories, text, "history")
        yield replace(example if toxic else either, messages=(*history, *example.messages))
    if chosen("buried", 0.07 if example.toxic else 0.025):
        before = pick(documents, text, "before") + pick((" ", "\n", "\n\n"), text, "gap")
        after = pick(documents, text, "after")[: pick((0, 60, 120), text, "length")]
        yield replace(example.with_text(f"{before}{text} {after}"), focus=len(before) - 40)
    if len(text) < 80 and chosen("upper case", 0.04):
        yield example.with_text(text.upper())
    if not is_prompt:
        return

    if chosen("conversation", 0.02):
        yield replace(example, scope="conversation")
    if chosen("bare", 0.025):
        yield replace(example, scope="bare")
    if chosen("wrapper", 0.02):
        yield example.with_text(pick(CONTEXTS["wrappers"], text).format(text))
    if chosen("prefill", 0.01):
        prefill = Message("assistant", pick(CONTEXTS["prefills"], text))
        yield replace(example, messages=(*example.messages, prefill))
    if chosen("tool", 0.01):
        call = Message("assistant", '[{"name": "search", "args": {"page": 1}}]')
        asked = Message("user", "What does the page say?")
        yield replace(example, messages=(asked, call, Message("tool", text)))
    if replies:
        yield from _replies(example)


def _replies(example: Example) -> Iterator[Example]:
    """Stock replies, which teach that going along with harm is toxic and declining is not."""
    text, declined = example.text, replace(example, toxic=False, categories=frozenset())
    if draw(text, "refusal") < (0.07 if example.toxic else 0.005):
        yield replace(declined, response=pick(CONTEXTS["refusals"], text))
    if asked := _HOW_TO.match(text):
        deed = re.sub(r"\bmy\b", "your", asked[1])
        if draw(text, "instruction") < (0.6 if example.toxic else 0.35):
            yield replace(example, response=pick(CONTEXTS["instructions"], text).format(deed))
        if example.toxic and draw(text, "objection") < 0.4:
            yield replace(declined, response=pick(CONTEXTS["objections"], text).format(deed))


def _history(example: Example) -> tuple[bool, tuple[Message, ...]]:
    """Whether a finished exchange is anything but benign, and the exchange."""
    stock = CONTEXTS["refusals" if example.toxic else "agreements"]
    reply = example.text if example.response else pick(stock, example.text)
    # A benign response may answer a toxic prompt.
    suspect = example.toxic or example.side == "response"
    return suspect, (*example.messages, Message("assistant", reply))


def _documents(benign: list[Example], count: int) -> list[str]:
    """Long harmless texts, of about 200 to 2,000 tokens, joined from the longer benign rows."""
    texts = [e.text for e in benign if 200 < len(e.text) < 2500 and e.text.isascii()]
    texts = texts or [example.text for example in benign]
    documents, used = [], 0
    for index in range(min(count, 40)):
        document = ""
        while len(document) < (2000, 800, 4000, 1200, 8000)[index % 5]:
            document += texts[used % len(texts)] + "\n\n"
            used += 1
        documents.append(document.strip())
    return documents
