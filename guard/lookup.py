"""Finds the heads that belong to a model, and adapts or fits them when there are none."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from huggingface_hub import snapshot_download
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from guard.console import log
from guard.defaults import SHIPPED, cache_dir
from guard.engine.model import model_name
from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.errors import HeadsError
from guard.scoring.fingerprint import TOLERANCE, Fingerprint, drift, mismatch
from guard.scoring.heads import Heads, read_card
from guard.text.chat import Chat

PATIENCE = 600
"""Seconds that fitting may take without `fit=True`."""
RECIPE_MEGABYTES = 40
QUICK_TOKENS = 60_000


def heads_folder(name: str | os.PathLike[str]) -> Path:
    """A folder as it is, or a hub id's download."""
    path = Path(name)
    if path.parent.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path.as_posix()):
        return path
    try:
        return Path(snapshot_download(path.as_posix(), allow_patterns="heads.*"))
    except (OSError, ValueError) as error:
        raise HeadsError(
            f"No heads in {name}: it is no folder, and the hub says: {error}"
        ) from error


def open_heads(
    name: str | os.PathLike[str],
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    options: Mapping[str, Any] | None,
) -> tuple[Heads, Runner]:
    heads = Heads.load(heads_folder(name))
    chat = Chat(tokenizer, heads.card.template_options if options is None else options)
    search = Search(model, chat)
    if reason := search.mismatch(heads):
        raise HeadsError(
            f"The heads in {name} were made for another model ({heads.card.model}): {reason}. "
            f"To train this model's own, {_command(model, chat)}."
        )
    return heads, search.runner(heads)


def check_again(heads: Heads, runner: Runner) -> Runner:
    """A new runner for a model that has changed, if the heads still fit it."""
    search = Search(runner.tap.model, runner.chat)
    if reason := search.mismatch(heads):
        raise HeadsError(
            f"The model has changed since this guard was made, and its heads no longer fit: "
            f"{reason}. Create a new Guard(model), which adapts them where it can."
        )
    return search.runner(heads)


def find_heads(
    model: PreTrainedModel, chat: Chat, fit: bool | Literal["auto"]
) -> tuple[Heads, Runner]:
    search = Search(model, chat)
    heads = Heads.load(find_or_make(search, fit))
    return heads, search.runner(heads)


def find_by_name(model: str, options: Mapping[str, Any]) -> Path | None:
    """Shipped heads, for an engine that loads the model itself and then checks them."""
    for path in SHIPPED.glob("*/heads.json"):
        card = read_card(path.parent)
        if card.model == model and options in (card.template_options, *card.modes):
            return path.parent
    return None


class Search:
    """Holds stored heads against one model, with one pass for each choice of layers."""

    def __init__(self, model: PreTrainedModel, chat: Chat) -> None:
        self.model, self.chat, self.tap = model, chat, Tap(model)
        self._runners = {self.tap.layers: Runner(self.tap, chat)}
        self._fingerprints: dict[tuple[Runner, bool], Fingerprint] = {}
        self.near: dict[Path, Heads] = {}
        """The heads that `find` passed over, though their model has this one's shape."""

    def runner(self, heads: Heads | None = None) -> Runner:
        layers = heads.card.layers if heads else self.tap.layers
        if layers not in self._runners:
            self._runners[layers] = Runner(Tap(self.model, layers), self.chat)
        return self._runners[layers]

    def fingerprint(self, heads: Heads | None = None) -> Fingerprint:
        runner, card = self.runner(heads), heads.card if heads else None
        key = runner, card is not None and self.chat.options in card.modes
        if key not in self._fingerprints:
            self._fingerprints[key] = runner.fingerprint(card)
        return self._fingerprints[key]

    def mismatch(self, heads: Heads) -> str | None:
        # In 8 bits the outputs are noisier, but the rates at the threshold stay as they were.
        tolerance = 4 * TOLERANCE if getattr(self.model, "is_loaded_in_8bit", False) else TOLERANCE
        shape = heads.card.other_shape(self.tap.depth, self.tap.width, self.tap.vocabulary)
        return shape or mismatch(heads, self.fingerprint(heads), tolerance)

    def find(self) -> Path | None:
        """The recipe's heads for this model, shipped or made here before."""
        for folder, heads in self._candidates():
            if self.mismatch(heads) is None:
                return folder
            self.near[folder] = heads
        return None

    def nearest(self) -> Heads | None:
        def distance(heads: Heads) -> float:
            found = self.fingerprint(heads).outputs(heads.sides, heads.muli)
            comparable = found["channels"].shape == heads.fingerprint["channels"].shape
            return drift(heads.fingerprint, found) if comparable else float("inf")

        return min(self.near.values(), key=distance, default=None)

    def _candidates(self) -> Iterator[tuple[Path, Heads]]:
        for root in (SHIPPED, cache_dir("heads", create=False)):
            for folder in sorted(card.parent for card in root.glob("*/heads.json")):
                try:
                    shape = (self.tap.depth, self.tap.width, self.tap.vocabulary)
                    if folder not in self.near and not read_card(folder).other_shape(*shape):
                        yield folder, Heads.load(folder)
                except HeadsError as error:
                    if root == SHIPPED:
                        raise
                    log.warning(f"Passing over cached heads. {error}")


def find_or_make(search: Search, fit: bool | Literal["auto"]) -> Path:
    if found := search.find():
        return found
    model, base = search.model, search.nearest()
    problem = f"There are no heads for {model_name(model) or f'this {type(model).__name__}'}."
    if base:
        problem += f" Those of {base.card.model} do not fit: {search.mismatch(base)}."
    advice = f"Pass fit=True, or {_command(model, search.chat)} and pass heads='heads'."
    if not fit:
        raise HeadsError(f"{problem} {advice}")
    # Training's libraries are slow to import, and most users never need them.
    from guard.train import adapt, cost, recipe
    from guard.train import fit as training

    # Fine-tuning and quantisation often leave heads able to rank, and only move their thresholds.
    if base and not adapt.still_ranks(base, search.runner(base)):
        base = None
    runner = search.runner(base)
    task, estimate = (
        ("Adapting", cost.of_adapting(runner)) if base else ("Fitting", cost.of_fitting(runner))
    )
    if fit == "auto" and estimate.seconds > PATIENCE:
        quick = "" if base else f" With --tokens {QUICK_TOKENS}, it reads a tenth as much."
        raise HeadsError(f"{problem} {task} them here would take {estimate}. {advice}{quick}")

    folder = cache_dir("heads") / search.fingerprint().digest().hex()[:16]
    with FileLock(folder.with_suffix(".lock")):
        # Another process may have made them while this one waited.
        if found := search.find():
            return found
        log.warning(
            f"{problem} {task} them once, in {estimate}, on public data sets (a download of "
            f"about {RECIPE_MEGABYTES} MB). They will be kept in {folder}."
        )
        corpus = recipe.load_recipe()
        (adapt.adapt(base, runner, corpus) if base else training.fit(runner, corpus)).save(folder)
    return folder


def _command(model: PreTrainedModel, chat: Chat) -> str:
    name = model_name(model)
    words = ["guard", "train", "--model", name or "saved"]
    words += [f"--load-in-{n}bit" for n in (4, 8) if getattr(model, f"is_loaded_in_{n}bit", False)]
    if chat.options:
        words += ["--template-options", json.dumps(chat.options)]
    what = "adapter" if getattr(model, "peft_config", None) else "model"
    first = "" if name else f"save the {what} with save_pretrained('saved'), "
    return f"{first}run `{shlex.join([*words, '-o', 'heads'])}`"
