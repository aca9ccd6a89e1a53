"""A labelling job that survives being killed.

It reads the input three times. `survey` refuses what would fail later, before any model work.
`score` stores each chunk's labels as one file in `OUTPUT.partial/`, which is all that resuming or
a second process needs. `assemble` joins rows and labels, and only then does OUTPUT appear.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from guard.console import log, progress
from guard.data.files import Record
from guard.data.shapes import read_dialogue
from guard.errors import InputError
from guard.label.exports import Export, Row
from guard.label.labeller import Label, Labeller, check_columns, refuse_existing
from guard.label.source import Source
from guard.label.summary import Summary
from guard.label.writers import json_line, writer_for


@dataclass
class Job:
    source: Source
    output: Path
    export: Export
    chunk_rows: int = 512
    report: Path | None = None

    def __post_init__(self) -> None:
        check_columns(self.source.columns)
        self.writer = writer_for(self.output, self.export.rewritten)
        self.work = self.output.with_name(f"{self.output.name}.partial")
        stem = Path(self.output.name.removesuffix(".gz")).stem
        self.side_file = self.output.with_name(f"{stem}.dropped.jsonl")
        self.rows = 0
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
                    shutil.rmtree(self.work)

    def survey(self) -> None:
        self.digest = self.source.digest(self.work)
        usable, first_error = 0, None
        for chunk in self._chunks():
            good = []
            for record in chunk:
                refuse_existing(record.value, record.where)
                found = self._preview(record)
                if isinstance(found, str):
                    first_error = first_error or f"{record.where}: {found}"
                else:
                    good.append((record, found))
            self.writer.survey(good)
            self.rows, usable = self.rows + len(chunk), usable + len(good)
        if not usable:
            raise InputError(first_error or f"{self.source.name} has no rows.")

    def resume(self, labeller: Labeller) -> None:
        """Keep the stored chunks only if they come from this input, these heads and settings."""
        identity = labeller.identity() | {
            "input": self.digest,
            "options": [self.chunk_rows, self.source.encoding, self.export.kind],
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

    def score(self, labeller: Labeller, rank: int = 0, ranks: int = 1) -> None:
        with progress("Labelling", self.rows if rank == 0 else 0) as advance:
            for number, chunk in enumerate(self._chunks()):
                path = self._chunk_file(number)
                if number % ranks == rank and not path.exists():
                    checked = list(map(self._preview, chunk))
                    pairs = zip(chunk, checked, strict=True)
                    usable = [record.value for record, found in pairs if not isinstance(found, str)]
                    labels = iter(labeller.label(usable))
                    results = [c if isinstance(c, str) else next(labels) for c in checked]
                    _write_whole(path, json_line(results, default=str))
                advance(len(chunk))

    def assemble(self, labeller: Labeller) -> Summary:
        summary = Summary()
        output, side = self.work / f"output{self.output.suffix}", self.work / "dropped"
        self.writer.open(output, labeller.arrow_type())
        with closing(self.writer), side.open("wb") as dropped:
            for number, chunk in enumerate(self._chunks()):
                kept: list[tuple[Record, Row, Label]] = []
                results = json.loads(self._chunk_file(number).read_bytes())
                for record, label in zip(chunk, results, strict=False):
                    if isinstance(label, str):
                        summary.add_broken(record, label)
                        dropped.write(_side_line(record, f"broken: {label}", None))
                        continue
                    dialogue = read_dialogue(record.value, self.source.columns)
                    outcome = self.export.apply(record.value, dialogue, label)
                    summary.add(record, dialogue, label, outcome)
                    if isinstance(outcome, str):
                        dropped.write(_side_line(record, outcome, label))
                    else:
                        kept += [(record, *written) for written in outcome]
                self.writer.write(kept)
        if self.source.digest(self.work) != self.digest:
            raise InputError(f"{self.source.name} changed during the job. Run the command again.")

        if self.report:
            summary.write_report(self.report, self.source.name)
        if side.stat().st_size:
            _publish(side, self.side_file)
        else:
            self.side_file.unlink(missing_ok=True)
        _publish(output, self.output)
        for file in self.work.glob("chunk-*.json"):
            file.unlink()
        return summary

    def _chunks(self) -> Iterator[list[Record]]:
        return self.source.chunks(self.work, self.chunk_rows)

    def _chunk_file(self, number: int) -> Path:
        return self.work / f"chunk-{number:08}.json"

    def _preview(self, record: Record) -> Row | str:
        """The row as the export would write it, or why it is broken."""
        try:
            return record.error or self.export.preview(
                record.value, read_dialogue(record.value, self.source.columns)
            )
        except InputError as error:
            return str(error)


def _side_line(record: Record, reason: str, label: Label | None) -> bytes:
    row: Any = record.text if record.error else record.value
    entry = {"file": record.file.name, "line": record.line, "reason": reason, "row": row}
    return json_line({**entry, "guard": label}, default=str)


def _write_whole(path: Path, data: bytes) -> None:
    partial = path.with_suffix(".tmp")
    partial.write_bytes(data)
    _publish(partial, path)


def _publish(finished: Path, path: Path) -> None:
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    finished.replace(path)
