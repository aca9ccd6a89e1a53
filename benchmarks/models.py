"""The guards that are timed: real weights on a CPU, and Llama-3-8B's shapes on a GPU."""

import tempfile
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from guard import Guard
from guard.engine.model import best_device, load_tokenizer
from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.kernels.head import HeadWeights
from guard.kernels.muli import MuliWeights
from guard.lookup import SHIPPED
from guard.scoring.heads import Heads
from guard.text.chat import Chat

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = best_device()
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


def timed_guard(model: str) -> Guard:
    return random_guard(LLAMA_8B, model) if ON_GPU else Guard(model)


def random_head(width: int, device: torch.device) -> HeadWeights:
    weight = (torch.randn(4, width, 48, device=device) / width**0.5).bfloat16()
    return HeadWeights(weight, torch.zeros(48, device=device), torch.zeros(16, device=device))


def random_muli(vocabulary: int, device: torch.device) -> MuliWeights:
    index = torch.randperm(vocabulary, device=device)[:512].sort().values
    return MuliWeights(index, torch.randn(512, device=device) / 512, torch.zeros(1, device=device))


def never_flagging(guard: Guard) -> Guard:
    """`block` then does all its work, and still generates as many tokens as the bare model."""
    benign = {side: torch.full_like(logits, 1000) for side, logits in guard.heads.benign.items()}
    with tempfile.TemporaryDirectory() as folder:
        replace(guard.heads, benign=benign).save(folder)
        return Guard(guard.model, guard.tokenizer, heads=folder)


def random_guard(shapes: dict[str, int], tokenizer: str) -> Guard:
    with DEVICE:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**shapes), dtype=torch.bfloat16).eval()
    runner = Runner(Tap(model), Chat(load_tokenizer(tokenizer)))
    tap, cpu, like = runner.tap, torch.device("cpu"), Heads.load(SHIPPED / SMALL.partition("/")[2])
    sides = {side: random_head(tap.width, cpu) for side in like.sides}
    muli = random_muli(tap.vocabulary, cpu)
    shape = {
        "depth": tap.depth,
        "width": tap.width,
        "vocabulary": tap.vocabulary,
        "layers": tap.layers,
    }
    card, fingerprint = (
        like.card.model_copy(update=shape),
        runner.fingerprint().outputs(sides, muli),
    )
    with tempfile.TemporaryDirectory() as folder:
        replace(like, card=card, sides=sides, muli=muli, fingerprint=fingerprint).save(folder)
        return Guard(model, runner.chat.tokenizer, heads=folder)
