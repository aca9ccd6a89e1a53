"""LEPL-MLL (Kou et al., 2025), as this project reads it: many categories from one label a row."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from guard.train.windows import Channels, Tokens, Windows, epochs_for

NEIGHBOURS = 20
TEMPERATURE = 0.5
MOST_ROWS = 4096
"""The contrastive loss compares all pairs, so larger sets are enhanced in blocks of this size."""
PENALTY = 0.01
FEATURE_DROPOUT = 0.75
OWN_SHARE = 0.75
"""What a node keeps of itself in each layer. With less, common categories drown the rare ones."""
RARITY = 0.5
LIKENESS = 0.75
"""The area under the ROC curve above which a trained category is a good start for a new one."""
EFFORT = 270
"""Less than usual: with more, the head learns the guessed labels by heart."""
GAIN = 0.2
"""Scales the GCN's output, and with it the step that the optimiser takes in the value vectors."""


@dataclass(frozen=True)
class Stages:
    """Which stages run. Turning some off is for ablations."""

    enhance: bool = True
    pseudo_label: bool = True
    gcn: bool = True


def enhance(features: Tensor, observed: Tensor) -> Tensor:  # [rows, width], [rows, categories]
    """Stage 1: soft labels `d`, drawn to those of a row's nearest neighbours and from the rest.

    loss = -sum_i sum_(j near i) log softmax_j(cos(d_i, d_j) / t), with observed labels held at 1
    """
    blocks = -(-len(features) // MOST_ROWS)
    soft = torch.empty_like(observed)
    for block in range(blocks):
        soft[block::blocks] = _enhance_block(features[block::blocks], observed[block::blocks])
    return soft


def _enhance_block(features: Tensor, observed: Tensor) -> Tensor:
    if len(features) < 3:
        return observed
    points = normalize(features - features.mean(0))
    itself = torch.eye(len(points), dtype=torch.bool, device=points.device)
    near = (
        (points @ points.T).masked_fill(itself, -2).topk(min(NEIGHBOURS, len(points) - 1)).indices
    )
    logits = observed[near].mean(1).clamp(0.02, 0.98).logit().requires_grad_()
    optimiser = torch.optim.Adam([logits], lr=0.05)
    with torch.enable_grad():
        for _ in range(20):
            labels = normalize(torch.maximum(logits.sigmoid(), observed))
            similarity = (labels @ labels.T / TEMPERATURE).masked_fill(itself, -torch.inf)
            (-similarity.log_softmax(1).gather(1, near).mean()).backward()
            optimiser.step()
            optimiser.zero_grad()
    return torch.maximum(logits.detach().sigmoid(), observed)


def pseudo_label(soft: Tensor, observed: Tensor, validation: Tensor) -> Tensor:
    """Stage 2: in each category, turn on the `prior x rows` most likely labels.

    Fully labelled rows give the priors, and how often a row's observed label comes with each
    other one. A guessed label counts half, since many guesses are wrong.
    """
    companions = validation.T @ validation / (validation.sum(0)[:, None] + 2)
    likely = (soft + (observed @ companions).clamp(max=1)) / 2
    ranks = (likely + observed).argsort(0, descending=True).argsort(0)
    guessed = ranks < (validation.mean(0) * len(soft)).round()
    return torch.maximum((guessed + likely) / 2, observed)


def label_graph(labels: Tensor) -> Tensor:
    """Stage 3's `A`: co-occurrence counts `C`, normalised as `D^-1/2 C D^-1/2`."""
    counts = labels.T @ labels + torch.eye(labels.shape[1], device=labels.device)
    scale = counts.sum(1).rsqrt()
    return scale[:, None] * counts * scale


class GraphWindows(Windows):
    """A head whose value vectors, one a category, come from a GCN: `A relu(A E W0) W1`."""

    def __init__(
        self, tokens: Tokens, graph: Tensor, embeddings: Tensor, generator: torch.Generator
    ) -> None:
        super().__init__(tokens, len(graph), 1, generator)
        del self.values
        self.graph = graph.lerp(torch.eye(len(graph)), OWN_SHARE).to(tokens.device)
        # What all descriptions share says nothing about any of them.
        centred = embeddings - embeddings.mean(0) if len(embeddings) > 1 else embeddings
        self.embeddings = normalize(centred).to(tokens.device)
        hidden = max(256, 4 * len(graph))
        self.first = self.random(embeddings.shape[1], hidden, deviation=(2 / hidden) ** 0.5)
        self.second = self.random(hidden, tokens.width, deviation=0.1 / tokens.width**0.5)

    def value_vectors(self) -> Tensor:
        nodes = normalize(torch.relu(self.graph @ self.embeddings @ self.first))
        return (self.graph @ nodes @ self.second).T * GAIN


def fit_categories(
    tokens: Tokens,
    observed: Tensor,  # [rows, categories]
    settled: Tensor,  # [rows]: benign or fully labelled, so that a missing label is a "no"
    validation: Tensor,  # [fully labelled toxic rows, categories]
    embeddings: Tensor,  # [categories, width]
    stages: Stages,
    generator: torch.Generator,
    trained: Sequence[Channels] = (),
) -> tuple[Windows, Tensor]:
    """The head and the label graph. A category starts from any `trained` one that is like it."""
    targets, rows = observed.clone(), (~settled).nonzero()[:, 0]
    if stages.enhance and len(rows):
        soft = enhance(summaries(tokens, rows.tolist()), observed[rows])
        targets[rows] = soft
        if stages.pseudo_label:
            known = validation if len(validation) else observed[rows]
            targets[rows] = pseudo_label(soft, observed[rows], known)
    graph = label_graph(validation if len(validation) else observed)
    head = (
        GraphWindows(tokens, graph, embeddings, generator)
        if stages.gcn
        else Windows(tokens, observed.shape[1], 1, generator)
    )
    if trained:
        for category, like in _likenesses(tokens, observed, trained, generator).items():
            head.start_from(trained[like], category)
    targets, head.feature_dropout = targets.to(tokens.device), FEATURE_DROPOUT

    # A rare category's few rows would otherwise lose to the penalty.
    boost = (targets.sum(0).max() / targets.sum(0).clamp(min=1)) ** RARITY

    def loss(logits: Tensor, batch: list[int]) -> Tensor:
        errors = binary_cross_entropy_with_logits(logits, targets[batch], reduction="none")
        errors = errors * (1 + (boost - 1) * targets[batch])
        return (errors.mean(0) + PENALTY * head.squared_norms()).sum()

    head.fit("Fitting categories", epochs_for(len(tokens), EFFORT), loss)
    return head, graph


def _likenesses(
    tokens: Tokens, observed: Tensor, trained: Sequence[Channels], generator: torch.Generator
) -> dict[int, int]:
    """For each category, the trained one that best tells it from the others, if any does well."""
    head = Windows(tokens, len(trained), 1, generator).eval()
    for output, channels in enumerate(trained):
        head.start_from(channels, output)
    labelled = observed.any(1)
    scores, found = head.predict()[labelled].T, {}
    for category, present in enumerate(observed[labelled].T):
        if not present.all():
            areas = [roc_auc_score(present, score) for score in scores]
            if max(areas) > LIKENESS:
                found[category] = areas.index(max(areas))
    return found


def summaries(tokens: Tokens, rows: list[int]) -> Tensor:
    """Each row's mean standardised features."""
    found = []
    for batch in tokens.batches(rows):
        hidden, owners = tokens.load(batch)
        sums = tokens.scale.new_zeros(len(batch), tokens.width).index_add_(
            0, owners, hidden.float()
        )
        found.append((sums * tokens.scale / owners.bincount()[:, None]).cpu())
    return torch.cat(found)
