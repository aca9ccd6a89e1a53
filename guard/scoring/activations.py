"""What an engine hands over for scoring."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from guard.text.passage import Passage


@dataclass
class Activations:
    """What one forward pass showed of some passages. A passage's activations arrive in order."""

    passages: list[int]
    lengths: list[int]
    hidden: tuple[Tensor, ...]  # layers x [sum(lengths), width]
    finished: list[int]
    """The prompts that ended in this pass."""
    logits: Tensor  # [len(finished), vocabulary]


Read = Callable[[Sequence[Passage]], Iterable[Activations]]
