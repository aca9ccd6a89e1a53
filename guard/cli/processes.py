"""The processes that `accelerate launch` starts, or just this one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any


@contextmanager
def processes() -> Iterator[Any]:
    """Yields accelerate's `PartialState`."""
    from accelerate import PartialState

    from guard.engine.model import best_device

    # Processes wait for each other only between phases, and a phase can take days.
    patience = {"timeout": timedelta(days=7)} if "WORLD_SIZE" in os.environ else {}
    state = PartialState(cpu=best_device().type == "cpu", **patience)
    try:
        yield state
    finally:
        state.destroy_process_group()
