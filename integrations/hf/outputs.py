"""Takes blocked rows out of what `generate` returns."""

from typing import Any

import torch
from torch import Tensor

_PER_STEP = ("scores", "logits", "attentions", "hidden_states")


def refuse(tokens: Tensor, refusals: list[list[int] | None], pad: int) -> Tensor:
    rows = zip(tokens, refusals, strict=True)
    kept = [row if refusal is None else tokens.new_tensor(refusal) for row, refusal in rows]
    return torch.nn.utils.rnn.pad_sequence(kept, batch_first=True, padding_value=pad)


def erase(result: Any, blocked: list[bool], steps: int) -> None:
    """Zero the blocked rows of every per-step output, and keep one entry for each token."""

    def zeroed(value: Any, rows: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(zeroed(part, rows) for part in value)
        if value is not None:
            value = value.clone()
            value[rows] = 0
        return value

    for name in _PER_STEP:
        if values := result.get(name):
            filler = (zeroed(values[-1], slice(None)),) * (steps - len(values))
            result[name] = zeroed(values[:steps], torch.tensor(blocked)) + filler
