"""The rows to label, from a file, a folder, standard input or a Hugging Face data set."""

import hashlib
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from guard.data.files import FORMATS, format_of, list_files, read_file
from guard.data.records import Record
from guard.data.shapes import FIELDS, Dialogue, read_dialogue
from guard.errors import InputError

CHUNK_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class Source:
    name: str
    """A path, `-` for standard input, or a data set's id on the hub."""
    columns: Mapping[str, str]
    encoding: str | None = None
    split: str = "train"
    stdin_format: str = "jsonl"
    skip: tuple[str, ...] = ()
    """Columns that are not read."""

    def dialogue(self, row: object) -> Dialogue:
        return read_dialogue(row, self.columns, self.skip)

    def locate(self, work: Path) -> Path:
        """Where the rows are, or where `fetch` will put them."""
        path = Path(self.name)
        if self.name == "-":
            return work / f"stdin.{self.stdin_format}"
        if self.name.startswith("hf:"):
            return work / "dataset.parquet"
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return work / "dataset.parquet"
        is_id = len(path.parts) == 2 and format_of(path) not in FORMATS and not path.parent.exists()
        return work / "dataset.parquet" if is_id else path

    def fetch(self, work: Path) -> None:
        """Copy what is not a file yet into `work`, since the job reads its input more than once."""
        target = self.locate(work)
        if self.name == "-":
            with target.open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
        elif target.parent == work:
            try:
                import datasets
            except ImportError:
                raise InputError("Data sets need the extra: muli-guard[datasets].") from None
            try:
                if Path(self.name).exists():
                    found = datasets.load_from_disk(self.name)
                else:
                    name, _, config = self.name.removeprefix("hf:").partition(":")
                    found = datasets.load_dataset(name, config or None, split=self.split)
                (found[self.split] if isinstance(found, dict) else found).to_parquet(target)
            except (OSError, ValueError, KeyError) as error:
                raise InputError(
                    f"{self.name} is no file, and no data set with a split {self.split!r}: {error}"
                ) from error

    def digest(self, work: Path) -> str:
        total = hashlib.sha256()
        for path in list_files(self.locate(work)):
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()

    def chunks(self, work: Path, rows: int) -> Iterator[list[Record]]:
        """The same chunks on every reading, of at most `rows` rows and bounded size."""
        known = [*FIELDS, *self.columns.values()]
        files = list_files(self.locate(work))
        chunk: list[Record] = []
        size = 0
        for record in chain.from_iterable(read_file(f, known, self.encoding) for f in files):
            chunk.append(record)
            size += len(record.text or str(record.value))
            if len(chunk) == rows or size >= CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
        if chunk:
            yield chunk
