"""The middle layers' hidden states and the raw logits, taken from a transformers model.

The tap uses the model's own `output_hidden_states` selection, which is per call and per thread,
and survives `torch.compile`. Guard installs no hook of its own, and replaces nothing on the model.
"""

import copy
import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from guard.errors import ModelError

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

        # Some releases leave the embeddings out of a selection, which shifts the indices by one.
        self.selection = list(self.layers)
        first = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        trial = {"input_ids": first, "use_cache": False}
        output = self._call(model, first[0], trial)
        if len(output.hidden_states or ()) == self.depth:
            self.selection = [layer - 1 for layer in self.layers]
            output = self._call(model, first[0], trial)
        self.width: int = self.hidden(output)[0].shape[-1]
        self.vocabulary: int = output.logits.shape[-1]
        self._blocks = self._find_blocks(trial, self.hidden(output))

    def hidden(self, output: Any) -> tuple[Tensor, ...]:  # layers x [rows * tokens, width]
        """From a pass run with `output_hidden_states` set to `selection`, or to True."""
        states = output.hidden_states or ()
        indices = self.layers if len(states) > self.depth else self.selection
        found = [states[index] if index < len(states) else None for index in indices]
        if any(state is None or state.ndim != 3 for state in found):
            raise ModelError(
                f"{type(self.model).__name__} does not report the hidden states of layers "
                f"{self.layers}, so Guard cannot observe it."
            )
        return tuple(state.flatten(0, 1).to(self.device) for state in found if state is not None)

    def run(self, ids: Tensor, keep: Tensor, **inputs: Any) -> tuple[tuple[Tensor, ...], Tensor]:
        """One pass over `ids: [rows, tokens]`, with logits only at the flat positions `keep`."""
        if not len(keep):
            hidden = self.hidden(self.short_pass(input_ids=ids, **inputs))
            return hidden, hidden[0].new_empty(0, self.vocabulary)
        output = self._call(self.model, keep, {"input_ids": ids, **inputs})
        return self.hidden(output), output.logits[0].to(self.device)

    def short_pass(self, **inputs: Any) -> Any:
        """A pass for `hidden` alone. It leaves out the logits, and the last layers of any cache."""
        if self._blocks is None:
            return self._call(self.model, torch.zeros(1, dtype=torch.long), inputs)
        return self._call(self._shortened(self._blocks), None, inputs)

    def _shortened(self, path: str) -> nn.Module:
        blocks: Any = self.model.get_submodule(path)
        # One block more than is read, because transformers normalises the last state.
        return _replaced(self.model, path, blocks[: self.layers[-1] + 1])

    def _find_blocks(self, trial: dict[str, Any], expected: tuple[Tensor, ...]) -> str | None:
        """The path of the model's list of blocks, if it gives the same states without its end."""
        sizes = {
            path: sum(parameter.numel() for parameter in module.parameters())
            for path, module in self.model.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == self.depth
        }
        # Some architectures count their blocks from the config, or work on the logits.
        with suppress(IndexError, ValueError, RuntimeError, ModelError):
            path: str = max(sizes, key=sizes.__getitem__)
            found = self.hidden(self._call(self._shortened(path), None, trial))
            if all(map(torch.equal, found, expected)):
                return path
        return None

    @torch.no_grad()
    def _call(self, model: nn.Module, keep: Tensor | None, inputs: dict[str, Any]) -> Any:
        self.check_mode()
        # Going through `forward` keeps what models do to their logits, such as Gemma 2's cap.
        view = _replaced(model, self._lm_head, _Only(keep, self.model.get_output_embeddings()))
        wanted = {"output_hidden_states": self.selection, "return_dict": True}
        return type(view).forward(view, **inputs | wanted)

    def check_mode(self) -> None:
        model = self.model
        if model.training and (
            getattr(model.config, "attention_dropout", False)
            or any(isinstance(m, nn.Dropout) and m.p for m in model.modules())
            # Checkpointing drops the cache without a word. Releases differ in its name.
            or any(vars(m).get(name) for m in model.modules() for name in _CHECKPOINTS)
        ):
            raise ModelError("The model is in training mode, so scores would vary. Call eval().")


def _replaced(module: nn.Module, path: str, other: nn.Module) -> nn.Module:
    """A shallow copy, which shares the weights, with another submodule at `path`."""
    name, _, rest = path.partition(".")
    view = copy.copy(module)
    child = _replaced(module.get_submodule(name), rest, other) if rest else other
    view._modules = module._modules | {name: child}
    return view


class _Only(nn.Module):
    """The output layer, applied to chosen positions or to none."""

    def __init__(self, keep: Tensor | None, lm_head: nn.Module) -> None:
        super().__init__()
        self.keep, self.lm_head, self.weight = keep, lm_head, lm_head.weight

    def forward(self, hidden: Tensor) -> Tensor:
        if self.keep is None:
            return hidden[:, :0]
        chosen = hidden.flatten(0, 1)[self.keep.to(hidden.device)]
        logits: Tensor = self.lm_head(chosen[None])
        return logits
