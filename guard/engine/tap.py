"""The middle layers' hidden states and the raw logits, taken from a transformers model.

The tap listens at a few blocks, through hooks that last one pass, so the model does not change.
Where `forward` is compiled or replaced, it asks through `output_hidden_states` instead. For that,
transformers hooks every block, which costs an eager decode step almost 2%.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from guard.engine.hooks import copy_modules, hooked, is_plain
from guard.errors import ModelError

Hear = Callable[[Tensor], None]
"""Takes each tapped layer's `[rows * tokens, width]` in turn."""

DEPTHS = (0.375, 0.5, 0.625, 0.75)
_CHECKPOINTS = ("gradient_checkpointing", "activation_checkpointing")


def default_layers(depth: int, whole: int | None = None) -> tuple[int, ...]:
    """Layer k is the input of block k, as in transformers' `hidden_states[k]`.

    Only the first `whole` blocks get every token of a prefill.

    >>> default_layers(32), default_layers(35, whole=15)
    ((12, 16, 20, 24), (7, 9, 12, 14))
    """
    deepest = (whole or depth) - 1
    span = min(depth, deepest / DEPTHS[-1])
    return tuple(sorted({min(max(round(share * span), 1), deepest) for share in DEPTHS}))


class Tap:
    """Runs or observes a model's passes, and hands over what the heads read."""

    def __init__(self, model: PreTrainedModel, layers: Sequence[int] | None = None) -> None:
        config = model.config.get_text_config()
        self.model = model
        self.depth: int = config.num_hidden_layers
        self.context: int = getattr(config, "max_position_embeddings", None) or 2048
        self.long_rope = _long_rope(config)
        """A pass over more tokens than this encodes every position in another way (LongRoPE)."""
        # Blocks that share keys and values, as in Gemma 4, get only the tokens that need logits.
        whole = self.depth - (getattr(config, "num_kv_shared_layers", None) or 0)
        self.layers = tuple(layers or default_layers(self.depth, whole))
        self._is_trimmed = self.layers[-1] >= whole
        self.device = next(
            (p.device for p in model.parameters() if not p.is_meta), torch.device("cpu")
        )
        # transformers renamed the argument between the releases that Guard supports.
        has_cache = "cache" in inspect.signature(type(model).forward).parameters
        self.cache_argument = "cache" if has_cache else "past_key_values"
        if (
            not model.get_output_embeddings()
            or not 0 < self.layers[0] <= self.layers[-1] < self.depth
        ):
            raise ModelError(
                f"{type(model).__name__} is not supported: Guard needs an output layer, and "
                f"blocks after layers {self.layers}."
            )

        ids = torch.arange(2, device=self.device)[None]
        self._first = ids[0, :1]
        trial = {"input_ids": ids, "use_cache": False, "output_hidden_states": True}
        output = self._forward(self._first, copy_modules(model), **trial)
        reported = self._reported(output)
        self.width: int = reported[0].shape[-1]
        self.vocabulary: int = output.logits.shape[-1]

        # Some architectures loop over their blocks, or report states that are not their inputs.
        self._blocks, agrees = _blocks_path(model, self.depth), False
        with suppress(ModelError, KeyError):
            agrees = all(map(torch.equal, self.run(ids, self._first, use_cache=False)[0], reported))
        self._blocks = self._blocks if agrees else ""
        if attended := getattr(config, "index_topk", None):
            self._check_sparse_attention(attended)

    def observe(self, forward: Callable[..., Any], hear: Hear, **inputs: Any) -> Any:
        """Somebody else's pass. `forward` is the model, or a compiled call of it."""
        whole: AbstractContextManager[None] = nullcontext()
        if self._is_trimmed and inputs.get("logits_to_keep") and inputs["input_ids"].shape[1] > 1:
            inputs["logits_to_keep"] = 0
            whole = hooked([(self.model.get_output_embeddings(), lambda hidden: hidden[:, -1:])])
        with whole:
            if forward is self.model and is_plain(self.model) and self._can_listen():
                return self._listen(partial(forward, **inputs), hear)
            return self._ask(forward, hear, inputs)

    def run(self, ids: Tensor, keep: Tensor, **inputs: Any) -> tuple[tuple[Tensor, ...], Tensor]:
        """One pass over `ids: [rows, tokens]`, with logits only at the flat positions `keep`."""
        hidden: list[Tensor] = []
        if len(keep):
            output = self._read(keep, hidden.append, {"input_ids": ids, **inputs})
            logits = output.logits[0].to(self.device)
        else:
            self.skim(hidden.append, input_ids=ids, **inputs)
            logits = hidden[0].new_empty(0, self.vocabulary)
        if len(logits) != len(keep) or any(len(layer) != ids.numel() for layer in hidden):
            raise self._unheard()
        return tuple(hidden), logits

    def skim(self, hear: Hear, **inputs: Any) -> None:
        """A pass that may end at the last tapped layer, and leave a cache's later layers behind."""
        with suppress(_Enough):
            self._read(self._first, hear, inputs, stop=True)

    def check_mode(self) -> None:
        model = self.model
        if model.training and (
            getattr(model.config, "attention_dropout", False)
            or any(isinstance(m, nn.Dropout) and m.p for m in model.modules())
            # Checkpointing drops the cache without a word. Releases differ in its name.
            or any(vars(m).get(name) for m in model.modules() for name in _CHECKPOINTS)
        ):
            raise ModelError("The model is in training mode, so scores would vary. Call eval().")

    def _check_sparse_attention(self, attended: int) -> None:
        """It picks the `attended` best keys, and may break ties by the length of the row."""
        ids = torch.arange(2 * attended, device=self.device)[None] % self.vocabulary
        rows = (ids[:, : attended * 3 // 2], ids)
        short, long = (self.run(row, ids[0, :0], use_cache=False)[0][-1] for row in rows)
        if not are_close(long[: len(short)], short):
            raise ModelError(
                f"{type(self.model).__name__}'s hidden states depend on padding, so its scores "
                "would depend on their batch."
            )

    def _read(self, keep: Tensor, hear: Hear, inputs: dict[str, Any], stop: bool = False) -> Any:
        if self._can_listen():
            return self._listen(partial(self._forward, keep, self.model, **inputs), hear, stop)
        return self._ask(partial(self._forward, keep, self.model), hear, inputs)

    @torch.no_grad()
    def _forward(self, keep: Tensor, model: Any, **inputs: Any) -> Any:
        self.check_mode()

        def chosen(hidden: Tensor) -> Tensor:
            return hidden.flatten(0, 1)[keep.to(hidden.device)][None]

        # Going through `forward` keeps what models do to their logits, such as Gemma 2's cap.
        with hooked([(self.model.get_output_embeddings(), chosen)]):
            return type(model).forward(model, **inputs | {"return_dict": True})

    def _can_listen(self) -> bool:
        if not self._blocks:
            return False
        _, *owners = accumulate(self._blocks.split("."), getattr, initial=self.model)
        return all(map(is_plain, [*owners, *self._tapped()]))

    def _tapped(self) -> list[nn.Module]:
        blocks: Any = self.model.get_submodule(self._blocks)
        return [blocks[layer] for layer in self.layers]

    def _listen(self, call: Callable[[], Any], hear: Hear, stop: bool = False) -> Any:
        heard = 0

        def take(state: Tensor) -> None:
            nonlocal heard
            hear(self._flat(state))
            heard += 1
            if stop and heard == len(self.layers):
                raise _Enough

        with hooked((block, take) for block in self._tapped()):
            output = call()
        if heard != len(self.layers):
            raise self._unheard()
        return output

    def _ask(self, forward: Callable[..., Any], hear: Hear, inputs: dict[str, Any]) -> Any:
        selection = self._selection
        wanted = inputs.get("output_hidden_states") or selection
        output = forward(**inputs | {"output_hidden_states": wanted})
        for state in self._reported(output):
            hear(state)
        return output

    @cached_property
    def _selection(self) -> list[int]:
        """This pass also has transformers install its hooks, which it cannot do while compiled."""
        trial = {"input_ids": self._first[None], "output_hidden_states": list(self.layers)}
        return self._indices(self._forward(self._first, self.model, **trial, use_cache=False))

    def _indices(self, output: Any) -> list[int]:
        # Some releases leave the embeddings out of a selection, which shifts it by one.
        return [layer - (len(output.hidden_states or ()) == self.depth) for layer in self.layers]

    def _reported(self, output: Any) -> list[Tensor]:
        states = dict(enumerate(output.hidden_states or ()))
        return [self._flat(states.get(index)) for index in self._indices(output)]

    def _flat(self, state: Tensor | None) -> Tensor:
        if state is None or state.ndim != 3:
            raise self._unheard()
        return state.flatten(0, 1).to(self.device)

    def _unheard(self) -> ModelError:
        return ModelError(
            f"{type(self.model).__name__} does not report the hidden states of layers "
            f"{self.layers}, so Guard cannot observe it."
        )


def are_close(found: Tensor, expected: Tensor) -> bool:
    """Whether two passes' hidden states differ only by rounding."""
    error = (found.float() - expected.float()).norm() / expected.float().norm()
    return bool(error < max(1e-4, 8 * torch.finfo(expected.dtype).eps))


def _blocks_path(model: nn.Module, depth: int) -> str:
    sizes: dict[str, int] = {
        path: sum(parameter.numel() for parameter in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(list(module.children())) == depth
    }
    return max(sizes, key=sizes.__getitem__, default="")


def _long_rope(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in (rope, *rope.values()):  # Some models have one set for each kind of layer.
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            return int(kind["original_max_position_embeddings"])
    return None


class _Enough(Exception):
    """Ends a pass whose remaining blocks nobody reads."""
