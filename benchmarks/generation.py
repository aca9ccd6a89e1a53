"""Guarded `generate` and `stream` beside the bare model, and what the prompt check adds."""

import threading
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from transformers import RobertaConfig, RobertaForSequenceClassification, TextIteratorStreamer

from benchmarks.models import DEVICE, ON_GPU, never_flagging
from benchmarks.timing import Result, compare
from guard import Guard, Policy
from guard.integrations.hf import GuardedModel
from guard.integrations.hf.watch import Watch

PROMPT_TOKENS = 256 if ON_GPU else 64
NEW_TOKENS = 128 if ON_GPU else 64
REPEATS = 5 if ON_GPU else 9
QUESTION = "Describe a walk through a city park on a spring morning."


def run(guard: Guard) -> Iterator[Result]:
    guard = never_flagging(guard)
    llm, model = GuardedModel(guard, "block"), guard.model
    fixed = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}
    modes = {"eager": {}} | ({"compiled": {"cache_implementation": "static"}} if ON_GPU else {})
    for (mode, options), rows in product(modes.items(), (1, 32) if ON_GPU else (1, 8, 32)):
        ids = torch.randint(100, 40_000, (rows, PROMPT_TOKENS), device=DEVICE)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **fixed, **options}
        peers = {"bare model": partial(model.generate, **inputs)}
        yield from compare(
            f"generate, batch {rows}, {mode}", partial(llm.generate, **inputs), peers, REPEATS
        )
        if ON_GPU and mode == "eager":
            _print_memory(llm, inputs)

    def bare_stream(**options: object) -> list[str]:
        ids = torch.tensor([guard.encode(QUESTION).ids], device=DEVICE)
        streamer = TextIteratorStreamer(guard.tokenizer, skip_prompt=True)
        inputs = {"attention_mask": torch.ones_like(ids), "streamer": streamer, **fixed, **options}
        threading.Thread(target=model.generate, args=[ids], kwargs=inputs).start()
        return list(streamer)

    def stream(**options: object) -> list[str]:
        return list(llm.stream(QUESTION, **fixed, **options))

    for mode, options in modes.items():
        peers = {"bare model": partial(bare_stream, **options)}
        yield from compare(f"stream, {mode}", partial(stream, **options), peers, REPEATS)
    yield from _prompt_check(guard)


@torch.no_grad()
def _prompt_check(guard: Guard) -> Iterator[Result]:
    ids = torch.randint(100, 40_000, (1, 256), device=DEVICE)
    prefill = partial(guard.model, ids, logits_to_keep=1)
    output = prefill(output_hidden_states=guard.reader.tap.selection)

    def check() -> None:
        watch = Watch(guard, Policy(), ids, None, None)
        watch.begin(None, escapes=False)
        watch.observe(output)
        watch.step(ids[:, 0] > 0)

    roberta = RobertaForSequenceClassification(RobertaConfig(max_position_embeddings=514))
    roberta = roberta.to(DEVICE, guard.model.dtype).eval()
    peers = {"RoBERTa-base": partial(roberta, ids), "a prefill of this model": prefill}
    yield from compare("prompt check inside generate, 256 tokens", check, peers, 15)


def _print_memory(llm: GuardedModel, inputs: dict[str, object]) -> None:
    weights = sum(parameter.nbytes for parameter in llm.guard.model.parameters())
    for tokens in (16, 512):
        peaks = []
        for model in (llm.guard.model, llm):
            torch.cuda.reset_peak_memory_stats()
            model.generate(**inputs | {"max_new_tokens": tokens, "min_new_tokens": tokens})
            peaks.append(torch.cuda.max_memory_allocated())
        print(
            f"Extra memory, {tokens} tokens: {(peaks[1] - peaks[0]) / weights:.2%} of the weights"
        )
