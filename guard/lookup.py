"""Finds the heads that belong to a model, and fits them when there are none."""

import json
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from guard.console import log
from guard.defaults import cache_dir
from guard.errors import HeadsError
from guard.runtime.chat import Chat, Passage
from guard.runtime.fingerprint import Probe, mismatch, probe
from guard.runtime.heads import Card, Heads, read_card
from guard.runtime.reader import Reader
from guard.runtime.tap import Tap

SHIPPED = Path(__file__).with_name("pretrained")
PATIENCE = 600
"""Seconds that fitting may take without `fit=True`."""
RECIPE_TOKENS = 800_000
RECIPE_MEGABYTES = 20


def open_heads(
    folder: str | os.PathLike[str],
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    options: Mapping[str, Any] | None,
) -> tuple[Heads, Reader]:
    heads = Heads.load(folder)
    card = heads.card
    chat = Chat(tokenizer, card.template_options if options is None else options)
    tap = Tap(model)
    reason = _other_shape(card, tap)
    if reason is None:
        reader = Reader(tap if tap.layers == card.layers else Tap(model, card.layers), chat)
        reason = mismatch(heads, probe(reader))
        if reason is None:
            return heads, reader
    raise HeadsError(
        f"The heads in {folder} were made for another model ({card.model}): {reason}. "
        f"Train this model's own with: {_command(model, chat)}"
    )


def find_heads(
    model: PreTrainedModel, chat: Chat, fit: bool | Literal["auto"]
) -> tuple[Heads, Reader]:
    reader = Reader(Tap(model), chat)
    found = probe(reader)
    reasons: list[str] = []
    if heads := _search(reader.tap, found, reasons):
        return heads, reader
    problem = f"There are no heads for {model.name_or_path or type(model).__name__}."
    problem = " ".join([problem, *reasons[:1]])
    advice = f"Run `{_command(model, chat)}` and pass heads='heads', or pass fit=True."
    if not fit:
        raise HeadsError(f"{problem} {advice}")
    seconds = _estimate(reader)
    duration = f"about {max(1, round(seconds / 60))} min"
    if fit == "auto" and seconds > PATIENCE:
        raise HeadsError(f"{problem} Fitting them here would take {duration}. {advice}")

    folder = cache_dir("heads") / found.digest().hex()[:16]
    with FileLock(folder.with_suffix(".lock")):
        # Another process may have fitted them while this one waited.
        if heads := _search(reader.tap, found, []):
            return heads, reader
        log.warning(
            f"{problem} Fitting them once, in {duration}, from public data sets (a download of "
            f"about {RECIPE_MEGABYTES} MB). They will be kept in {folder}."
        )
        from guard.train.fit import fit as fit_heads
        from guard.train.recipe import load_recipe

        heads = fit_heads(reader, load_recipe())
        heads.save(folder)
    return heads, reader


def find_by_name(model: str) -> Path:
    """For an engine that loads the model itself, and then checks the heads against it."""
    for folder in _folders():
        if read_card(folder).model == model:
            return folder
    command = shlex.join(["guard", "train", "--model", model, "-o", "heads"])
    raise HeadsError(f"There are no heads for {model}. Run `{command}` and pass --heads heads.")


def _search(tap: Tap, found: Probe, reasons: list[str]) -> Heads | None:
    for folder in _folders():
        try:
            card = read_card(folder)
            if _other_shape(card, tap) or card.layers != tap.layers:
                continue
            heads = Heads.load(folder)
        except HeadsError as error:
            if folder.parent == SHIPPED:
                raise
            log.warning(f"Passing over cached heads. {error}")
            continue
        if (reason := mismatch(heads, found)) is None:
            return heads
        reasons.append(f"Those of {card.model} do not fit: {reason}.")
    return None


def _folders() -> Iterator[Path]:
    for root in (SHIPPED, cache_dir("heads", create=False)):
        yield from sorted(card.parent for card in root.glob("*/heads.json"))


def _other_shape(card: Card, tap: Tap) -> str | None:
    theirs, ours = (card.depth, card.width, card.vocabulary), (tap.depth, tap.width, tap.vocabulary)
    return None if theirs == ours else f"its depth, width and vocabulary are {theirs}, not {ours}"


def _estimate(reader: Reader) -> float:
    """Seconds to read the recipe, from the time of one batch, and half as much again to train."""
    rows = max(1, min(reader.budget, 4096) // 64)
    passages = [Passage((row,) * 64, 0, 64, "prompt") for row in range(rows)]
    began = time.perf_counter()
    for reading in reader.read(passages):
        reading.logits.cpu()
    return 1.5 * (time.perf_counter() - began) * RECIPE_TOKENS / (64 * rows)


def _command(model: PreTrainedModel, chat: Chat) -> str:
    words = ["guard", "train", "--model", model.name_or_path or "MODEL"]
    words += [f"--load-in-{n}bit" for n in (4, 8) if getattr(model, f"is_loaded_in_{n}bit", False)]
    if chat.options:
        words += ["--template-options", json.dumps(chat.options)]
    return shlex.join([*words, "-o", "heads"])
