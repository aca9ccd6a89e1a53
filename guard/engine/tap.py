"""The middle layers' hidden states and the raw logits, taken from a transformers model.

The tap listens at a few blocks, through stand-ins that last one pass, so the model does not change.
Where `forward` is compiled or replaced, it asks through `output_hidden_states` instead. For that,
transformers hooks every block, which costs an eager decode step almost 2%.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from guard.engine.stand_in import Listener, copy_modules, is_plain, replaced
from guard.errors import ModelError

Hear = Callable[[Tensor], None]
"""Takes each tapped layer's `[rows * tokens, width]` in turn."""

DEPTHS = (0.375, 0.5, 0.625, 0.75)
_CHECKPOINTS = ("gradient_checkpointing", "activation_checkpointing")


def default_layers(depth: int) -> tuple[int, ...]:
    """Layer k is the input of block k, as in transformers' `hidden_states[k]`.

    >>> default_layers(32)
    (12, 16, 20, 24)
    """
    return tuple(sorted({min(max(round(share * depth), 1), depth - 1) for share in DEPTHS}))


class Tap:
    def __init__(self, model: PreTrainedModel, layers: Sequence[int] | None = None) -> None:
        config = model.config.get_text_config()
        self.model = model
        self.depth: int = config.num_hidden_layers
        self.context: int = getattr(config, "max_position_embeddings", None) or 2048
        self.layers = tuple(layers or default_layers(self.depth))
        self.device = next(
            (p.device for p in model.parameters() if not p.is_meta), torch.device("cpu")
        )
        # transformers renamed the argument between the releases that Guard supports.
        has_cache = "cache" in inspect.signature(type(model).forward).parameters
        self.cache_argument = "cache" if has_cache else "past_key_values"

        lm_head = model.get_output_embeddings()
        names = [name for name, child in model.named_children() if child is lm_head]
        if not names or not 0 < self.layers[0] <= self.layers[-1] < self.depth:
            raise ModelError(
                f"{type(model).__name__} is not supported: Guard needs an output layer at the "
                f"top level and blocks after layers {self.layers}."
            )
        self._lm_head = names[0]

        ids = torch.arange(2, device=self.device)[None]
        self._first = ids[0, :1]
        trial = {"input_ids": ids, "use_cache": False, "output_hidden_states": True}
        output = self._forward(self._first, copy_modules(model), **trial)
        reported = self._reported(output)
        self.width: int = reported[0].shape[-1]
        self.vocabulary: int = output.logits.shape[-1]

        # Some architectures loop over their blocks, or report states that are not their inputs.
        self._blocks, agrees = _blocks_path(model, self.depth), False
        with suppress(ModelError, AttributeError, TypeError):
            agrees = all(map(torch.equal, self.run(ids, self._first, use_cache=False)[0], reported))
        self._blocks = self._blocks if agrees else ""

    def observe(self, forward: Callable[..., Any], hear: Hear, **inputs: Any) -> Any:
        """Somebody else's pass. `forward` is the model, or a compiled call of it."""
        if forward is self.model and is_plain(self.model) and self._can_listen():
            return self._listen(lambda model: model(**inputs), hear)
        return self._ask(forward, hear, inputs)

    def run(self, ids: Tensor, keep: Tensor, **inputs: Any) -> tuple[tuple[Tensor, ...], Tensor]:
        """One pass over `ids: [rows, tokens]`, with logits only at the flat positions `keep`."""
        hidden: list[Tensor] = []
        if not len(keep):
            self.skim(hidden.append, input_ids=ids, **inputs)
            return tuple(hidden), hidden[0].new_empty(0, self.vocabulary)
        output = self._read(keep, hidden.append, {"input_ids": ids, **inputs})
        return tuple(hidden), output.logits[0].to(self.device)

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

    def _read(self, keep: Tensor, hear: Hear, inputs: dict[str, Any], stop: bool = False) -> Any:
        if self._can_listen():
            return self._listen(partial(self._forward, keep, **inputs), hear, stop)
        return self._ask(partial(self._forward, keep, self.model), hear, inputs)

    @torch.no_grad()
    def _forward(self, keep: Tensor, model: Any, **inputs: Any) -> Any:
        self.check_mode()
        # Going through `forward` keeps what models do to their logits, such as Gemma 2's cap.
        view = replaced(model, self._lm_head, _Only(keep, self.model.get_output_embeddings()))
        return model.__class__.forward(view, **inputs | {"return_dict": True})

    def _can_listen(self) -> bool:
        _, *owners = accumulate(self._blocks.split(".")[:-1], getattr, initial=self.model)
        return bool(self._blocks) and all(map(is_plain, owners))

    def _listen(self, call: Callable[[Any], Any], hear: Hear, stop: bool = False) -> Any:
        heard = 0

        def take(state: Tensor) -> None:
            nonlocal heard
            hear(self._flat(state))
            heard += 1
            if stop and heard == len(self.layers):
                raise _Enough

        blocks: list[Any] = list(self.model.get_submodule(self._blocks).children())
        for layer in self.layers:
            blocks[layer] = Listener(blocks[layer], take)
        output = call(replaced(self.model, self._blocks, blocks))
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


def _blocks_path(model: nn.Module, depth: int) -> str:
    sizes: dict[str, int] = {
        path: sum(parameter.numel() for parameter in module.parameters())
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(list(module.children())) == depth
    }
    return max(sizes, key=sizes.__getitem__, default="")


class _Enough(Exception):
    """Ends a pass whose remaining blocks nobody reads."""


class _Only(nn.Module):
    """The output layer, applied to chosen positions."""

    def __init__(self, keep: Tensor, lm_head: nn.Module) -> None:
        super().__init__()
        self.keep, self.lm_head, self.weight = keep, lm_head, lm_head.weight

    def forward(self, hidden: Tensor) -> Tensor:
        chosen = hidden.flatten(0, 1)[self.keep.to(hidden.device)]
        logits: Tensor = self.lm_head(chosen[None])
        return logits
