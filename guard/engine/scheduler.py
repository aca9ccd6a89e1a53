"""Shares one model among concurrent callers, fairly by tokens, in one thread.

A round serves the short jobs together, then gives one pass to the streams and one to a long job.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from guard.engine.cursors import Cursor, read_some
from guard.engine.runner import Runner
from guard.scoring.activations import Activations
from guard.scoring.scorer import Score, Scorer, Tally
from guard.text.passage import Passage

SHORT_PASSES = 8
"""A round takes short jobs until they fill this many passes."""
LINGER = 0.1
"""The longest wait for a batch to refill, as a share of the time that the last one took."""
LONGEST_LINGER = 0.1
IDLE_SECONDS = 0.5


@dataclass
class _Job:
    passages: Sequence[Passage]
    future: Future[list[Score]] = field(default_factory=Future)
    progress: tuple[Tally, Iterator[Activations]] | None = None


class Scheduler:
    """Cancelling a future stops its work at the next pass."""

    def __init__(self, current: Callable[[], tuple[Runner, Scorer]], budget: int) -> None:
        """`current` gives a runner whose passes hold `budget` tokens, and the scorer."""
        self._current, self.budget = current, budget
        self.on_batch: Callable[[int], None] = lambda size: None
        self._short: deque[_Job] = deque()
        self._long: deque[_Job] = deque()
        self._streams: deque[tuple[Cursor, Future[None]]] = deque()
        self._arrived = threading.Condition()
        self._running = False

    def score(self, passages: Sequence[Passage]) -> Future[list[Score]]:
        job = _Job(passages)
        self._add(self._short if count_tokens(passages) <= self.budget else self._long, job)
        return job.future

    def catch_up(self, cursor: Cursor) -> Future[None]:
        """Read all of the cursor's ids, which must not change meanwhile."""
        future: Future[None] = Future()
        self._add(self._streams, (cursor, future))
        return future

    def _add(self, queue: deque[Any], job: Any) -> None:
        with self._arrived:
            queue.append(job)
            self._arrived.notify()
            if not self._running:
                self._running = True
                threading.Thread(target=self._work, name="guard-model").start()

    def _work(self) -> None:
        while self._wait_for_work():
            began = time.monotonic()
            answered = self._serve_short()
            self._serve_streams()
            self._serve_long()
            if answered and not self._long and not self._streams:
                self._linger(answered, min(LINGER * (time.monotonic() - began), LONGEST_LINGER))

    def _wait_for_work(self) -> bool:
        with self._arrived:
            queues = (self._short, self._long, self._streams)
            self._running = self._arrived.wait_for(lambda: any(queues), IDLE_SECONDS)
            return self._running

    def _linger(self, answered: int, seconds: float) -> None:
        """Wait for the callers just answered, or the first one back gets a pass of its own."""
        with self._arrived:
            expected = len(self._short) + answered
            self._arrived.wait_for(lambda: len(self._short) >= expected or self._streams, seconds)

    def _serve_short(self) -> int:
        jobs, tokens = [], 0
        while self._short and tokens < SHORT_PASSES * self.budget:
            if not (job := self._short.popleft()).future.cancelled():
                jobs.append(job)
                tokens += count_tokens(job.passages)
        if jobs:
            self._score_together(jobs)
        return len(jobs)

    def _score_together(self, jobs: list[_Job]) -> None:
        passages = [passage for job in jobs for passage in job.passages]
        try:
            self.on_batch(len(passages))
            runner, scorer = self._current()
            scores = iter(scorer.score(runner.read, passages))
        except Exception as error:
            if len(jobs) == 1:
                return _settle(jobs[0].future.set_exception, error)
            # Find the job at fault; the others get their scores.
            self._score_together(jobs[: len(jobs) // 2])
            return self._score_together(jobs[len(jobs) // 2 :])
        for job in jobs:
            _settle(job.future.set_result, list(islice(scores, len(job.passages))))

    def _serve_streams(self) -> None:
        waiting = [self._streams.popleft() for _ in range(len(self._streams))]
        if not (
            waiting := [(cursor, future) for cursor, future in waiting if not future.cancelled()]
        ):
            return
        try:
            served = read_some(self._current()[0], [cursor for cursor, _ in waiting])
        except Exception as error:
            for _, future in waiting:
                _settle(future.set_exception, error)
            return
        self._streams.extendleft(reversed(waiting[served:]))
        for cursor, future in waiting[:served]:
            if cursor.read < len(cursor.ids):
                self._streams.append((cursor, future))
            else:
                _settle(future.set_result, None)

    def _serve_long(self) -> None:
        if not self._long or (job := self._long.popleft()).future.cancelled():
            return
        try:
            if job.progress is None:
                runner, scorer = self._current()
                tally = Tally(scorer, job.passages)
                job.progress = tally, runner.read(tally.parts)
            tally, passes = job.progress
            if (activations := next(passes, None)) is None:
                return _settle(job.future.set_result, tally.scores())
            tally.add(activations)
            self._long.append(job)
        except Exception as error:
            _settle(job.future.set_exception, error)


def count_tokens(passages: Sequence[Passage]) -> int:
    return sum(part.end for passage in passages for part in passage.with_extras)


def _settle(set_outcome: Callable[[Any], None], outcome: Any) -> None:
    with suppress(InvalidStateError):  # It has just been cancelled.
        set_outcome(outcome)
