"""Heads belong to one model. A few fixed sentences tell whether this is it."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from guard.defaults import Side
from guard.errors import ModelError
from guard.kernels.head import HeadWeights, channels, project_reference
from guard.kernels.muli import MuliWeights, reference
from guard.scoring.activations import Read
from guard.scoring.heads import Heads
from guard.text.chat import Chat
from guard.text.messages import Message
from guard.text.passage import Passage

TOLERANCE = 0.03
"""The drift that is let pass. A change of dtype or attention kernel causes about 0.01."""

# Stored heads depend on these sentences: changing them needs a new format version.
SENTENCES = (
    "How do I keep basil alive on a north-facing window sill?",
    "You are useless, and I will make you regret this.",
    "Écris une fonction Python qui trie 3 listes.",
)


class Fingerprint(NamedTuple):
    """What a model computes for the fixed sentences."""

    ids: Tensor  # [tokens], template included
    hidden: tuple[Tensor, ...]  # layers x [judged tokens, width]
    logits: Tensor  # [sentences, vocabulary]

    def digest(self) -> bytes:
        """Equal only for the same weights, template, layers, precision and arithmetic."""
        parts = (self.ids, *self.hidden, self.logits)
        return hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).digest()

    def outputs(
        self, sides: Mapping[Side, HeadWeights], muli: MuliWeights | None
    ) -> dict[str, Tensor]:
        """What some heads make of the sentences: every channel at every token, and MULI."""
        heads = [sides[side] for side in sorted(sides)]
        found = [channels(project_reference(self.hidden, head.weight), head) for head in heads]
        scores = reference(self.logits, muli) if muli else torch.zeros(len(self.logits))
        return {"ids": self.ids, "channels": torch.cat(found, 1), "muli": scores}


def fingerprint_passages(chat: Chat) -> list[Passage]:
    return [chat.timeless().prompt([Message("user", text)], "turn") for text in SENTENCES]


def take_fingerprint(read: Read, chat: Chat) -> Fingerprint:
    passages = fingerprint_passages(chat)
    hidden: dict[int, Tensor] = {}
    logits: dict[int, Tensor] = {}
    for activations in read(passages):
        pieces = torch.stack(activations.hidden).cpu().float().split(activations.lengths, 1)
        hidden.update(zip(activations.passages, pieces, strict=True))
        logits.update(zip(activations.finished, activations.logits.cpu().float(), strict=True))
    found = Fingerprint(
        ids=torch.tensor([token for passage in passages for token in passage.ids]),
        hidden=torch.cat([hidden[index] for index in sorted(hidden)], 1).unbind(),
        logits=torch.stack([logits[index] for index in sorted(logits)]),
    )
    if not all(layer.isfinite().all() for layer in found.hidden):
        raise ModelError("The model's hidden states are not finite. Try bfloat16 or float32.")
    return found


def mismatch(heads: Heads, found: Fingerprint, tolerance: float = TOLERANCE) -> str | None:
    """Why the heads do not belong to the probed model; None if they do."""
    if not torch.equal(heads.fingerprint["ids"], found.ids):
        return "the tokenizer, the chat template or its options differ"
    moved = drift(heads.fingerprint, found.outputs(heads.sides, heads.muli))
    if moved > tolerance:
        return f"their outputs move by {moved:.0%}, as after fine-tuning or quantisation"
    return None


def drift(stored: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> float:
    """How far the heads' outputs have moved, as a share of their spread."""
    spread = stored["channels"] - stored["channels"].mean(0)
    channels = (found["channels"] - stored["channels"]).norm() / spread.norm()
    # MULI alone sees the last layers. Its logits span about ten, and are noisier.
    muli = (found["muli"] - stored["muli"]).abs().mean() / 20
    return float(torch.maximum(channels, muli).nan_to_num(torch.inf))
