"""An evaluation as tables, and as one HTML page."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import precision_recall_curve, roc_curve

from guard.pages import chart, write_page
from guard.scoring.heads import Heads
from guard.scoring.scorer import sigmoid
from guard.train.evaluate import Evaluation
from guard.train.metrics import RATES

_NAMES = {
    "auprc": "AUPRC",
    "best_accuracy": "Best accuracy",
    "best_f1": "Best F1",
    **{name: f"TPR at {rate * 100:g}% FPR" for name, rate in RATES.items()},
    "tpr": "TPR as deployed",
    "fpr": "FPR as deployed",
    "map": "Macro mAP",
    "f1": "Macro F1",
    "ranking_loss": "Ranking loss",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(evaluation: Evaluation) -> list[Table]:
    found = []
    for side, result in evaluation.results.items():
        title = f"{len(result.toxic):,} {side}s, {result.toxic.sum():,} toxic"
        title += f", threshold {sigmoid(result.threshold):.4f}"
        columns = list(result.detectors.values())
        rows = [
            [_NAMES[key], *(str(column.get(key, "")) for column in columns)] for key in columns[0]
        ]
        found.append(Table(title, ["", *result.detectors], rows))
        if result.categories:
            rows = [[_NAMES[key], str(figure)] for key, figure in result.categories.items()]
            found.append(Table(f"Categories of {side}s", ["", "head"], rows))
        rows = [
            [f"{c.fpr:g}", f"{c.threshold:.4f}", str(c.toxic_flagged), str(c.benign_flagged)]
            for c in result.choices
        ]
        found.append(
            Table(f"Rates to choose from, {side}s", ["--fpr", "Threshold", "TPR", "FPR"], rows)
        )
        rows = [
            # `repr` keeps a row's control characters from a terminal.
            [repr(m.text), "missed" if m.toxic else "false alarm", f"{m.score:.4f}", m.where]
            for m in result.mistakes
        ]
        if rows:
            found.append(
                Table(f"Worst mistakes, {side}s", ["Text", "Kind", "Score", "Place"], rows)
            )
    return found


def subject(heads: Heads, fpr: float, scope: str) -> str:
    return f"{heads.card.model}, heads {heads.version}, at a rate of {fpr:g}, scope {scope}."


def write_report(path: Path, name: str, about: str, evaluation: Evaluation, heads: Heads) -> None:
    charts: list[tuple[str, str]] = []
    for side, result in evaluation.results.items():
        if result.toxic.all() or not result.toxic.any():
            continue
        scores = {detector: x.clip(-1e9, 1e9) for detector, x in result.scores.items()}
        with chart(charts, f"ROC, {side}s", "false-positive rate", "true-positive rate") as axes:
            for detector, x in scores.items():
                axes.step(*roc_curve(result.toxic, x)[:2], where="post", label=detector)
            axes.set(xscale="log", xlim=(0.5 / (~result.toxic).sum(), 1), ylim=(0, 1.01))
        with chart(charts, f"Precision and recall, {side}s", "recall", "precision") as axes:
            for detector, x in scores.items():
                precision, recall, _ = precision_recall_curve(result.toxic, x)
                axes.step(recall, precision, where="post", label=detector)
            axes.set(xlim=(0, 1), ylim=(0, 1.01))
    if heads.card.categories:
        with chart(charts, "Label graph: co-occurrence", "", "") as axes:
            _draw_graph(axes, heads)
    count = min(len(evaluation.tokens) // 2, 15)
    shown = [(repr(token), weight) for token, weight in evaluation.tokens]
    tokens = list(zip(shown[:count], shown[::-1], strict=False))
    write_page(
        path,
        "eval",
        name=name,
        about=about,
        tables=tables(evaluation),
        charts=charts,
        tokens=tokens,
    )


def _draw_graph(axes: Axes, heads: Heads) -> None:
    names, graph = list(heads.card.categories), heads.graph.numpy()
    turns = np.exp(2j * np.pi * np.arange(len(names)) / len(names))
    for first, second in zip(*np.triu(graph, 1).nonzero(), strict=True):
        ends = turns[[first, second]]
        axes.plot(ends.real, ends.imag, color="#c2410c", alpha=0.6, lw=20 * graph[first, second])
    axes.scatter(turns.real, turns.imag, color="#1e293b", zorder=3)
    for name, turn in zip(names, 1.1 * turns, strict=True):
        align = "left" if turn.real > 0 else "right"
        axes.text(turn.real, turn.imag, name, ha=align, va="center", size=8, parse_math=False)
    axes.set(xlim=(-1.8, 1.8), ylim=(-1.25, 1.25), aspect="equal")
    axes.axis("off")
