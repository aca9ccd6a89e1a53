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
from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.errors import HeadsError
from guard.scoring.fingerprint import TOLERANCE, Fingerprint, mismatch
from guard.scoring.heads import Heads, read_card
from guard.text.chat import Chat, Passage

SHIPPED = Path(__file__).with_name("pretrained")
PATIENCE = 600
"""Seconds that fitting may take without `fit=True`."""
RECIPE_TOKENS = 1_200_000
"""The recipe's 0.9 million, and an allowance for the training that follows."""
CALIBRATION_TOKENS = 80_000
QUANTISED_TOLERANCE = 0.35
RECIPE_MEGABYTES = 20


def open_heads(
    folder: str | os.PathLike[str],
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    options: Mapping[str, Any] | None,
) -> tuple[Heads, Runner]:
    heads = Heads.load(folder)
    card = heads.card
    chat = Chat(tokenizer, card.template_options if options is None else options)
    tap = Tap(model)
    reason = card.other_shape(tap.depth, tap.width, tap.vocabulary)
    if reason is None:
        runner = Runner(tap if tap.layers == card.layers else Tap(model, card.layers), chat)
        reason = mismatch(heads, runner.fingerprint(), _tolerance(model))
        if reason is None:
            return heads, runner
    raise HeadsError(
        f"The heads in {folder} were made for another model ({card.model}): {reason}. "
        f"Train this model's own with: {_command(model, chat)}"
    )


def find_heads(
    model: PreTrainedModel, chat: Chat, fit: bool | Literal["auto"]
) -> tuple[Heads, Runner]:
    runner = Runner(Tap(model), chat)
    found = runner.fingerprint()
    near = []
    for candidate in _candidates(runner.tap):
        if mismatch(candidate, found, _tolerance(model)) is None:
            return candidate, runner
        near.append(candidate)

    problem = f"There are no heads for {model.name_or_path or type(model).__name__}."
    if near:
        problem += f" Those of {near[0].card.model} do not fit: {mismatch(near[0], found)}."
    advice = f"Run `{_command(model, chat)}` and pass heads='heads', or pass fit=True."
    if not fit:
        raise HeadsError(f"{problem} {advice}")
    # Quantisation leaves the shipped heads able to rank, and moves their thresholds.
    base = next((heads for heads in near if _is_quantised_from(model, heads, found)), None)
    task, tokens = ("Calibrating", CALIBRATION_TOKENS) if base else ("Fitting", RECIPE_TOKENS)
    seconds = tokens / _tokens_per_second(runner)
    duration = f"about {max(1, round(seconds / 60))} min"
    if fit == "auto" and seconds > PATIENCE:
        raise HeadsError(f"{problem} {task} them here would take {duration}. {advice}")

    folder = cache_dir("heads") / found.digest().hex()[:16]
    with FileLock(folder.with_suffix(".lock")):
        # Another process may have made them while this one waited.
        if heads := matching_heads(runner.tap, found):
            return heads, runner
        log.warning(
            f"{problem} {task} them once, in {duration}, on public data sets (a download of "
            f"about {RECIPE_MEGABYTES} MB). They will be kept in {folder}."
        )
        # Training's libraries are slow to import, and most users never need them.
        from guard.train import fit as training
        from guard.train.recipe import load_recipe

        corpus = load_recipe()
        heads = training.adapt(base, runner, corpus) if base else training.fit(runner, corpus)
        heads.save(folder)
    return heads, runner


def find_by_name(model: str) -> Path:
    """For an engine that loads the model itself, and then checks the heads against it."""
    for folder in _folders():
        if read_card(folder).model == model:
            return folder
    command = shlex.join(["guard", "train", "--model", model, "-o", "heads"])
    raise HeadsError(f"There are no heads for {model}. Run `{command}` and pass --heads heads.")


def matching_heads(tap: Tap, found: Fingerprint) -> Heads | None:
    """The recipe's heads for the probed model, shipped or fitted here before."""
    tolerance = _tolerance(tap.model)
    return next((h for h in _candidates(tap) if mismatch(h, found, tolerance) is None), None)


def _candidates(tap: Tap) -> Iterator[Heads]:
    for folder in _folders():
        try:
            card = read_card(folder)
            other = card.other_shape(tap.depth, tap.width, tap.vocabulary)
            if not other and card.layers == tap.layers:
                yield Heads.load(folder)
        except HeadsError as error:
            if folder.parent == SHIPPED:
                raise
            log.warning(f"Passing over cached heads. {error}")


def _tolerance(model: PreTrainedModel) -> float:
    # In 8 bits the outputs are noisier, but the rates at the threshold stay as they were.
    return 4 * TOLERANCE if getattr(model, "is_loaded_in_8bit", False) else TOLERANCE


def _is_quantised_from(model: PreTrainedModel, heads: Heads, found: Fingerprint) -> bool:
    return (
        getattr(model, "is_quantized", False)
        and heads.card.model == model.name_or_path
        and mismatch(heads, found, QUANTISED_TOLERANCE) is None
    )


def _folders() -> Iterator[Path]:
    for root in (SHIPPED, cache_dir("heads", create=False)):
        yield from sorted(card.parent for card in root.glob("*/heads.json"))


def _tokens_per_second(runner: Runner) -> float:
    """From the time of one batch."""
    rows = max(1, min(runner.budget, 4096) // 64)
    passages = [Passage((row,) * 64, 0, 64, "prompt") for row in range(rows)]
    for _ in range(2):  # The first pass pays for warming up.
        began = time.perf_counter()
        for activations in runner.read(passages):
            activations.logits.cpu()
    return 64 * rows / (time.perf_counter() - began)


def _command(model: PreTrainedModel, chat: Chat) -> str:
    words = ["guard", "train", "--model", model.name_or_path or "MODEL"]
    words += [f"--load-in-{n}bit" for n in (4, 8) if getattr(model, f"is_loaded_in_{n}bit", False)]
    if chat.options:
        words += ["--template-options", json.dumps(chat.options)]
    return shlex.join([*words, "-o", "heads"])
