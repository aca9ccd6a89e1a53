"""What the model shows of each passage, kept on disk so that a refit or a restart is quick."""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from guard.console import log, progress
from guard.defaults import cache_dir
from guard.engine.runner import Runner
from guard.engine.tap import Tap
from guard.errors import ModelError
from guard.kernels.head import EPSILON
from guard.scoring.activations import Activations
from guard.text.passage import Passage

CACHE_GB = 20.0


class Feature(NamedTuple):
    hidden: Tensor  # [tokens, layers, width], RMS-normalised, bfloat16
    logits: Tensor  # [1, vocabulary] for a prompt, [0, vocabulary] for a response


def feature_bytes(tap: Tap, tokens: int, prompts: int) -> int:
    return (
        2 * tokens * len(tap.layers) * tap.width
        + prompts * tap.vocabulary * tap.model.dtype.itemsize
    )


class Features:
    """A runner with a cache of one file a passage, capped at `GUARD_CACHE_GB` gigabytes.

    Files are named by the model's own outputs and the passage's tokens, so none can go stale.
    """

    def __init__(self, runner: Runner, logits: bool = True) -> None:
        self.runner, self.logits, device = runner, logits, runner.tap.device
        self.folder = cache_dir("features")
        self.cap = float(os.environ.get("GUARD_CACHE_GB", CACHE_GB)) * 1e9
        # Every epoch loads every passage, so on a GPU as many as fit stay there.
        self._resident: dict[Path, Feature] = {}
        self._free = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 0

    @classmethod
    def timeless(cls, runner: Runner, logits: bool) -> Self:
        """With a chat that ignores today's date, so that its passages' files serve on any day."""
        return cls(Runner(runner.tap, runner.chat.timeless()), logits)

    def prepare(self, passages: Sequence[Passage], rank: int = 0, ranks: int = 1) -> None:
        """Compute this process's share of as many passages as fit under the cap, in order."""
        files = {self._file(p): p for p in passages if p.start < p.end}
        with FileLock(self.folder / "lock"):
            stored = {file: file.stat() for file in self.folder.glob("*.safetensors")}
            used = sum(stat.st_size for stat in stored.values())
            room = min(self.cap, 0.8 * (used + shutil.disk_usage(self.folder).free))
            totals = accumulate(map(self.size, files.values()))
            fitting = [file for file, total in zip(files, totals, strict=True) if total <= room]
            excess = used + sum(self.size(files[f]) for f in fitting if f not in stored) - room
            # Other jobs' files make way, oldest first.
            for file in sorted(stored.keys() - set(fitting), key=lambda f: stored[f].st_mtime):
                if excess > 0:
                    file.unlink(missing_ok=True)
                    excess -= stored[file].st_size
        if len(fitting) < len(files):
            log.warning(
                f"The feature cache has {room / 1e9:.1f} GB, enough for {len(fitting):,} of "
                f"{len(files):,} texts. The rest are computed again in each epoch, which is slow. "
                "GUARD_CACHE_GB raises the cap."
            )
        share = fitting[rank::ranks]
        missing = [file for file in share if not file.exists()]
        todo = [files[file] for file in missing]
        with progress("Reading texts", len(todo)) as advance:
            for index, feature in self._compute(todo):
                partial = missing[index].with_suffix(f".{os.getpid()}")
                partial.write_bytes(save(feature._asdict()))
                partial.replace(missing[index])
                advance(1)

    def load(self, passages: Sequence[Passage]) -> list[Feature]:
        """The features of passages that are not empty, in order."""
        files = list(map(self._file, passages))
        found = {i: self._resident[file] for i, file in enumerate(files) if file in self._resident}
        for index in set(range(len(files))) - found.keys():
            try:
                found[index] = self._place(files[index], Feature(**load_file(files[index])))
            except (FileNotFoundError, SafetensorError):
                files[index].unlink(missing_ok=True)
        missing = [index for index in range(len(passages)) if index not in found]
        for index, feature in self._compute([passages[index] for index in missing]):
            found[missing[index]] = self._place(files[missing[index]], feature)
        return [found[index] for index in range(len(passages))]

    def read(self, passages: Sequence[Passage]) -> Iterator[Activations]:
        """As `Runner.read`, for the same scorer."""
        order = sorted(
            (index for index, p in enumerate(passages) if p.start < p.end),
            key=lambda index: passages[index].end - passages[index].start,
        )
        for first in range(0, len(order), 32):
            indices = order[first : first + 32]
            features = self.load([passages[index] for index in indices])
            hidden = torch.cat([feature.hidden for feature in features])
            yield Activations(
                passages=indices,
                lengths=[len(feature.hidden) for feature in features],
                hidden=hidden.to(self.runner.tap.model.dtype).unbind(1),
                finished=[index for index in indices if self._has_logits(passages[index])],
                logits=torch.cat([feature.logits for feature in features]),
            )

    def size(self, passage: Passage) -> int:
        """Of its file, in bytes."""
        return feature_bytes(
            self.runner.tap, passage.end - passage.start, self._has_logits(passage)
        )

    @cached_property
    def _model(self) -> bytes:
        return self.runner.fingerprint().digest()

    def _place(self, file: Path, feature: Feature) -> Feature:
        feature = Feature(*(part.to(self.runner.tap.device) for part in feature))
        if (size := sum(part.nbytes for part in feature)) <= self._free:
            self._resident[file], self._free = feature, self._free - size
        return feature

    def _compute(self, passages: Sequence[Passage]) -> Iterator[tuple[int, Feature]]:
        pieces: dict[int, list[Tensor]] = defaultdict(list)
        for activations in self.runner.read(passages, self.logits):
            hidden = torch.stack(activations.hidden, 1).float()
            hidden = torch.rms_norm(hidden, hidden.shape[-1:], eps=EPSILON).bfloat16().cpu()
            logits = activations.logits.cpu()
            if not hidden.isfinite().all() or logits.isnan().any():
                raise ModelError("The model's outputs are not finite. Try bfloat16 or float32.")
            last = dict(zip(activations.finished, logits[:, None], strict=True))
            for index, piece in zip(
                activations.passages, hidden.split(activations.lengths), strict=True
            ):
                pieces[index].append(piece)
                if sum(map(len, pieces[index])) == passages[index].end - passages[index].start:
                    yield index, Feature(torch.cat(pieces.pop(index)), last.get(index, logits[:0]))

    def _has_logits(self, passage: Passage) -> bool:
        return self.logits and passage.side == "prompt"

    def _file(self, passage: Passage) -> Path:
        key = (self._has_logits(passage), passage.start, *passage.ids[: passage.end])
        name = hashlib.sha256(self._model + np.array(key, np.int32).tobytes()).hexdigest()
        return self.folder / f"{name[:32]}.safetensors"
