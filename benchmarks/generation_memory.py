"""What guarding adds to the peak of `generate`'s tensors, as a share of the model's weights."""

from functools import partial
from itertools import accumulate

import torch
import typer
from torch.profiler import profile

from benchmarks.generation import PROMPT_TOKENS, random_inputs
from benchmarks.models import ON_GPU, SMALL, never_flagging, timed_guard
from benchmarks.timing import Call
from guard.integrations.hf import GuardedModel

CASES = [
    *((rows, PROMPT_TOKENS, new, None) for rows in (1, 32) for new in (16, 2 * PROMPT_TOKENS)),
    *((8, 8 * PROMPT_TOKENS, 16, chunk) for chunk in (None, PROMPT_TOKENS)),
]


def peak_bytes(call: Call) -> int:
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(profile_memory=True) as trace:
        call()
    events = (e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def main(model: str = SMALL) -> None:
    guard = never_flagging(timed_guard(model))
    weights = sum(parameter.nbytes for parameter in guard.model.parameters())
    print(
        "| Batch | Prompt | Chunk | New tokens | Bare, MB | Guarded, MB | Extra, of the weights |"
    )
    for rows, prompt, new, chunk in CASES:
        # The cache is returned, which is the costlier case.
        inputs = random_inputs(guard, rows, prompt, new)
        inputs |= {"return_dict_in_generate": True, "prefill_chunk_size": chunk}
        bare, guarded = (
            peak_bytes(partial(llm.generate, **inputs))
            for llm in (guard.model, GuardedModel(guard, "block"))
        )
        sizes = f"{bare / 1e6:,.1f} | {guarded / 1e6:,.1f} | {(guarded - bare) / weights:.2%}"
        print(f"| {rows} | {prompt} | {chunk or ''} | {new} | {sizes} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
