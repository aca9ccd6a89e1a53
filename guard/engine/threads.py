"""Handing the CPU's cores from one thread to another."""

import functools
from typing import Any

from threadpoolctl import ThreadpoolController

_SOFT_PAUSE = 1


def release_cores() -> None:
    """End this thread's idle OpenMP workers, before another thread runs the model.

    GNU OpenMP keeps a team for each thread that has run torch. With more team members than cores,
    they all sleep between operations, which slows decoding by a third. A team returns when needed.
    """
    for runtime in _runtimes():
        runtime.omp_pause_resource_all(_SOFT_PAUSE)


@functools.cache
def _runtimes() -> list[Any]:
    loaded = ThreadpoolController().select(prefix="libgomp").lib_controllers
    # Some wheels bring a copy from before OpenMP 5.
    return [found.dynlib for found in loaded if hasattr(found.dynlib, "omp_pause_resource_all")]
