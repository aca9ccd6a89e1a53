"""The host's time for one of vLLM's decode steps, and the tokens that a prefill pools.

On a CPU the kernels are left out, since there they would run on the host. So are their launches.
"""

import statistics
import time
from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch

from benchmarks import models
from benchmarks.exact import DEVICE
from guard.integrations.vllm import steps
from guard.kernels.head import Range

ROWS, BLOCK, PREFILL = 256, 16, 8192


def main() -> None:
    guard = models.random_guard(models.random_llama(models.TOY), models.letters_tokenizer())
    tripwire = guard.enforcer(None, None).tripwire(DEVICE)
    batch = steps.Steps(guard.scorer, tripwire, ROWS, 64 * ROWS, BLOCK)
    hidden = [torch.randn(2 * PREFILL, guard.tap.width, device=DEVICE) for _ in guard.tap.layers]
    logits = torch.randn(ROWS, guard.tap.vocabulary, device=DEVICE)
    slots, ones = np.arange(ROWS), np.ones(ROWS, np.int64)

    batch.add(0, PREFILL, 0, range(PREFILL // BLOCK))
    with mock.patch.object(steps, "pool", wraps=steps.pool) as pool:
        batch.score(slots[:1], slots[:1], ones[:1] * PREFILL, hidden, logits)
    pooled = sum(int(Range(*call.args[1].T).length.sum()) for call in pool.call_args_list)
    print(f"A prefill of {PREFILL:,} tokens pools {pooled / PREFILL:.2f} times as many.")

    lengths = slots % BLOCK + 1  # So that a sixteenth of the rows fill a block in each step.
    for slot in range(ROWS):
        batch.add(slot, lengths[slot], 0, range(64 * slot, 64 * slot + 64))
    batch.score(slots, lengths.cumsum() - lengths, lengths, hidden, logits)
    stubs = {"project": lambda *_: None, "pool": lambda *_: None}
    times = []
    with nullcontext() if models.ON_GPU else mock.patch.multiple(steps, **stubs):
        for _ in range(500):
            began = time.perf_counter()
            batch.score(slots, slots, ones, hidden, logits)
            times.append(time.perf_counter() - began)
    print(
        f"A decode step of {ROWS} rows takes {1e3 * statistics.median(times):.2f} ms on the host."
    )


if __name__ == "__main__":
    main()
