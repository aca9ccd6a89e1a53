"""What guarded generation needs to do to a transformers cache."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import DynamicCache, PreTrainedConfig, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer


@contextmanager
def borrowed(cache: Any) -> Iterator[Any]:
    """A cache for one more token, which the owner of `cache` does not see afterwards.

    Layers that hold the whole text are used and rewound, since a copy would double their memory.
    """
    if type(cache) not in (DynamicCache, StaticCache):
        yield copy.deepcopy(cache)
        return
    spare, length = copy.copy(cache), int(cache.get_seq_length())
    spare.layers = list(map(_spare, cache.layers))
    yield spare
    for layer in cache.layers:
        if type(layer) is StaticLayer:  # It has no `crop` in some releases.
            layer.cumulative_length.clamp_(max=length)
        elif type(layer) is DynamicLayer and layer.get_seq_length() > length:
            layer.crop(-1)


def _spare(layer: Any) -> Any:
    if type(layer) in (DynamicLayer, StaticLayer):
        return layer
    # A sliding window replaces its tensors, and never writes into them.
    return copy.copy(layer) if type(layer) is DynamicSlidingWindowLayer else copy.deepcopy(layer)


def wants_whole_pass(cache: Any, spare: Any) -> bool:
    """A compiled step beats a short eager one, but only on the layers that it was compiled for.
    And under offloading, the last layer fetches the first for the next pass."""
    return bool(cache.offloading or (cache.is_compileable and spare.layers == cache.layers))


def is_full(cache: Any) -> bool:
    length = int(cache.get_seq_length())
    # Recurrent layers and sliding windows never fill.
    layers = (layer for layer in cache.layers if not getattr(layer, "is_sliding", True))
    limits = (layer.get_max_length() for layer in layers)
    return any(0 <= limit <= length for limit in limits)


def empty(cache: Any, config: PreTrainedConfig) -> None:
    """Forget everything. Passing the cache again with the whole conversation still works."""
    if cache is None:
        return
    vars(cache).pop("guard_seen", None)
    if isinstance(cache, DynamicCache):  # Its `reset` keeps the length in some releases.
        cache.layers = DynamicCache(config=config).layers
    else:
        cache.reset()
