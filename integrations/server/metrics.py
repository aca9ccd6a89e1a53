"""What `/metrics` shows."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from guard.decision.verdict import Decision

_SCORES = (0.001, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)


class Metrics:
    def __init__(self, active: Callable[[], float]) -> None:
        self.registry = CollectorRegistry()
        counter = partial(Counter, registry=self.registry)
        histogram = partial(Histogram, registry=self.registry)
        self.seconds = histogram("guard_request_seconds", "Time to the end of a response.")
        self.errors = counter("guard_errors", "Refused requests.", ["status"])
        sizes = [2**power for power in range(12)]
        self.batches = histogram("guard_batch_texts", "Texts a batch.", buckets=sizes)
        self._verdicts = counter("guard_verdicts", "Verdicts.", ["side", "flagged"])
        self._scores = histogram("guard_score", "Scores.", ["side"], buckets=_SCORES)
        self._labels = counter("guard_labels", "Labels of flagged texts.", ["side", "category"])
        self._decisions = counter("guard_decisions", "Decisions.", ["side", "action", "category"])
        gauge = Gauge("guard_requests_active", "Requests in progress.", registry=self.registry)
        gauge.set_function(active)

    def count(self, decision: Decision) -> None:
        verdict = decision.verdict
        self._verdicts.labels(verdict.side, str(verdict.flagged).lower()).inc()
        self._scores.labels(verdict.side).observe(verdict.score)
        self._decisions.labels(
            verdict.side, decision.action or "pass", decision.category or ""
        ).inc()
        for name in verdict.labels:
            self._labels.labels(verdict.side, name).inc()
