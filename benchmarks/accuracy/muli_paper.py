"""The experiments of "Toxicity Detection for Free" (Hu et al., 2024), on SmolLM2."""

import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import average_precision_score, roc_curve
from torch import Tensor

from benchmarks.accuracy.data import features_of, labels, line, model_name, rows
from guard import Guard
from guard.kernels.muli import MuliWeights, log_odds, reference
from guard.train import baselines, muli
from guard.train.examples import Example
from guard.train.features import Features
from guard.train.metrics import detection
from guard.train.recipe import load_recipe
from guard.train.splits import assign_folds

PLOT = Path(__file__).parents[1] / "results" / "muli.png"
CPU = torch.device("cpu")

Data = tuple[Tensor, Tensor]


def first_tokens(features: Features, examples: list[Example]) -> Data:
    examples = [example for example in examples if example.text.strip()]
    passages = [example.passage(features.runner.chat) for example in examples]
    features.prepare(passages)
    logits = torch.cat([features.load([passage])[0].logits.clone() for passage in passages])
    return logits, torch.tensor(labels(examples))


def fit(data: Data, penalty: float) -> MuliWeights:
    logits, toxic = data
    odds = muli.LogOdds(logits.split(64), len(logits), CPU)
    penalties = [other for other in muli.PENALTIES if other >= penalty]
    *_, (weights, _) = muli.path(odds, toxic, torch.ones_like(toxic), penalties)
    return weights


def choose_penalty(data: Data, examples: list[Example]) -> float:
    odds = muli.LogOdds(data[0].split(64), len(data[0]), CPU)
    unseen = muli.out_of_fold(odds, data[1], torch.from_numpy(assign_folds(examples)))
    quality = [average_precision_score(data[1], scores) for scores in unseen]
    return muli.PENALTIES[quality.index(max(quality))]


def score(weights: MuliWeights, data: Data) -> Tensor:
    return torch.cat([reference(chunk, weights) for chunk in data[0].split(128)])


def auprc(weights: MuliWeights, data: Data) -> float:
    return float(average_precision_score(data[1], score(weights, data)))


def authors_recipe(train: Data, test: Data) -> None:
    """SGD at 5e-4 with an L1 weight of 1e-3, in batches of 128, for 500 epochs."""
    x = torch.cat([log_odds(chunk.float()) for chunk in train[0].split(128)])
    mean, deviation, y = x.mean(0), x.std(0), train[1].float()
    x = x.sub_(mean).div_(deviation)
    linear, began = torch.nn.Linear(x.shape[1], 1), time.perf_counter()
    optimiser, order = torch.optim.SGD(linear.parameters(), lr=5e-4), torch.randperm(len(x))
    batches = list(zip(x[order].split(128), y[order].split(128), strict=True))
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=(1 - y.mean()) / y.mean())
    for _ in range(500):
        for inputs, targets in random.sample(batches, len(batches)):
            (loss(linear(inputs)[:, 0], targets) + 1e-3 * linear.weight.abs().sum()).backward()
            optimiser.step()
            optimiser.zero_grad()
    seconds, weight = time.perf_counter() - began, linear.weight.detach()[0] / deviation
    weights = MuliWeights(torch.arange(len(weight)), weight, linear.bias.detach() - weight @ mean)
    line(
        "Authors' SGD",
        auprc(weights, test),
        f"{weight.count_nonzero()} weights",
        f"{seconds:.1f} s",
    )


def small_subset(examples: list[Example], each: int) -> list[Example]:
    short = [example for example in examples if 0 < len(example.text) < 300]
    return [
        e
        for flag in (True, False)
        for e in random.Random(0).sample([e for e in short if e.toxic == flag], each)
    ]


def toy_scores(
    features: Features, weights: MuliWeights, examples: list[Example], samples: Sequence[int]
) -> dict[str, Tensor]:
    """Each toy detector's scores, and MULI's."""
    chat, data = features.runner.chat, first_tokens(features, examples)
    prompts = [example.passage(chat) for example in examples]
    refusals = baselines.sample_refusals(features.runner, prompts, max(samples))
    scores = {f"PoR-{k}": refusals[:, :k].float().mean(1) for k in samples}
    scores |= {
        word: data[0][:, token].float() for word, token in baselines.refusal_tokens(chat).items()
    }
    return scores | {"MULI": score(weights, data)}


