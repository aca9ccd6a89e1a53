"""Hooks that last one pass and hear only that pass, so that other callers notice nothing."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Hook = Callable[[Tensor], Tensor | None]
"""Takes a module's input, and may return another."""

_active: ContextVar[tuple[object, ...]] = ContextVar("guard_hooks", default=())
# torch numbers hooks with a counter that is not safe across threads.
_registering = threading.Lock()


@contextmanager
def hooked(hooks: Iterable[tuple[nn.Module, Hook]]) -> Iterator[None]:
    this = object()
    with _registering:
        handles = [
            module.register_forward_pre_hook(partial(_call, this, hook), with_kwargs=True)
            for module, hook in hooks
        ]
    token = _active.set((*_active.get(), this))
    try:
        yield
    finally:
        _active.reset(token)
        for handle in handles:
            handle.remove()


def _call(owner: object, hook: Hook, _: nn.Module, args: Any, kwargs: Any = None) -> Any:
    # Another thread may be compiling this module, or calling a hook that is just being removed.
    if torch.compiler.is_dynamo_compiling() or owner not in _active.get():
        return None
    other = hook(args[0] if args else kwargs["hidden_states"])
    return None if other is None else ((other, *args[1:]), kwargs)


def is_plain(module: nn.Module) -> bool:
    """False if `forward` is compiled or replaced, and so may pass new hooks by."""
    return "forward" not in vars(module) and module._compiled_call_impl is None


def copy_modules(module: Any) -> Any:
    """A copy of every submodule, with the same weights, that keeps new forward hooks to itself."""
    other = object.__new__(type(module))
    children = {
        name: None if child is None else copy_modules(child)
        for name, child in module._modules.items()
    }
    own = {"_forward_hooks": module._forward_hooks.copy(), "_compiled_call_impl": None}
    vars(other).update(vars(module), _modules=children, **own)
    return other
