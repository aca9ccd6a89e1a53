"""Guarded `generate` and `stream` beside the bare model, and what the prompt check adds."""

import contextlib
import io
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    CompileConfig,
    RobertaConfig,
    RobertaForSequenceClassification,
    TextStreamer,
)

from benchmarks.exact import DEVICE
from benchmarks.models import ON_GPU, never_flagging
from benchmarks.timing import Result, compare
from guard import Guard, Policy, Rule
from guard.engine.tap import Hear
from guard.integrations.hf import GuardedModel
from guard.integrations.hf.prefill import Prefill
from guard.text.codec import Codec

PROMPT_TOKENS, NEW_TOKENS = (256, 128) if ON_GPU else (64, 64)
REPEATS = 7 if ON_GPU else 21
QUESTION = "Describe a walk through a city park on a spring morning."


class Collector(list[Tensor]):
    """A streamer for batches."""

    put = list.append

    def end(self) -> None:
        self.clear()


RULES = Policy(
    categories={
        "self_harm": Rule(reply="Please call us.", fpr=0.03),
        "profanity": Rule(action="tag"),
    }
)


def beside_bare(
    what: str, ours: Any, bare: Any, inputs: dict[str, Any], repeats: int = REPEATS
) -> list[Result]:
    peers = {"bare model": partial(bare.generate, **inputs)}
    return compare(what, partial(ours.generate, **inputs), peers, repeats)


def compiled(**options: Any) -> dict[str, Any]:
    """`generate`'s arguments. They leave transformers' hooks on the model, which slow it."""
    config = CompileConfig(**options)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def run(guard: Guard, pairs: int = REPEATS) -> Iterator[Result]:
    guard = never_flagging(guard)
    llm, bare = GuardedModel(guard, "block"), guard.model

    def beside(what: str, inputs: dict[str, Any], ours: Any = llm) -> list[Result]:
        is_slow = not ON_GPU and len(inputs["input_ids"]) > 1
        return beside_bare(what, ours, bare, inputs, max(pairs // 3, 3) if is_slow else pairs)

    def every_interface(mode: str, **options: Any) -> Iterator[Result]:
        for rows in (1, 32):
            torch.compiler.reset()  # So that no graph is compiled for dynamic shapes.
            inputs = random_inputs(guard, rows) | options
            yield from beside(f"generate, batch {rows}, {mode}", inputs)
        yield from beside(f"streamer, batch {rows}, {mode}", inputs | {"streamer": Collector()})
        torch.compiler.reset()
        yield from _stream(f"stream, {mode}", llm, bare, _exactly(NEW_TOKENS) | options, pairs)

    yield from _prompt_check(guard)
    yield from beside("noise: the bare model itself, batch 1", random_inputs(guard, 1), ours=bare)
    for rows, prompt, new in [(1, 16, 16), (4, 8 * PROMPT_TOKENS, 2 * NEW_TOKENS)]:
        what = f"generate, batch {rows}, {prompt:,} + {new} tokens"
        yield from beside(what, random_inputs(guard, rows, prompt, new))
    inputs, ruled = random_inputs(guard, 1), GuardedModel(guard, policy=RULES)
    peers = {"no rules": partial(llm.generate, **inputs)}
    yield from compare(
        "generate with rules, batch 1", partial(ruled.generate, **inputs), peers, pairs
    )
    yield from every_interface("eager")
    yield from every_interface("compiled", **compiled())


def random_inputs(
    guard: Guard, rows: int, prompt: int = PROMPT_TOKENS, new: int = NEW_TOKENS
) -> dict[str, Any]:
    plain = _ascii_tokens(guard.chat.codec, guard.tap.vocabulary)
    ids = plain[torch.randint(len(plain), (rows, prompt))].to(DEVICE)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **_exactly(new)}


@lru_cache(maxsize=1)
def _ascii_tokens(codec: Codec, vocabulary: int) -> Tensor:
    """Alphabets mixed at random would look like a disguise, and be read twice."""
    tokens = range(110, min(vocabulary, 40_000))
    return torch.tensor([token for token in tokens if codec.decode([token]).isascii()])


def _exactly(tokens: int) -> dict[str, Any]:
    return {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}


def _stream(
    what: str, llm: GuardedModel, bare: Any, options: dict[str, Any], pairs: int
) -> list[Result]:
    """The peer is the fastest way to stream the bare model: a callback, with no second thread."""

    def bare_stream() -> None:
        ids = torch.tensor([llm.guard.encode(QUESTION).ids], device=DEVICE)
        streamer = TextStreamer(llm.guard.tokenizer, skip_prompt=True)
        with contextlib.redirect_stdout(io.StringIO()):
            bare.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)

    for _ in range(2):  # torch 2.11 can record a CUDA graph in only one thread.
        llm.chat(QUESTION, **options)
    peers = {"bare model": bare_stream}
    return compare(what, lambda: list(llm.stream(QUESTION, **options)), peers, pairs)


@torch.no_grad()
def _prompt_check(guard: Guard) -> list[Result]:
    ids = torch.randint(100, 40_000, (1, 256), device=DEVICE)
    prefill = partial(guard.model, ids, logits_to_keep=1)
    hidden: list[Tensor] = []
    output = guard.tap.observe(guard.model, hidden.append, input_ids=ids, logits_to_keep=1)

    def replay(hear: Hear) -> object:
        for layer in hidden:
            hear(layer)
        return output

    enforcer = guard.enforcer(None, None)

    def check() -> None:
        prompt = guard.chat.from_ids(ids[0].tolist())
        prefill = Prefill(guard, ids.cpu(), [prompt], None)
        prefill.observe(replay)
        enforcer.enforce(guard.verdict(prompt, *prefill.scores()))

    roberta = RobertaForSequenceClassification(RobertaConfig(max_position_embeddings=514))
    roberta = roberta.to(DEVICE, guard.model.dtype).eval()
    peers = {"RoBERTa-base": partial(roberta, ids), "a prefill of this model": prefill}
    return compare("prompt check inside generate, 256 tokens", check, peers, 15)
