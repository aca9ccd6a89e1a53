"""Notices and progress bars, on standard error."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, ProgressColumn, Task

log = logging.getLogger("guard")
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Rate(ProgressColumn):
    def render(self, task: Task) -> str:
        return f"{task.speed or 0:,.1f}/s"


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """A bar with rate and time left. Yields the function that advances it."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), _Rate())
    with Progress(*columns, console=stderr, disable=done >= total, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total, completed=done)
        yield lambda steps: bar.advance(task, steps)
