"""Gradient descent on the rolling-window head, for toxicity and for categories alike."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from guard.console import progress
from guard.defaults import WINDOW
from guard.engine.model import fast_dtype
from guard.kernels.head import attend, rolling_means
from guard.text.passage import Passage
from guard.train.features import Features

BATCH_ROWS = 64
BATCH_TOKENS = 16_384
OFFSET_LEARNING_RATE = 2e-2


class Channels(NamedTuple):
    weight: Tensor  # [width, 2, pairs]: keys, then values
    bias: Tensor  # [2, pairs]
    offset: Tensor  # [outputs]


class Tokens:
    """Some passages' features, standardised, a batch at a time."""

    def __init__(
        self, features: Features, passages: Sequence[Passage], layers: int | None = None
    ) -> None:
        """With `layers`, only so many of the first tapped layers."""
        self.features, self.passages, self.layers = features, passages, layers
        self.device = features.runner.tap.device
        self.dtype = fast_dtype(self.device)
        sample = features.load(passages[:: max(1, len(passages) // 400)])
        hidden = torch.cat([feature.hidden[-64:, :layers] for feature in sample]).flatten(1).float()
        self.mean = hidden.mean(0).to(self.device, self.dtype)
        self.scale = (1 / hidden.std(0).clamp(min=1e-3)).to(self.device)
        self.width = len(self.scale)

    def __len__(self) -> int:
        return len(self.passages)

    def of(self, passages: Sequence[Passage]) -> "Tokens":
        """Other passages, standardised as these are."""
        other = copy.copy(self)
        other.passages = passages
        return other

    def batches(self, order: Iterable[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        tokens = 0
        for row in order:
            batch.append(row)
            tokens += self.passages[row].end - self.passages[row].start
            if len(batch) == BATCH_ROWS or tokens >= BATCH_TOKENS:
                yield batch
                batch, tokens = [], 0
        if batch:
            yield batch

    def load(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        """Centred features [tokens, width], to be scaled through the weights; each token's row."""
        features = self.features.load([self.passages[row] for row in rows])
        hidden = [feature.hidden[:, : self.layers] for feature in features]
        owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(list(map(len, hidden))))
        centred = torch.cat(hidden).flatten(1).to(self.device, self.dtype).sub_(self.mean)
        return centred, owners.to(self.device)

    def fold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The same map on features that are not standardised, with bfloat16 weights."""
        rounded = (weight * self.scale[:, None]).bfloat16()
        return rounded.cpu(), (bias - self.mean.float() @ rounded.float()).cpu()

    def unfold(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `fold`."""
        weight = weight.to(self.device, torch.float32)
        return weight / self.scale[:, None], bias.to(self.device) + self.mean.float() @ weight


class Windows(nn.Module):
    """`outputs` logits, each the running maximum of the sum of `group` channels' window means."""

    feature_dropout = 0.65
    token_dropout = 0.5
    learning_rate = 1e-3
    soft_peaks = False
    """In training, a softmax over the windows replaces their maximum. One spike is then not enough
    to explain a toxic row."""

    def __init__(
        self, tokens: Tokens, outputs: int, group: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.tokens, self.group, self.generator = tokens, group, generator
        pairs = outputs * group
        self.keys = self.random(tokens.width, pairs, deviation=0.1 / tokens.width**0.5)
        self.values = self.random(tokens.width, pairs, deviation=0.1 / tokens.width**0.5)
        self.bias = nn.Parameter(torch.zeros(2 * pairs, device=tokens.device))
        self.offset = nn.Parameter(torch.full((outputs,), -2.0, device=tokens.device))
        self.origin = torch.zeros(tokens.width, 2 * pairs, device=tokens.device)
        """The keys and values count from here, so this is where the penalty draws them."""

    def random(self, *shape: int, deviation: float) -> nn.Parameter:
        noise = torch.randn(shape, generator=self.generator)
        return nn.Parameter(deviation * noise.to(self.tokens.device))

    @torch.no_grad()
    def start_from_zero(self) -> None:
        """With few rows, training would not wear away a random start."""
        self.keys.zero_()
        self.values.zero_()

    def value_vectors(self) -> Tensor:  # [width, pairs]
        return self.values

    def weight(self) -> Tensor:  # [width, 2 * pairs]
        return self.origin + torch.cat([self.keys, self.value_vectors()], 1)

    @torch.no_grad()
    def start_from(self, trained: Channels, output: int) -> None:
        """The inverse of `export`, for one output and as many channels as it has room for."""
        count = min(self.group, trained.bias.shape[1])
        scale = trained.bias.new_tensor([[1], [self.group**0.5]])
        weight, bias = self.tokens.unfold(
            (trained.weight * scale)[..., :count].flatten(1),
            (trained.bias * scale)[:, :count].flatten(),
        )
        columns = torch.arange(len(self.bias)).view(2, -1, self.group)[:, output, :count].flatten()
        self.origin[:, columns], self.bias[columns] = weight, bias
        self.offset[output] = float(trained.offset)

    def forward(self, rows: list[int], tokens: Tokens | None = None) -> Tensor:  # [rows, outputs]
        hidden, owners = (tokens or self.tokens).load(rows)
        scale = self.tokens.scale[:, None]
        if self.training:
            scale = (
                scale * self._keep(len(scale), self.feature_dropout) / (1 - self.feature_dropout)
            )
        weight = self.weight() * scale
        terms = attend((hidden @ weight.to(hidden.dtype)).float() + self.bias)
        if self.training:
            terms = terms * self._keep(len(terms), self.token_dropout)

        # All rows lie in one line, with an empty tail before each so that no window spans two.
        places = torch.arange(len(terms), device=terms.device) + owners * (WINDOW - 1)
        line = terms.new_zeros(len(terms) + len(rows) * (WINDOW - 1), terms.shape[1])
        means = rolling_means(line.index_copy(0, places + WINDOW - 1, terms))[places]
        windows = means.unflatten(1, (-1, self.group)).sum(2) / self.group**0.5
        peaks = windows.new_zeros(len(rows), windows.shape[1]).scatter_reduce(
            0, owners[:, None].expand_as(windows), windows, "amax", include_self=False
        )
        if self.training and self.soft_peaks:
            shares, zeros = (windows - peaks[owners]).detach().exp(), torch.zeros_like(peaks)
            peaks = zeros.index_add(0, owners, shares * windows) / zeros.index_add(
                0, owners, shares
            )
        return torch.add(peaks, self.offset)

    def squared_norms(self) -> Tensor:  # [outputs]
        squares = (self.keys.square() + self.value_vectors().square()).sum(0)
        return squares.view(-1, self.group).sum(1)

    def fit(self, title: str, epochs: int, loss: Callable[[Tensor, list[int]], Tensor]) -> None:
        """`loss` takes a batch's logits and its rows."""
        offsets = [self.bias, self.offset]
        weights = [p for p in self.parameters() if not any(p is other for other in offsets)]
        rates = [self.learning_rate, OFFSET_LEARNING_RATE]
        optimiser = torch.optim.Adam([{"params": weights}, {"params": offsets}], fused=True)
        orders = [torch.randperm(len(self.tokens), generator=self.generator) for _ in range(epochs)]
        batches = [rows for order in orders for rows in self.tokens.batches(order.tolist())]
        self.train()
        with torch.enable_grad(), progress(title, len(batches)) as advance:
            for step, rows in enumerate(batches):
                done = (step + 0.5) / len(batches)
                for group, rate in zip(optimiser.param_groups, rates, strict=True):
                    group["lr"] = rate * min(done / 0.1, (1 - done) / 0.9)
                loss(self(rows), rows).backward()
                optimiser.step()
                optimiser.zero_grad()
                advance(1)
        self.eval()

    @torch.no_grad()
    def predict(self) -> Tensor:  # -> [rows, outputs]
        return torch.cat(
            [self(rows) for rows in self.tokens.batches(range(len(self.tokens)))]
        ).cpu()

    @torch.no_grad()
    def export(self, outputs: slice = slice(None)) -> Channels:
        """Plain tensors, with standardisation and any GCN folded in."""
        half = self.bias.new_tensor([1, self.group**-0.5]).repeat_interleave(self.keys.shape[1])
        weight, bias = self.tokens.fold(self.weight() * half, self.bias * half)
        return Channels(
            weight.unflatten(1, (2, -1, self.group))[:, :, outputs].flatten(2),
            bias.view(2, -1, self.group)[:, outputs].flatten(1),
            self.offset[outputs].cpu(),
        )

    def _keep(self, count: int, dropout: float) -> Tensor:
        return (torch.rand(count, 1, generator=self.generator) > dropout).to(self.tokens.device)


def epochs_for(rows: int, effort: int = 900) -> int:
    """Small sets need more passes to get enough steps; large ones, fewer."""
    return min(max(round(effort / rows**0.5), 4), 60)
