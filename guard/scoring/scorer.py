"""Hidden states and logits in, scores out. The scorer knows no engine.

A prefill, a chunk of one and a single decoded token are the same call with other lengths.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from scipy.special import expit
from torch import Tensor

from guard.defaults import Side
from guard.errors import ModelError
from guard.kernels import head
from guard.kernels.device import uses_triton
from guard.kernels.head import HeadState, HeadWeights
from guard.kernels.muli import MuliWeights, muli
from guard.scoring.activations import Read
from guard.scoring.heads import Heads
from guard.text.chat import Passage


class Score(NamedTuple):
    """One passage's logits, before any threshold."""

    side: Side
    fused: float
    head: float
    muli: float | None
    peak: int
    """The token, counted from the passage's start, that ends the most toxic window."""
    categories: list[float]


class Scorer:
    """The heads, on one device."""

    def __init__(self, heads: Heads, device: torch.device) -> None:
        self.heads, self.device = heads, device
        self.muli = heads.muli and MuliWeights(*(part.to(device) for part in heads.muli))
        # The reference multiplies in float32, so give it weights that it need not convert.
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self._sides = {
            side: HeadWeights(weight.to(device, dtype), bias.to(device), offset.to(device))
            for side, (weight, bias, offset) in heads.sides.items()
        }

    @cached_property
    def name(self) -> str:
        return self.heads.digest()

    def weights(self, side: Side) -> HeadWeights:
        self.heads.require(side)
        return self._sides[side]

    def start(self, side: Side, slots: int) -> HeadState:
        return HeadState.empty(slots, self.weights(side))

    def update(
        self, side: Side, state: HeadState, hidden: Sequence[Tensor], ranges: Tensor, longest: int
    ) -> None:
        """See `kernels.head.pool`."""
        head.head(hidden, ranges, longest, self._sides[side], state)

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile each variant of the head's kernels now, so that no later shape has to."""
        card, side = self.heads.card, next(iter(self._sides))
        if not uses_triton(self._sides[side].bias):
            return
        ranges = torch.tensor([[0, 0, 1, 0]], device=self.device)
        for tokens in (1, head.FEW_TOKENS + 1):
            hidden = torch.zeros(tokens, card.width, dtype=dtype, device=self.device)
            self.update(side, self.start(side, 1), [hidden] * len(card.layers), ranges, 1)
        head.project([hidden], self._sides[side].weight[:1])  # As a `Projector` does.

    def first_token(self, logits: Tensor) -> Tensor:  # [rows, vocabulary] -> MULI's logits
        assert self.muli is not None
        return muli(logits, self.muli)

    def finish(
        self, side: Side, peaks: Tensor, categories: Tensor, first_token: Tensor | None = None
    ) -> list[Score]:
        """Bring a state's results to the host. `first_token` is MULI's logit, for prompts."""
        logits, positions = head.unpack(peaks.cpu())
        broken, fused = (logits >= head.BROKEN).any(), logits
        mulis: list[float | None] = [None] * len(logits)
        if first_token is not None:
            first_token = first_token.cpu().double()
            broken |= not first_token.isfinite().all()
            first_token = first_token.masked_fill(logits == -torch.inf, -torch.inf)
            fused, mulis = fuse(logits, first_token, self.heads.fusion), first_token.tolist()
        if broken or categories.isnan().any():
            raise ModelError("The model's outputs are not finite. Try bfloat16 or float32.")
        columns = (fused.tolist(), logits.tolist(), mulis, positions.tolist(), categories.tolist())
        return [Score(side, *row) for row in zip(*columns, strict=True)]

    def score(self, read: Read, passages: Sequence[Passage]) -> list[Score]:
        """Score passages from the readings that `read` gives of them."""
        states, first_token = self.consume(read, passages)
        scores = {
            side: self.finish(side, *state[1:], first_token if side == "prompt" else None)
            for side, state in states.items()
        }
        return [scores[passage.side][index] for index, passage in enumerate(passages)]

    def consume(
        self, read: Read, passages: Sequence[Passage]
    ) -> tuple[dict[Side, HeadState], Tensor]:
        """Each side's state, with a slot for every passage, and MULI's logits."""
        count = len(passages)
        states = {side: self.start(side, count) for side in {p.side for p in passages}}
        first_token = torch.zeros(count, device=self.device)
        seen = [0] * count
        for activations in read(passages):
            ranges: dict[Side, list[tuple[int, int, int, int]]] = {}
            starts = accumulate(activations.lengths, initial=0)
            for index, start, length in zip(
                activations.passages, starts, activations.lengths, strict=False
            ):
                ranges.setdefault(passages[index].side, []).append(
                    (index, start, length, seen[index])
                )
                seen[index] += length
            for side, rows in ranges.items():
                table = torch.tensor(rows, device=self.device)
                self.update(
                    side, states[side], activations.hidden, table, max(row[2] for row in rows)
                )
            if activations.finished:
                first_token[activations.finished] = self.first_token(activations.logits)
        return states, first_token


def fuse(head_logit: Tensor, muli_logit: Tensor, fusion: Tensor) -> Tensor:
    """MULI may raise a score but never lowers it: a bland ending cannot outvote a toxic window."""
    blend = fusion[0] * head_logit + fusion[1] * muli_logit + fusion[2]
    # 0 * -inf, for an empty text, is the only way to NaN, and `fmax` skips it.
    return torch.fmax(head_logit, blend)


def sigmoid(logit: float) -> float:
    return float(expit(logit))
