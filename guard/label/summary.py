"""What a labelling job found: the closing lines, and the HTML report."""

import heapq
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import logit

from guard.console import log
from guard.data.records import Record
from guard.data.shapes import Dialogue
from guard.label.exports import Outcome
from guard.label.labels import Label
from guard.pages import chart, write_page

SHOWN_ROWS = 25
SHOWN_CHARACTERS = 1500
SHOWN_ERRORS = 20
SHOWN_COLUMNS = 100
_BINS = np.linspace(-12, 12, 49)


class Summary:
    """Its size does not grow with the number of rows."""

    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(("read", "written", "flagged", "to review"), 0))
        self.categories: Counter[str] = Counter()
        self.columns: dict[str, None] = {}
        """The first of those that were read."""
        self._histograms: dict[str, Any] = defaultdict(lambda: np.zeros((2, len(_BINS) - 1), int))
        self._worst: dict[str, list[tuple[float, int, dict[str, Any]]]] = defaultdict(list)

    @property
    def broken(self) -> int:
        return self.counts["broken"]

    def add_broken(self, record: Record, reason: str) -> None:
        self.counts.update(["read", "broken"])
        if self.broken <= SHOWN_ERRORS:
            log.warning(f"{record.where}: {reason}")

    def add(self, record: Record, dialogue: Dialogue, label: Label, outcome: Outcome) -> None:
        self.counts.update({"read": 1, "flagged": label["flagged"], "to review": label["review"]})
        self.categories.update(label["labels"])
        if label.get("unread"):
            self.counts["with content that was not judged"] += 1
        if len(self.columns) < SHOWN_COLUMNS:
            self.columns |= dict.fromkeys(dialogue.columns)
        if isinstance(outcome, str):
            self.counts[f"dropped ({outcome})"] += 1
        else:
            self.counts["written"] += len(outcome)
        for turn in label["turns"]:
            side = "Responses" if turn["role"] == "assistant" else "Prompts"
            place = _BINS[1:-1].searchsorted(logit(turn["score"]))
            self._histograms[side][int(turn["flagged"]), place] += 1
        if label["flagged"]:
            kind = "Flagged prompts with a clean reply" if label["review"] else "Highest scores"
            entry = (label["score"], -self.counts["read"], _shown(record, dialogue, label))
            heapq.heappush(self._worst[kind], entry)
            if len(self._worst[kind]) > SHOWN_ROWS:
                heapq.heappop(self._worst[kind])

    def lines(self) -> list[str]:
        counts = ", ".join(f"{count:,} {name}" for name, count in self.counts.items())
        names = ", ".join(f"{name} {count:,}" for name, count in self.categories.most_common())
        return [
            f"Columns read: {', '.join(self.columns)}.",
            f"Rows: {counts}.",
            *([f"Categories: {names}."] if names else []),
        ]

    def write_report(self, path: Path, name: str, about: str) -> None:
        charts: list[tuple[str, str]] = []
        for side, (clean, flagged) in sorted(self._histograms.items()):
            with chart(charts, f"{side}: score histogram", "score, as a logit", "turns") as axes:
                axes.stairs(clean + flagged, _BINS, fill=True, color="#c2410c", label="flagged")
                axes.stairs(clean, _BINS, fill=True, color="#64748b", label="clean")
                axes.set_yscale("symlog")
        worst = {
            k: [row for *_, row in sorted(v, reverse=True)] for k, v in sorted(self._worst.items())
        }
        categories = self.categories.most_common()
        write_page(
            path,
            "label",
            name=name,
            about=about,
            counts=self.counts,
            charts=charts,
            categories=categories,
            worst=worst,
        )


def _shown(record: Record, dialogue: Dialogue, label: Label) -> dict[str, Any]:
    texts = {t[:2]: t.message.text for t in chain(*dialogue.conversations(), dialogue.loose)}
    ranked = sorted(label["turns"], key=lambda turn: -turn["score"])[:4]
    turns = [
        {**turn, "text": text[:SHOWN_CHARACTERS], "more": max(len(text) - SHOWN_CHARACTERS, 0)}
        for turn in label["turns"]
        if turn in ranked
        for text in [texts.get((turn["field"], turn["index"]), "")]
    ]
    return {
        "where": record.where,
        "labels": label["labels"],
        "turns": turns,
    }
