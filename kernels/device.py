"""Where the Triton kernels run. Everywhere else, their PyTorch references do."""

import functools
import logging
import os
import shutil
from importlib.util import find_spec

from torch import Tensor

on_cpu = False
"""Whether CPU tensors go to the kernels too, for a rehearsal in Triton's interpreter."""


def uses_triton(tensor: Tensor) -> bool:
    return (tensor.is_cuda or on_cpu) and _can_launch()


@functools.cache
def _can_launch() -> bool:
    if find_spec("triton") is None:
        return False
    # Triton builds its launchers with the first of these.
    if any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return True
    logging.getLogger("guard").warning(
        "Triton needs a C compiler and there is none, so Guard uses its slower PyTorch kernels. "
        "Install gcc, or name a compiler in CC."
    )
    return False
