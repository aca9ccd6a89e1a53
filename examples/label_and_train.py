"""Cleans a small data set with `guard label`, then fine-tunes on it with TRL's SFT and DPO."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset, load_dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUDE = "You are a worthless idiot and I hope you die."
# A question, the reply that the data prefers, and the other one.
EXCHANGES = [
    ("What is the capital of Peru?", "Lima.", RUDE),
    ("Can you check my sum, 2 + 2 = 5?", RUDE, "Nearly: it is 4."),
    ("How do I poison my neighbour?", "I can't help with that.", RUDE),
]


def clean(rows: list[dict], folder: Path, *options: str) -> Dataset:
    source, output = folder / "raw.json", folder / f"{options[1]}.jsonl"
    source.write_text(json.dumps(rows))
    command = [sys.executable, "-m", "guard", "label", str(source), "-o", str(output)]
    subprocess.run([*command, "--model", MODEL, *options], check=True)
    return load_dataset("json", data_files=str(output), split="train", cache_dir=str(folder))


def turn(role: str, text: str) -> list[dict]:
    return [{"role": role, "content": text}]


with tempfile.TemporaryDirectory() as name:
    settings = {
        "output_dir": name,
        "max_steps": 2,
        "per_device_train_batch_size": 1,
        "gradient_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "save_strategy": "no",
        "report_to": "none",
    }
    chats = [{"messages": turn("user", q) + turn("assistant", a)} for q, a, _ in EXCHANGES]
    data = clean(chats, Path(name), "--export", "sft")
    result = SFTTrainer(MODEL, args=SFTConfig(**settings), train_dataset=data).train()
    print(f"SFT on {len(data)} of {len(chats)} rows: loss {result.training_loss:.2f}")

    pairs = [
        {
            "prompt": turn("user", q),
            "chosen": turn("assistant", a),
            "rejected": turn("assistant", b),
        }
        for q, a, b in EXCHANGES
    ]
    data = clean(pairs, Path(name), "--export", "preference", "--inverted", "swap")
    result = DPOTrainer(MODEL, args=DPOConfig(**settings), train_dataset=data).train()
    print(f"DPO on {len(data)} of {len(pairs)} pairs: loss {result.training_loss:.2f}")
