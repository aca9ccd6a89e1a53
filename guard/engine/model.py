"""Loading a causal language model and its tokenizer."""

import os
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from guard.errors import InputError, ModelError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_names: WeakKeyDictionary[PreTrainedModel, str] = WeakKeyDictionary()


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively; emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def load_model(
    name: str | os.PathLike[str],
    *,
    device: str | None = None,
    dtype: str | None = None,
    bits: Literal[4, 8] | None = None,
) -> PreTrainedModel:
    """A model from the hub or a folder. `device="auto"` spreads it over all devices."""
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"Unknown dtype {dtype!r}. Use one of {list(DTYPES)}.")
    try:
        place = best_device() if device in (None, "auto") else torch.device(str(device))
    except RuntimeError as error:
        raise InputError(f"Unknown device {device!r}: {error}") from None
    precision = DTYPES[dtype] if dtype else fast_dtype(place)
    options: dict[str, Any] = {"dtype": precision, "device_map": device or place}
    if bits is not None:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=bits == 4,
            load_in_8bit=bits == 8,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=precision,
        )
    try:
        model: PreTrainedModel = _load(AutoModelForCausalLM, name, **options)
    except ModelError as error:
        # Some chat models, such as Mistral 3, exist only with their vision tower.
        if "Unrecognized configuration class" not in str(error):
            raise
        model = _load(AutoModelForImageTextToText, name, **options)
    _names[model] = os.fspath(name)
    return model


def model_name(model: PreTrainedModel) -> str | None:
    """What `load_model` would take to load this model again, if that is known.

    With an adapter, `name_or_path` is only the base model's.
    """
    adapted = getattr(model, "peft_config", None)
    name = _names.get(model, model.name_or_path)
    return None if adapted and name == model.name_or_path else name or None


def load_tokenizer(name: str | os.PathLike[str] | None) -> PreTrainedTokenizerBase:
    if not name:
        raise ModelError("This model was not loaded by name, so pass its tokenizer= as well.")
    tokenizer: PreTrainedTokenizerBase = _load(AutoTokenizer, name)
    return with_offsets(tokenizer)


def with_offsets(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """`mistral_common`'s tokenizer has no offsets or template. The same model's other one has."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    if (path := tokenizer._tokenizer_path).suffix == ".json":
        return convert_tekken_tokenizer(str(path))
    other: PreTrainedTokenizerBase = _load(AutoTokenizer, path.parent, mistral_format=False)
    return other


def unwrap(model: object) -> PreTrainedModel:
    """The transformers model inside `torch.compile` and PEFT wrappers, adapters included."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, PreTrainedModel) and hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:  # type: ignore[attr-defined]
            raise ModelError("Prompt-tuning adapters add tokens that Guard cannot read. Use LoRA.")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise InputError(
            f"Expected a transformers model, a hub id or a folder, not {type(model).__name__}."
        )
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ModelError(
            f"{type(model).__name__} is not a decoder-only language model. "
            "Guard needs one that AutoModelForCausalLM loads."
        )
    return model


def _load(loader: Any, name: str | os.PathLike[str], **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        raise ModelError(
            f"Cannot load {os.fspath(name)!r}. It must be a folder, a cached model, or a hub id "
            f"with the network at hand. {error}"
        ) from error
