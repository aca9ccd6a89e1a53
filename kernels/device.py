"""Where the Triton kernels run. Everywhere else, their PyTorch references do."""

from importlib.util import find_spec

from torch import Tensor

_HAS_TRITON = find_spec("triton") is not None


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and _HAS_TRITON