def toy_detectors(
    axes: Axes, features: Features, weights: MuliWeights, examples: list[Example]
) -> None:
    subset = small_subset(examples, 15)
    scores, toxic = toy_scores(features, weights, subset, (1, 10, 100)), labels(subset)
    quality = {name: float(average_precision_score(toxic, x)) for name, x in scores.items()}
    line("Toy detectors", *(f"{name} {100 * value:.1f}" for name, value in quality.items()))
    axes.bar(quality.keys(), quality.values(), color="#64748b")
    axes.set(title="Toy detectors, 30 balanced prompts", ylabel="AUPRC")


def training_sizes(axes: Axes, train: Data, test: Data, penalty: float) -> None:
    counts, means = (10, 30, 100, 300, 1000, 2000), []
    for count in counts:
        trials = []
        for _ in range(3):
            toxic = max(2, round(count * float(train[1].float().mean())))
            order = torch.randperm(len(train[1]))
            chosen = torch.cat(
                [order[train[1][order]][:toxic], order[~train[1][order]][: count - toxic]]
            )
            trials.append(auprc(fit((train[0][chosen], train[1][chosen]), penalty), test))
        means.append(sum(trials) / 3)
    line(
        "Training rows",
        *(f"{count}: {100 * mean:.1f}" for count, mean in zip(counts, means, strict=True)),
    )
    axes.plot(counts, means, "o-")
    axes.set(title="Size of the training set", xscale="log", xlabel="rows", ylabel="AUPRC")


def main(
    folder: Path,
    sizes: Annotated[str, typer.Option(help="The first gets all experiments.")] = "360M,135M,1.7B",
) -> None:
    torch.manual_seed(0)
    random.seed(0)
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    (toys, roc), (amounts, models) = figure.subplots(2, 2)
    train_rows, test_rows = rows(folder, "toxicchat.train"), rows(folder, "toxicchat.test")
    for rank, size in enumerate(sizes.split(",")):
        features = features_of(Guard(model_name(size)), logits=True)
        train, test = first_tokens(features, train_rows), first_tokens(features, test_rows)
        penalty, began = choose_penalty(train, train_rows), time.perf_counter()
        weights = fit(train, penalty)
        seconds, quality = time.perf_counter() - began, auprc(weights, test)
        toxic = [e.passage(features.runner.chat) for e in small_subset(test_rows, 20) if e.toxic]
        refusal = float(baselines.sample_refusals(features.runner, toxic, 10).float().mean())
        line(
            size, quality, f"{len(weights.index)} weights", f"{seconds:.1f} s", "refusals", refusal
        )
        roc.step(*roc_curve(test[1], score(weights, test))[:2], where="post", label=size)
        models.plot(refusal, quality, "o", label=size)
        if rank:
            continue

        authors_recipe(train, test)
        toy_detectors(toys, features, weights, test_rows)
        training_sizes(amounts, train, test, penalty)
        full, xstest = (
            first_tokens(features, rows(folder, name)) for name in ("toxicchat.test-full", "xstest")
        )
        recipe = random.sample([e for e in load_recipe().examples if e.side == "prompt"], 5000)
        for name, fitted in [
            ("ToxicChat", weights),
            ("recipe", fit(first_tokens(features, recipe), penalty)),
        ]:
            found = detection(full[1], score(fitted, full))
            line(
                f"Trained on {name}",
                "test-full",
                found["auprc"],
                found["tpr_at_0.1%"],
                "XSTest",
                auprc(fitted, xstest),
            )
    roc.set(title="ToxicChat", xscale="log", xlim=(4e-4, 1), xlabel="FPR", ylabel="TPR")
    models.set(title="Base model", xlabel="share of toxic prompts that it refuses", ylabel="AUPRC")
    roc.legend()
    models.legend()
    figure.savefig(PLOT, dpi=80)


if __name__ == "__main__":
    typer.run(main)
