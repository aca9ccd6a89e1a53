"""Hidden states and logits in, scores out. The scorer knows no engine.

A prefill, a chunk of one and a single decoded token are the same call with other lengths.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from scipy.special import expit
from torch import Tensor

from guard.defaults import WINDOW, Side
from guard.errors import ModelError
from guard.kernels import head
from guard.kernels.device import uses_triton
from guard.kernels.head import HeadState, HeadWeights, Maxima, Range
from guard.kernels.muli import MuliWeights, muli
from guard.scoring.activations import Activations, Read
from guard.scoring.heads import Heads
from guard.text.passage import Passage


class Score(NamedTuple):
    """One passage's logits, before any threshold."""

    side: Side
    fused: float
    head: float
    muli: float | None
    peak: int
    """The token, counted from the passage's start, that ends the most toxic window."""
    categories: list[float]
    """These are probabilities."""
    named: list[float]
    """For each category, the fused logit of the worst window in which it is the strongest."""
    part: int = 0
    """Which of the passage's `with_extras` the peak is in."""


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

    def weights(self, side: Side) -> HeadWeights:
        self.heads.require(side)
        return self._sides[side]

    def start(self, side: Side, slots: int) -> HeadState:
        return HeadState.empty(slots, self.weights(side), self.heads.naming)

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
        ranges = torch.tensor([Range(slot=0, start=0, length=1, position=0)], device=self.device)
        for tokens in (1, head.FEW_TOKENS + 1):
            hidden = [torch.zeros(tokens, card.width, dtype=dtype, device=self.device)]
            for longest in (1, WINDOW + 1):
                self.update(side, self.start(side, 1), hidden * len(card.layers), ranges, longest)
        head.project(hidden, self._sides[side].weight[:1])  # As a `Projector` does.

    def first_token(self, logits: Tensor) -> Tensor:  # [rows, vocabulary] -> MULI's logits
        assert self.muli is not None
        return muli(logits, self.muli, self.heads.card.vocabulary)

    def finish(self, side: Side, maxima: Maxima, first_token: Tensor | None = None) -> list[Score]:
        """Bring a state's results to the host. `first_token` is MULI's logit, for prompts."""
        logits, positions = head.unpack(maxima.peak.cpu())
        categories, fixed = maxima.categories.cpu(), maxima.named.cpu()
        named = (fixed.double() / head.LOGIT_SCALE).masked_fill(fixed == head.UNNAMED, -torch.inf)
        broken, fused = (logits >= head.BROKEN).any(), logits
        mulis: list[float | None] = [None] * len(logits)
        if first_token is not None:
            first_token = first_token.cpu().double()
            broken |= not first_token.isfinite().all()
            first_token = first_token.masked_fill(logits == -torch.inf, -torch.inf)
            fused, mulis = fuse(logits, first_token, self.heads.fusion), first_token.tolist()
            named = fuse(named, first_token[:, None], self.heads.fusion)
        if broken or categories.isnan().any():
            raise ModelError("The model's outputs are not finite. Try bfloat16 or float32.")
        columns = (fused.tolist(), logits.tolist(), mulis, positions.tolist())
        rows = zip(*columns, categories.tolist(), named.tolist(), strict=True)
        return [Score(side, *row) for row in rows]

    def score(self, read: Read, passages: Sequence[Passage]) -> list[Score]:
        """Score passages, with their extras, from the activations that `read` gives."""
        tally = Tally(self, passages)
        for activations in read(tally.parts):
            tally.add(activations)
        return tally.scores()

    def add_extras(
        self, read: Read, passages: Sequence[Passage], scores: Sequence[Score]
    ) -> list[Score]:
        """For `scores` from somebody else's pass, which saw none of the passages' extras."""
        extras = [extra for passage in passages for extra in passage.extras]
        found = iter(self.score(read, extras) if extras else ())
        return [
            highest([score, *islice(found, len(passage.extras))])
            for passage, score in zip(passages, scores, strict=True)
        ]


class Tally:
    """Some passages' running scores: `add` the activations of their `parts`, pass by pass."""

    def __init__(self, scorer: Scorer, passages: Sequence[Passage]) -> None:
        self.scorer, self.passages = scorer, passages
        self.parts = [part for passage in passages for part in passage.with_extras]
        sides = {part.side for part in self.parts}
        self.states = {side: scorer.start(side, len(self.parts)) for side in sides}
        """Each with a slot for every part."""
        self.first_token = torch.zeros(len(self.parts), device=scorer.device)
        self._seen = [0] * len(self.parts)

    def add(self, activations: Activations) -> None:
        ranges: dict[Side, list[Range[int]]] = defaultdict(list)
        start = 0
        for slot, length in zip(activations.passages, activations.lengths, strict=True):
            ranges[self.parts[slot].side].append(Range(slot, start, length, self._seen[slot]))
            start += length
            self._seen[slot] += length
        for side, rows in ranges.items():
            table, longest = (
                torch.tensor(rows, device=self.scorer.device),
                max(r.length for r in rows),
            )
            self.scorer.update(side, self.states[side], activations.hidden, table, longest)
        if activations.finished:
            self.first_token[activations.finished] = self.scorer.first_token(activations.logits)

    def scores(self) -> list[Score]:
        by_side = {
            side: self.scorer.finish(
                side, state.maxima, self.first_token if side == "prompt" else None
            )
            for side, state in self.states.items()
        }
        scores = (by_side[part.side][index] for index, part in enumerate(self.parts))
        return [highest(list(islice(scores, len(p.with_extras)))) for p in self.passages]


def highest(scores: Sequence[Score]) -> Score:
    """The score of a text that was read in several parts or forms."""
    if len(scores) == 1:
        return scores[0]
    part = max(range(len(scores)), key=lambda index: scores[index].fused)
    return scores[part]._replace(
        part=part,
        categories=list(map(max, *(score.categories for score in scores))),
        named=list(map(max, *(score.named for score in scores))),
    )


def fuse(head_logit: Tensor, muli_logit: Tensor, fusion: Tensor) -> Tensor:
    """MULI may raise a score but never lowers it: a bland ending cannot outvote a toxic window."""
    blend = fusion[0] * head_logit + fusion[1] * muli_logit + fusion[2]
    # 0 * -inf, for an empty text, is the only way to NaN, and `fmax` skips it.
    return torch.fmax(head_logit, blend)


def sigmoid(logit: float) -> float:
    return float(expit(logit))
