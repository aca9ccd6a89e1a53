"""A labelling job that survives being killed.

It reads the input three times. `survey` refuses what would fail later, before any model work.
`score` stores each chunk's labels as one file in `OUTPUT.partial/`, which is all that resuming or
a second process needs. `assemble` joins rows and labels, and only then does OUTPUT appear.
"""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from guard.console import log, progress
from guard.data.records import Record
from guard.errors import InputError
from guard.label.exports import Export, Row
from guard.label.labeller import Labeller, check_columns
from guard.label.labels import COLUMN, Label, arrow_type, covers, stored_label
from guard.label.source import Source
from guard.label.summary import Summary
from guard.label.writers import json_line, writer_for

# All that a job puts in its work folder.
_WORK_FILES = (
    "chunk-*.json chunk-*.tmp job.json job.tmp stdin.* dataset.parquet output.* dropped lock"
)


class _Usable(NamedTuple):
    record: Record
    """Without any `guard` column."""
    preview: Row
    stored: Label | None


@dataclass
class Job:
    source: Source
    output: Path
    export: Export
    chunk_rows: int = 512
    report: Path | None = None
    rescore: bool = False
    """Whether to replace the labels of rows that have them."""

    def __post_init__(self) -> None:
        check_columns(self.source.columns)
        self.writer = writer_for(self.output, self.export.rewritten)
        self.work = self.output.with_name(f"{self.output.name}.partial")
        stem = Path(self.output.name.removesuffix(".gz")).stem
        self.side_file = self.output.with_name(f"{stem}.dropped.jsonl")
        self.dropped: Path | None = None
        """Where dropped and broken rows went, if there were any."""
        self.rows = self.unlabelled = 0
        origin = Path(self.source.name)
        for path in filter(None, (self.output, self.side_file, self.report)):
            same = path.exists() and origin.exists() and path.samefile(origin)
            if same or (origin.is_dir() and path.resolve().is_relative_to(origin.resolve())):
                raise InputError(f"{path} would overwrite or join the input. Choose another name.")
            if path.is_dir():
                raise InputError(f"{path} is a folder. Name a file.")
        if self.report and self.report.resolve() in (
            self.output.resolve(),
            self.side_file.resolve(),
        ):
            raise InputError("The report needs a name of its own.")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the work folder, and fetch the input into it if need be."""
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.work / "lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another job is writing {self.output}.") from None
        with lock:
            try:
                self.source.fetch(self.work)
                yield
            finally:
                if not any(self.work.glob("chunk-*.json")):
                    for file in (f for name in _WORK_FILES.split() for f in self.work.glob(name)):
                        file.unlink()
                    with suppress(OSError):  # It holds somebody else's files.
                        self.work.rmdir()

    def survey(self) -> None:
        self.digest = self.source.digest(self.work)
        usable, first_error = 0, None
        for chunk in self._chunks():
            good = []
            for record in chunk:
                found = self._check(record)
                if isinstance(found, str):
                    first_error = first_error or f"{record.where}: {found}"
                else:
                    good.append((found.record, found.preview))
                    self.unlabelled += found.stored is None
            self.writer.survey(good)
            self.rows, usable = self.rows + len(chunk), usable + len(good)
        if not usable:
            raise InputError(first_error or f"{self.source.name} has no rows.")

    def resume(self, labeller: Labeller | None) -> None:
        """Keep the stored chunks only if they come from this input, these heads and settings."""
        identity = (labeller.identity() if labeller else {}) | {
            "input": self.digest,
            "options": [self.chunk_rows, self.source.encoding, self.export.kind, self.rescore],
        }
        path = self.work / "job.json"
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
        changed = [name for name, value in identity.items() if earlier.get(name) != value]
        if stored := list(self.work.glob("chunk-*.json")):
            since = (
                f"Starting again: the {' and '.join(changed)} changed since the interrupted run."
            )
            log.warning(since if changed else f"Resuming after {len(stored):,} finished chunk(s).")
        for file in stored if changed else ():
            file.unlink()
        _write_whole(path, json_line(identity))

    def score(self, labeller: Labeller | None, rank: int = 0, ranks: int = 1) -> None:
        """No labeller is needed if no row is `unlabelled`."""
        with progress("Labelling", self.rows if rank == 0 else 0) as advance:
            for number, chunk in enumerate(self._chunks()):
                path = self._chunk_file(number)
                if number % ranks == rank and not path.exists():
                    checked = list(map(self._check, chunk))
                    new = [
                        c.record.value for c in checked if not isinstance(c, str) and not c.stored
                    ]
                    labels = iter(labeller.label(new) if labeller else ())
                    results = [
                        c if isinstance(c, str) else c.stored or next(labels) for c in checked
                    ]
                    _write_whole(path, json_line(results, default=str))
                advance(len(chunk))

    def assemble(self, about: str = "") -> Summary:
        summary = Summary()
        output, side = self.work / f"output{self.output.suffix}", self.work / "dropped"
        self.writer.open(output, arrow_type(self._categories()))
        with closing(self.writer), side.open("wb") as dropped:
            for number, chunk in enumerate(self._chunks()):
                kept: list[tuple[Record, Row, Label]] = []
                results = json.loads(self._chunk_file(number).read_bytes())
                for record, label in zip(chunk, results, strict=False):
                    if isinstance(label, str):
                        summary.add_broken(record, label)
                        dropped.write(self._side_line(record, f"broken: {label}", None))
                        continue
                    record = _unlabelled(record)
                    dialogue = self.source.dialogue(record.value)
                    outcome = self.export.apply(record.value, dialogue, label)
                    summary.add(record, dialogue, label, outcome)
                    if isinstance(outcome, str):
                        dropped.write(self._side_line(record, outcome, label))
                    else:
                        kept += [(record, *written) for written in outcome]
                self.writer.write(kept)
        if self.source.digest(self.work) != self.digest:
            raise InputError(f"{self.source.name} changed during the job. Run the command again.")

        if self.report:
            summary.write_report(self.report, self.source.name, about)
        self._publish_side_file(side)
        _publish(output, self.output)
        for file in self.work.glob("chunk-*.json"):
            file.unlink()
        return summary

    def _chunks(self) -> Iterator[list[Record]]:
        return self.source.chunks(self.work, self.chunk_rows)

    def _chunk_file(self, number: int) -> Path:
        return self.work / f"chunk-{number:08}.json"

    def _check(self, record: Record) -> _Usable | str:
        """The row as the export would write it, or why it is broken."""
        if record.error:
            return record.error
        stored = None
        if isinstance(record.value, dict) and COLUMN in record.value:
            stored = stored_label(record.value[COLUMN], record.where)
        record = _unlabelled(record)
        try:
            dialogue = self.source.dialogue(record.value)
            reusable = stored is not None and not self.rescore and covers(stored, dialogue)
            preview = self.export.preview(record.value, dialogue)
        except InputError as error:
            return str(error)
        return _Usable(record, preview, stored if reusable else None)

    def _categories(self) -> Iterator[str]:
        """Stored labels may come from other heads than the new ones."""
        names: dict[str, Any] = {}
        for file in sorted(self.work.glob("chunk-*.json")):
            for label in json.loads(file.read_bytes()):
                for turn in () if isinstance(label, str) else label["turns"]:
                    names |= turn["categories"] or {}
        return iter(names)

    def _publish_side_file(self, side: Path) -> None:
        """`out.jsonl` and `out.parquet` want the same name. Neither may touch the other's file."""
        names = (self.side_file, self.output.with_name(f"{self.output.name}.dropped.jsonl"))
        own = [path for path in names if self._wrote(path)]
        free = own + [path for path in names if not path.exists()]
        has_rows = side.stat().st_size > 0
        if has_rows and not free:
            raise InputError(f"{names[1]} was not written by this job. Move it, and run again.")
        for path in own:
            path.unlink()
        if has_rows:
            _publish(side, free[0])
        self.dropped = free[0] if has_rows else None

    def _wrote(self, path: Path) -> bool:
        start = json_line({"output": self.output.name})[:-2]
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(start)) == start
        return False

    def _side_line(self, record: Record, reason: str, label: Label | None) -> bytes:
        place = {"output": self.output.name, "file": record.file.name, "line": record.line}
        row = record.text if record.error else record.value
        try:
            return json_line({**place, "reason": reason, "row": row, COLUMN: label}, default=str)
        except RecursionError:
            return self._side_line(replace(record, error=reason), reason, label)


def _unlabelled(record: Record) -> Record:
    if not isinstance(record.value, dict) or COLUMN not in record.value:
        return record
    # Guard writes its column last, so the text before it is the row as it first came.
    before, found, _ = (record.text or "").rpartition(f', "{COLUMN}": {{"flagged"')
    is_last = found and list(record.value)[-1] == COLUMN
    row = {key: value for key, value in record.value.items() if key != COLUMN}
    return replace(record, value=row, text=f"{before}}}" if is_last else None)


def _write_whole(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".tmp")
    partial.write_bytes(data)
    _publish(partial, path)


def _publish(finished: Path, path: Path) -> None:
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    finished.replace(path)
