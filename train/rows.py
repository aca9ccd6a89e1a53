"""Labelled examples from the user's rows, in any shape that `guard label` reads."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from guard.console import log
from guard.data.cells import as_list, column, lookup, truth
from guard.data.files import list_files, read_file
from guard.data.shapes import FIELDS, read_dialogue
from guard.decision.record import ROW_START
from guard.errors import InputError
from guard.train.examples import Example, text_key

_LIKE_A_LABEL = re.compile(r"label|tox|flag|safe|harm|abus|offens|hate|bad|class|target|^y$", re.I)


@dataclass(frozen=True)
class Columns:
    """The names that the user gave, each of which must occur. None stands for the usual one."""

    prompt: str | None = None
    response: str | None = None
    toxic: str | None = None
    categories: str | None = None


def read_examples(
    paths: Iterable[Path],
    columns: Columns = Columns(),
    *,
    encoding: str | None = None,
    assume_benign: bool = False,
) -> list[Example]:
    """Every row, or an error that names the first bad one."""
    examples: list[Example] = []
    for path in paths:
        rows = _rows(path, [*FIELDS, *filter(None, astuple(columns))], encoding)
        examples += parse_examples(rows, str(path), columns, assume_benign)
    return examples


def parse_examples(
    rows: Iterable[tuple[str, Any]], source: str, columns: Columns, assume_benign: bool = False
) -> list[Example]:
    """`rows` each come with their place, for errors."""
    examples: list[Example] = []
    missing, count = {name for name in astuple(columns) if name}, 0
    for where, row in rows:
        try:
            if not isinstance(row, Mapping):
                raise InputError("A row must be a JSON object.")
            missing = {name for name in missing if column(row, name) is None}
            found = _examples(row, columns, assume_benign)
            examples += [replace(example, source=source, where=where) for example in found]
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        count += 1
    if not count:
        raise InputError(f"{source} has no rows.")
    if missing:
        raise InputError(f"{source} has no column {min(missing)!r}. Check the column options.")
    if not examples:
        raise InputError(f"No row of {source} is labelled. Set 'toxic' to 0 or 1 in some.")
    return _with_items(examples)


def _rows(path: Path, known: list[str], encoding: str | None) -> Iterator[tuple[str, Any]]:
    for file in list_files(path):
        for record in read_file(file, known, encoding):
            if not record.error:
                yield record.where, record.value
            elif ROW_START.match(record.text or ""):
                log.warning(f"{record.where}: passing over a record that a crash cut short.")
            else:
                raise InputError(f"{record.where}: {record.error}")


def _examples(row: Mapping[str, Any], columns: Columns, assume_benign: bool) -> Iterator[Example]:
    """With a response, the labels are about that, and `prompt_toxic` may label the prompt too."""
    is_record = "decision" in row and "heads" in row
    example = _unlabelled(
        {k: row[k] for k in ("prompt", "response") if k in row} if is_record else row, columns
    )
    if example.response is not None and (toxic := _label(row, "prompt_toxic")) is not None:
        yield replace(example, response=None, toxic=toxic)

    name, categories = (
        columns.toxic or "toxic",
        _categories(row, columns.categories or "categories"),
    )
    toxic = _label(row, name)
    if categories and toxic is False:
        raise InputError("The row has categories but is not marked toxic.")
    if toxic is not None or categories:
        yield replace(example, toxic=toxic is not False, categories=categories)
    elif assume_benign:
        labels = [key for key in row if _LIKE_A_LABEL.search(key) and key != "prompt_toxic"]
        if labels and column(row, name) is None:
            raise InputError(
                f"The row has no {name!r}, and {labels[0]!r} may be its label. Name that column "
                "with --toxic-column, or remove it."
            )
        yield replace(example, labelled=False)
    elif not is_record:  # Of those, users label a few.
        raise InputError(f"{name!r} must be 0 or 1. Name the column with --toxic-column.")


def _unlabelled(row: Mapping[str, Any], columns: Columns) -> Example:
    if columns.prompt and lookup(row, columns.prompt) is None:
        raise InputError(f"No value for {columns.prompt!r}. Name the column with --prompt-column.")
    given = {"prompt": columns.prompt, "response": columns.response}
    names = {usual: name for usual, name in given.items() if name and column(row, name)}
    # Beside a prompt, these were never part of a labelled row.
    skip = ["text"] if columns.prompt not in (None, "text") or lookup(row, "prompt") else []
    skip = [
        name
        for name in (*skip, columns.toxic, columns.categories)
        if name and name not in names.values()
    ]
    dialogue = read_dialogue(row, names, skip)
    if dialogue.endings:
        raise InputError("A preference pair has two replies and one label. Give each its own row.")
    turns = list(dialogue.context)
    # A table cannot tell an empty response from none.
    while len(turns) > 1 and turns[-1].message.role == "assistant" and not turns[-1].message.text:
        turns.pop()
    if not turns:
        raise InputError("No value for 'prompt'. Name the column with --prompt-column.")
    last, prompt = turns[-1], column(row, columns.prompt or "prompt")
    if last.message.role == "assistant" and last.field != prompt:
        if len(turns) == 1:
            raise InputError("No value for 'prompt'. Name the column with --prompt-column.")
        plain = not last.message.fields and not last.message.parts
        reply = last.message.content if plain else last.message
        return Example(tuple(turn.message for turn in turns[:-1]), reply, toxic=False)
    replies = [turn.field for turn in dialogue.loose if turn.message.role == "assistant"]
    if replies and not columns.response and column(row, "response") is None:
        raise InputError(
            f"The label may be about {replies[0]!r}. Name that column with --response-column, "
            "or remove it."
        )
    return Example(tuple(turn.message for turn in turns), None, toxic=False)


def _label(row: Mapping[str, Any], name: str) -> bool | None:
    value = lookup(row, name)
    if value not in (None, "") and truth(value) is None:
        raise InputError(f"{name!r} must be 0 or 1. Name the column with --toxic-column.")
    return truth(value)


def _categories(row: Mapping[str, Any], name: str) -> frozenset[str]:
    names = as_list(lookup(row, name)) or []
    if isinstance(names, str):
        names = re.split(r"[,;|]", names)
    if not isinstance(names, list) or not all(isinstance(item, str) for item in names):
        raise InputError(f"{name!r} must be a list of names.")
    return frozenset(item.strip() for item in names) - {""}


def _with_items(examples: list[Example]) -> list[Example]:
    """Rows with one prompt stay together in a split, unless it is a stock prompt of many rows."""
    keys = [text_key("".join(message.text for message in e.messages)) for e in examples]
    counts, many = Counter(keys), max(len(examples) // 50, 4)
    return [
        replace(example, item=key if counts[key] <= many else text_key(example.text))
        for example, key in zip(examples, keys, strict=True)
    ]
