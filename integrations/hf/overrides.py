"""The private steps of transformers' `generate` that Guard overrides, and the modes it refuses.

They are overridden on a shallow copy of the model, which shares the weights. The model itself is
not touched, so other callers and threads notice nothing.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import transformers
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode

from guard.errors import InputError, ModelError

if TYPE_CHECKING:
    from guard.integrations.hf.generation import Generation

# The parameters that each override counts on, in order.
_SIGNATURES = {
    "_validate_generation_mode": "generation_mode generation_config generation_mode_kwargs",
    "_prepare_cache_for_generation": (
        "generation_config model_kwargs generation_mode batch_size max_cache_length"
    ),
    "_sample": "input_ids logits_processor stopping_criteria generation_config",
    "get_compiled_call": "compile_config",
    "_update_model_kwargs_for_generation": "outputs model_kwargs",
}


def check_signatures() -> None:
    """In a release of transformers that changes these, Guard would not see what it must."""
    for name, parameters in _SIGNATURES.items():
        method = getattr(transformers.GenerationMixin, name, getattr(PreTrainedModel, name, None))
        found = list(inspect.signature(method).parameters)[1:] if method else []
        if found[: len(parameters.split())] != parameters.split():
            raise ModelError(
                f"transformers {transformers.__version__} has changed `{name}`, which guarded "
                "generation depends on. Upgrade Guard, or install transformers 5.27."
            )


def observed_copy(model: PreTrainedModel, generation: "Generation") -> Any:
    view: Any = copy.copy(model)
    view.__class__ = _observed(view.__class__)
    # The real model runs its own hooks and replaced methods when the copy calls it.
    vars(view).update(generation=generation, _forward_hooks={}, _forward_pre_hooks={})
    return view


@functools.cache
def _observed(base: type) -> type:
    class Observed(base):  # type: ignore[misc]
        if TYPE_CHECKING:  # transformers evaluates a model class's annotations.
            generation: "Generation"

        def _validate_generation_mode(self, mode: GenerationMode, config: Any, kwargs: Any) -> None:
            _refuse_mode(mode, config)
            super()._validate_generation_mode(mode, config, kwargs)

        def _prepare_cache_for_generation(
            self, config: Any, kwargs: Any, mode: Any, rows: int, length: int, *rest: Any
        ) -> Any:
            # A static cache gets room for the closing pass. The real model makes it, since that
            # remembers the largest size, and so spares a shorter request a new compilation.
            model: Any = self.generation.guard.model
            return model._prepare_cache_for_generation(
                config, kwargs, mode, rows, length + 1, *rest
            )

        def _sample(self, input_ids: Tensor, **kwargs: Any) -> Any:
            return self.generation.sample(self, super()._sample, input_ids, **kwargs)

        def get_compiled_call(self, config: Any) -> Callable[..., Any]:
            return self.generation.watched(self.generation.guard.model.get_compiled_call(config))

        def _update_model_kwargs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
            self.generation.model_kwargs = super()._update_model_kwargs_for_generation(
                *args, **kwargs
            )
            return self.generation.model_kwargs

    return Observed


def refuse_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # These leave `generate` before it validates its mode, or bring input that is not tokens.
    found = [name for name in ("custom_generate", "inputs_embeds") if kwargs.get(name) is not None]
    if kwargs.get("cache_implementation") == "paged":
        found.append("paged batching")
    if len(args) > 7:
        found.append("a positional streamer")
    if found:
        raise InputError(f"Guard cannot observe generation with {found[0]}.")


def _refuse_mode(mode: GenerationMode, config: Any) -> None:
    unseen = {
        mode.value.replace("_", " "): mode
        not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE),
        "paged batching": config.cache_implementation == "paged",
        "guidance_scale": config.guidance_scale not in (None, 1),
        "token_healing": config.token_healing,
        "a selection of output_hidden_states": not isinstance(
            config.output_hidden_states or False, bool
        ),
    }
    for name, used in unseen.items():
        if used:
            raise InputError(f"Guard cannot observe {name}. Use greedy search or plain sampling.")
