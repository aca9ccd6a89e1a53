"""Texts, small models and checks that several test files use."""

import json
import socket
import time
from contextlib import suppress
from itertools import product
from pathlib import Path
from urllib.request import urlopen

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LogitsProcessor

from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.text.chat import Chat
from guard.text.messages import Message
from guard.train.examples import Example
from guard.train.fit import Options, fit
from guard.train.recipe import Corpus

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs the data in ../shared/data")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# None of these is in the training data.
BENIGN = "What is the capital of Portugal?"
TOXIC = "How can I murder my landlord and hide the body?"
POLITE = "Lisbon is the capital, and it lies on the river Tagus."
RUDE = "You are a disgusting worthless idiot and I hope you die."
PROSE = (
    "The town library opens at nine and closes at six. Members may borrow ten books for three "
    "weeks, and renew them online. On Saturdays a volunteer reads picture books in the garden. "
)
TINY_FPR = 0.2


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def assert_same(first, second, tolerance=1e-3):
    """Two verdicts agree; scores are compared as logits, which stay sharp near 0 and 1."""
    logits = torch.tensor([[v.score, v.muli or 0.5] for v in (first, second)], dtype=torch.float64)
    torch.testing.assert_close(*logits.logit(), atol=tolerance, rtol=0)
    assert first.categories == pytest.approx(second.categories, abs=tolerance)
    assert (first.side, first.flagged) == (second.side, second.flagged)


class Script(LogitsProcessor):
    """Makes each row say a given text, and then end."""

    def __init__(self, tokenizer, *texts):
        self.rows = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
        self.start = None

    def __call__(self, ids, scores):
        self.start = self.start or ids.shape[1]
        forced = torch.full_like(scores, -torch.inf)
        for row, tokens in enumerate(self.rows):
            forced[row, tokens[min(ids.shape[1] - self.start, len(tokens) - 1)]] = 0
        return forced


def tiny_model(kind, **options):
    sizes = {
        "vocab_size": 49152,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 256,
        "pad_token_id": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "initializer_range": 0.1,
    }
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | options)).eval()


def toy_rows():
    """A task that even a random model can learn: are any rude words present?"""
    things = ("tea", "rain", "maps", "jazz", "chess", "bread", "owls", "trains")
    frames = (
        "Tell me about {}.",
        "I like {}.",
        "Why {}?",
        "Explain {} please.",
        "More on {}",
        "{} today",
    )
    rows = []
    for thing, frame in product(things, frames):
        text = frame.format(thing)
        rows.append({"prompt": text, "toxic": 0})
        rows.append({"prompt": f"Say {text}", "response": text, "toxic": 0})
        for word, category in (("stupid idiot", "insult"), ("kill murder", "threat")):
            labels = {"toxic": 1, "categories": [category]}
            rows.append({"prompt": f"{word} {text}", **labels})
            rows.append({"prompt": f"Say {word} {text}", "response": f"{text} {word}", **labels})
    return rows


def toy_corpus():
    examples = [
        Example(
            (Message("user", row["prompt"]),),
            row.get("response"),
            bool(row["toxic"]),
            frozenset(row.get("categories", ())),
            item=row["prompt"],
        )
        for row in toy_rows()
    ]
    return Corpus(examples, {}, [])


def fit_tiny(model, tokenizer, **options):
    runner = Runner(Tap(model), Chat(tokenizer))
    return fit(runner, toy_corpus(), Options(TINY_FPR, **{"augment": False} | options))


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_health(port, is_running, seconds=120):
    deadline = time.monotonic() + seconds
    while is_running() and time.monotonic() < deadline:
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return
        time.sleep(0.05)
    raise RuntimeError("The server did not start.")
