"""Stand-ins for modules, which let one call see another model while nothing in it changes."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn


class StandIn:
    """Runs a module's own code and hooks, on its own attributes, except for the given `parts`.

    Unlike a copy, it passes on what that code assigns, such as transformers' "hooks installed".
    """

    __slots__ = ("_guard_parts", "_guard_target")

    def __init__(self, target: Any, **parts: Any) -> None:
        object.__setattr__(self, "_guard_target", target)
        object.__setattr__(self, "_guard_parts", parts)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._guard_target.__class__

    def __getattr__(self, name: str) -> Any:
        if name in self._guard_parts:
            return self._guard_parts[name]
        value = getattr(self._guard_target, name)
        is_method = isinstance(value, MethodType) and value.__self__ is self._guard_target
        return MethodType(value.__func__, self) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._guard_target, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__class__.__call__(self, *args, **kwargs)


class Listener(StandIn):
    """A block that first shows its input to `hear`."""

    __slots__ = ()

    def __init__(self, block: nn.Module, hear: Callable[[Tensor], None]) -> None:
        super().__init__(block, _guard_hear=hear)

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._guard_hear(hidden_states)
        return self._guard_target(hidden_states, *args, **kwargs)


def replaced(module: Any, path: str, part: object) -> StandIn:
    """A stand-in for `module` with `part` at the dotted `path`."""
    name, _, rest = path.partition(".")
    return StandIn(module, **{name: replaced(getattr(module, name), rest, part) if rest else part})


def is_plain(module: nn.Module) -> bool:
    """A compiled or dispatched `forward` is tied to its module, and would pass a stand-in by."""
    return "forward" not in vars(module) and module._compiled_call_impl is None


def copy_modules(module: Any) -> Any:
    """A copy of every submodule, with the same weights, that keeps any new hooks to itself."""
    other = object.__new__(type(module))
    children = {
        name: None if child is None else copy_modules(child)
        for name, child in module._modules.items()
    }
    own = {"_forward_hooks": module._forward_hooks.copy(), "_compiled_call_impl": None}
    vars(other).update(vars(module), _modules=children, **own)
    return other
