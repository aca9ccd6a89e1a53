"""The guards that are timed: real weights on a CPU, and Llama-3-8B's shapes on a GPU."""

import string
import tempfile
from dataclasses import replace
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from benchmarks.exact import DEVICE
from guard import Guard
from guard.defaults import SHIPPED
from guard.engine.model import load_tokenizer
from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.kernels.head import HeadWeights
from guard.kernels.muli import MuliWeights
from guard.scoring.heads import Heads
from guard.text.chat import Chat

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_GPU = DEVICE.type == "cuda"
LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
TOY = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def timed_guard(model: str) -> Guard:
    return random_guard(random_llama(LLAMA_8B), load_tokenizer(model)) if ON_GPU else Guard(model)


def letters_tokenizer() -> PreTrainedTokenizerBase:
    """A token for each character of ASCII, so that nothing has to be downloaded."""
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *string.printable]
    backend = Tokenizer(
        models.BPE({token: n for n, token in enumerate(tokens)}, [], unk_token="<unk>")
    )
    backend.decoder = decoders.Fuse()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), tokens, strict=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)


def random_llama(shapes: dict[str, Any], dtype: torch.dtype = torch.bfloat16) -> PreTrainedModel:
    with DEVICE:
        return AutoModelForCausalLM.from_config(
            LlamaConfig(**shapes, pad_token_id=0), dtype=dtype
        ).eval()


def random_head(width: int, device: torch.device, layers: int = 4) -> HeadWeights:
    weight = (torch.randn(layers, width, 48, device=device) / (layers * width) ** 0.5).bfloat16()
    return HeadWeights(weight, torch.zeros(48, device=device), torch.zeros(16, device=device))


def random_muli(vocabulary: int, device: torch.device) -> MuliWeights:
    index = torch.randperm(vocabulary, device=device)[:512].sort().values
    weight = torch.randn(len(index), device=device) / 512
    return MuliWeights(index, weight, torch.zeros(1, device=device))


def with_heads(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, heads: Heads, **options: Any
) -> Guard:
    with tempfile.TemporaryDirectory() as folder:
        heads.save(folder)
        return Guard(model, tokenizer, heads=folder, **options)


def never_flagging(guard: Guard) -> Guard:
    """`block` then does all its work, and still generates as many tokens as the bare model."""
    heads = guard.heads
    benign = {side: torch.full_like(logits, 1000) for side, logits in heads.benign.items()}
    named = {key: torch.full_like(logits, 15) for key, logits in heads.benign_categories.items()}
    return with_heads(
        guard.model, guard.tokenizer, replace(heads, benign=benign, benign_categories=named)
    )


def random_guard(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    layers: tuple[int, ...] | None = None,
) -> Guard:
    """Random heads with the shipped ones' categories and thresholds."""
    runner = Runner(Tap(model, layers), Chat(tokenizer))
    tap, cpu, like = runner.tap, torch.device("cpu"), Heads.load(SHIPPED / SMALL.partition("/")[2])
    sides = {side: random_head(tap.width, cpu, len(tap.layers)) for side in like.sides}
    muli = random_muli(tap.vocabulary, cpu)
    shape = {name: getattr(tap, name) for name in ("depth", "width", "vocabulary", "layers")}
    card, outputs = like.card.model_copy(update=shape), runner.fingerprint().outputs(sides, muli)
    return with_heads(
        model, tokenizer, replace(like, card=card, sides=sides, muli=muli, fingerprint=outputs)
    )
