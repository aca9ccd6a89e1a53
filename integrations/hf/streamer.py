"""Stands between `generate` and a streamer, and lets only scored tokens through."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from guard.decision.holdback import Holdback
from guard.integrations.hf.decoding import STRIDE


class HeldStreamer:
    """Without `holdbacks`, one for each row, tokens pass at once."""

    def __init__(self, streamer: Any, prompt: Tensor, pad: int, holdbacks: list[Holdback]) -> None:
        self.streamer, self.prompt, self.pad, self.holdbacks = streamer, prompt, pad, holdbacks
        self.sent = 0
        self._opened = False
        self._held: deque[Tensor] = deque()
        self._stopped: deque[Tensor] = deque()

    def expect(self, stopped: Tensor) -> None:
        """The rows stopped so far. The copy is complete by the time the step's tokens arrive."""
        self._stopped.append(stopped.to("cpu", non_blocking=True))

    def put(self, tokens: Tensor) -> None:
        stopped = self._stopped.popleft()
        if not self._opened:
            self._opened = True
            prompt = self.prompt.cpu().masked_fill(stopped[:, None], self.pad)
            self.streamer.put(prompt[:, :0] if stopped.all() else prompt)
        self._held.append(tokens)
        cleared = sampled = self.sent + len(self._held)
        for holdback, token in zip(self.holdbacks, tokens.tolist(), strict=False):
            holdback.add([token])
            cleared = min(cleared, holdback.cleared(sampled - STRIDE))
        if self.sent < cleared and not stopped.all():
            self.streamer.put(self._held.popleft().masked_fill(stopped, self.pad))
            self.sent += 1

    def end(self) -> None:
        """Sampling is over, but the last tokens still await their verdict."""

    def flush(self, responses: Tensor, blocked: list[bool]) -> None:
        """Send the rest of each clean row of `responses: [rows, tokens]`, and refusals whole."""
        rests = [
            row if refused else row[self.sent :]
            for row, refused in zip(responses.cpu(), blocked, strict=True)
        ]
        for column in torch.nn.utils.rnn.pad_sequence(rests, padding_value=self.pad):
            self.streamer.put(column)
