"""What guarded generation needs to do to a transformers cache."""

import copy
from typing import Any

from transformers import DynamicCache, PreTrainedConfig

from guard.runtime.reader import KEY_VALUE_LAYERS


def scratch(cache: Any, escapes: bool) -> Any:
    """A cache for one more pass, which the caller's own must not show."""
    if cache is None or not escapes:
        return cache
    if not all(type(layer) in KEY_VALUE_LAYERS for layer in cache.layers):
        return copy.deepcopy(cache)
    # These layers replace their tensors and never write into them.
    clone = copy.copy(cache)
    clone.layers = list(map(copy.copy, cache.layers))
    return clone


def is_full(cache: Any) -> bool:
    limits = (layer.get_max_length() for layer in cache.layers if not layer.is_sliding)
    return any(0 <= limit <= cache.get_seq_length() for limit in limits)


def empty(cache: Any, config: PreTrainedConfig) -> None:
    """Forget everything. Passing the cache again with the whole conversation still works."""
    if cache is None:
        return
    vars(cache).pop("guard_seen", None)
    if isinstance(cache, DynamicCache):  # Its `reset` keeps the length in some releases.
        cache.layers = DynamicCache(config=config).layers
    else:
        cache.reset()
