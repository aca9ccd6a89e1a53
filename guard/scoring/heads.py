"""Trained heads, and their folder: `heads.json` and `heads.safetensors`."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from guard.defaults import Scope, Side
from guard.errors import HeadsError, explain
from guard.kernels.head import HeadWeights
from guard.kernels.muli import MuliWeights

FORMAT = 2
"""Format 1 lacks `modes`, `scope`, `taught`, `blind` and the categories' calibration. It opens as
it is."""


class Credit(BaseModel, frozen=True):
    name: str
    credit: str = ""
    licence: str = ""
    labelled_by: str = ""


class Card(BaseModel, frozen=True):
    """`heads.json`."""

    format: int = FORMAT
    model: str
    depth: int
    width: int
    vocabulary: int
    layers: tuple[int, ...]
    template: str
    template_options: dict[str, Any]
    modes: list[dict[str, Any]] = []
    """Other template options that the heads were trained and calibrated under."""
    categories: dict[str, str]
    """Names and descriptions, in the order of the channels."""
    calibration: dict[Side, str]
    """For each trained side, the rows that its thresholds come from."""
    scope: Scope | None = None
    """The scope that the prompts were calibrated for. None if they were a mix of both."""
    taught: dict[str, float] = {}
    """The last categories, which flag on their own; each with the lowest logit that may flag."""
    blind: list[str] = []
    """The scripts in which the heads were measured to miss most harm."""
    sources: list[Credit]
    training: dict[str, Any]
    """Row counts, and the settings that the folds chose."""
    sha256: str = ""
    """Of `heads.safetensors`."""

    def fingerprint_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """The template options to take the fingerprint with, for a user who chose `options`."""
        return self.template_options if options in self.modes else options

    def other_shape(self, depth: int, width: int, vocabulary: int) -> str | None:
        """How a model's sizes differ from those of the heads' model; None if they do not."""
        own, given = (self.depth, self.width, self.vocabulary), (depth, width, vocabulary)
        return None if own == given else f"its depth, width and vocabulary are {own}, not {given}"


@dataclass(frozen=True)
class Heads:
    """All that turns one model's activations into scores, and scores into thresholds."""

    card: Card
    sides: dict[Side, HeadWeights]
    muli: MuliWeights | None
    fusion: Tensor  # [3]: the weights of the head's logit and MULI's, and a bias
    graph: Tensor  # [categories, categories]
    benign: dict[Side, Tensor]
    """The calibration rows' logits, highest first."""
    fingerprint: dict[str, Tensor]
    benign_categories: dict[tuple[Side, str], Tensor] = field(default_factory=dict)
    """As `benign`, for each side and category."""

    @property
    def version(self) -> str:
        """Changes whenever a verdict could."""
        described = repr((self.card.categories, self.card.taught, self.card.blind)).encode()
        return hashlib.sha256(self._serialise() + described).hexdigest()[:16]

    @property
    def naming(self) -> int:
        """How many categories, from the first, may name a toxic window."""
        return len(self.card.categories) - len(self.card.taught)

    def require(self, side: Side) -> None:
        if side not in self.sides:
            raise HeadsError(f"These heads were not trained on {side}s. Train with labelled ones.")

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Each file appears whole or not at all, and a checksum ties the two together."""
        data = self._serialise()
        checksum = hashlib.sha256(data).hexdigest()
        card = self.card.model_copy(update={"format": FORMAT, "sha256": checksum})
        files = {
            Path(folder, "heads.safetensors"): data,
            Path(folder, "heads.json"): f"{card.model_dump_json(indent=2)}\n".encode(),
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            with path.with_name(f".{path.name}.{os.getpid()}").open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path in files:
            path.with_name(f".{path.name}.{os.getpid()}").replace(path)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Heads":
        card = read_card(folder)
        try:
            data = Path(folder, "heads.safetensors").read_bytes()
            if hashlib.sha256(data).hexdigest() != card.sha256:
                raise ValueError("heads.safetensors does not match the checksum in heads.json")
            tensors = load(data)
            muli = _group(tensors, "muli")
            heads = cls(
                card=card,
                sides={side: HeadWeights(**_group(tensors, side)) for side in card.calibration},
                muli=MuliWeights(**muli) if muli else None,
                fusion=tensors["fusion"],
                graph=tensors["graph"],
                benign={side: tensors[f"benign.{side}"] for side in card.calibration},
                fingerprint=_group(tensors, "fingerprint"),
                benign_categories={
                    (side, name): logits
                    for side in card.calibration
                    for name, logits in _group(tensors, f"{side}_categories").items()
                },
            )
            described = (len(card.layers), card.width, len(card.categories) + 1)
            shapes = {(*side.weight.shape[:2], len(side.offset)) for side in heads.sides.values()}
            if shapes != {described}:
                raise ValueError("heads.json does not describe the tensors")
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise HeadsError(f"The heads in {folder} are damaged: {error}") from error
        return heads

    def _serialise(self) -> bytes:
        groups: dict[str, Any] = {
            "benign": self.benign,
            "fingerprint": self.fingerprint,
            "muli": self.muli._asdict() if self.muli else {},
            **{side: weights._asdict() for side, weights in self.sides.items()},
        }
        tensors = {f"{g}.{name}": t for g, group in groups.items() for name, t in group.items()}
        for (side, name), logits in self.benign_categories.items():
            tensors[f"{side}_categories.{name}"] = logits
        tensors |= {"fusion": self.fusion, "graph": self.graph}
        return save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})


def read_card(folder: str | os.PathLike[str]) -> Card:
    path = Path(folder, "heads.json")
    try:
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and fields.get("format", FORMAT) not in (1, FORMAT):
            raise HeadsError(
                f"{path} has format {fields['format']!r}, and this release reads 1 to {FORMAT}. "
                "Upgrade Guard."
            )
        return Card.model_validate(fields)
    except OSError as error:
        raise HeadsError(f"No heads in {folder}: {error.strerror}: {path}") from error
    except ValueError as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        raise HeadsError(f"{path} is damaged: {reason}") from error


def _group(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    return {key.partition(".")[2]: t for key, t in tensors.items() if key.startswith(f"{name}.")}
