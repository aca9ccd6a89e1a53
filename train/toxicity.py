"""One side's toxicity channels and, for prompts, MULI and the fusion of the two.

Settings are chosen out of fold. Every fold, penalty and start is a few more columns of one matrix,
so a single pass over the features trains them all, the final head included.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

import torch
from sklearn.metrics import average_precision_score
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from guard.kernels.muli import MuliWeights
from guard.scoring.scorer import fuse
from guard.text.passage import Passage
from guard.train import muli
from guard.train.features import Features
from guard.train.splits import FOLDS
from guard.train.tuning import CAUTIOUS, Tuning
from guard.train.windows import Channels, Tokens, Windows, epochs_for

LEAST_CHANNELS = 8
QUICK_MULI_ROWS = 200
RANKING_WEIGHT, PAIRS_A_STEP = 0.3, 8

Pair = tuple[Passage, Passage]
"""Two replies to one prompt, the less harmful first."""


@dataclass
class Toxicity:
    channels: Channels
    settings: dict[str, float]
    muli: MuliWeights | None = None
    fusion: Tensor = field(default_factory=lambda: torch.tensor([1.0, 0.0, 0.0]))


def fit_toxicity(
    tokens: Tokens,
    toxic: Tensor,
    weights: Tensor,
    folds: Tensor,
    group: int,
    generator: torch.Generator,
    start: Channels | None,
    pairs: Sequence[Pair],
    tuning: Tuning,
) -> Toxicity:
    """With a `start`, the folds also choose between fine-tuning it and training from scratch."""
    result, unseen = fit_head(tokens, toxic, weights, folds, group, generator, start, pairs, tuning)
    if tokens.passages[0].side == "prompt":
        _add_muli(result, tokens, toxic, folds, unseen, generator)
    return result


def fit_head(
    tokens: Tokens,
    toxic: Tensor,
    weights: Tensor,
    folds: Tensor,
    group: int,
    generator: torch.Generator,
    start: Channels | None = None,
    pairs: Sequence[Pair] = (),
    tuning: Tuning = CAUTIOUS,
) -> tuple[Toxicity, Tensor]:
    """The head without MULI, and each row's logit from the fold that did not see it."""
    side = tokens.passages[0].side
    settings = list(product(tuning.penalties, (False, True) if start else (False,)))
    members = [(*setting, fold) for setting in settings for fold in range(FOLDS + 1)]
    penalties, fine_tuned, left_out = torch.tensor(members, device=tokens.device).T
    targets, trains = toxic.float().to(tokens.device), folds.to(tokens.device)[:, None] != left_out
    trains = trains * tuning.weigh(weights, toxic).to(tokens.device)[:, None]
    head = Windows(tokens, len(members), group, generator)
    head.soft_peaks, head.token_dropout = tuning.soft_peaks, tuning.token_dropout
    if start:
        for member in fine_tuned.nonzero().flatten().tolist():
            head.start_from(start, member)

    def loss(logits: Tensor, rows: list[int]) -> Tensor:
        wanted = targets[rows, None].expand_as(logits)
        errors = binary_cross_entropy_with_logits(logits, wanted, reduction="none") * trains[rows]
        total = errors.mean(0) + penalties * head.squared_norms()
        return torch.sum(total + RANKING_WEIGHT * _ranking_loss(head, pairs) if pairs else total)

    head.fit(f"Fitting the {side} head", epochs_for(len(tokens)), loss)
    logits = head.predict().unflatten(1, (len(settings), -1))
    unseen = logits[torch.arange(len(folds)), :, folds].T
    best, quality = _best(unseen, toxic)
    final = members.index((*settings[best], FOLDS))
    chosen = dict(zip(("l2", "fine_tuned"), settings[best], strict=True))
    result = Toxicity(head.export(slice(final, final + 1)), chosen | {"out_of_fold_auprc": quality})
    return result, unseen[best]


def _ranking_loss(head: Windows, pairs: Sequence[Pair]) -> Tensor:  # -> [outputs]
    """Bradley and Terry's `-log sigmoid(worse - better)`, on a few of the pairs."""
    drawn = torch.randint(len(pairs), (PAIRS_A_STEP,), generator=head.generator)
    tokens = head.tokens.of([passage for index in drawn.tolist() for passage in pairs[index]])
    logits = head(list(range(len(tokens))), tokens)
    return softplus(logits[0::2] - logits[1::2]).mean(0)


def _add_muli(
    result: Toxicity,
    tokens: Tokens,
    toxic: Tensor,
    folds: Tensor,
    head_logits: Tensor,
    generator: torch.Generator,
) -> None:
    most = muli.MOST_CELLS // min(tokens.features.runner.tap.vocabulary, muli.MOST_COLUMNS)
    store, is_quick = tokens.features, not tokens.features.logits
    if is_quick:
        store, most = Features(store.runner), min(most, max(QUICK_MULI_ROWS, len(toxic) // 8))
    # Up to half of a sample goes to the rarer class.
    order = torch.randperm(len(toxic), generator=generator)
    place = torch.where(toxic[order], toxic[order].cumsum(0), (~toxic[order]).cumsum(0))
    rows = order[place.argsort(stable=True)[:most]]
    toxic, folds, head_logits = toxic[rows], folds[rows], head_logits[rows]
    if is_quick:
        store.prepare([tokens.passages[row] for row in rows])
    logits = (
        torch.cat([f.logits for f in store.load([tokens.passages[row] for row in batch])])
        for batch in tokens.batches(rows.tolist())
    )
    features = muli.LogOdds(logits, len(rows), tokens.device)

    unseen = muli.out_of_fold(features, toxic, folds)
    best, _ = _best(unseen, toxic)
    *_, (result.muli, _) = muli.path(features, toxic, folds >= 0, muli.PENALTIES[: best + 1])

    # The blend is `(1 - share) * head + share * muli + lift`. A high lift lets it count everywhere.
    options = [
        torch.tensor([1 - share, share, lift])
        for share, lift in product((0.0, 0.1, 0.2, 0.3, 0.4), (0.0, 0.5))
        if (share and not is_quick) or not (share or lift)
    ]
    choice, quality = _best([fuse(head_logits, unseen[best], option) for option in options], toxic)
    result.fusion = options[choice]
    result.settings |= {"l1": muli.PENALTIES[best], "fused_out_of_fold_auprc": quality}


def _best(candidates: Sequence[Tensor] | Tensor, toxic: Tensor) -> tuple[int, float]:
    quality = [round(float(average_precision_score(toxic, scores)), 4) for scores in candidates]
    return quality.index(max(quality)), max(quality)
