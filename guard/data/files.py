"""Rows from JSONL, JSON, CSV, TSV, Parquet and Arrow, one at a time, whatever the file's size."""

import io
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from guard.data.json_rows import read_json
from guard.data.records import Record
from guard.data.tables import read_table
from guard.errors import InputError

COLUMNAR = (".parquet", ".arrow", ".feather")
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *COLUMNAR)
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
# What lies beside a data set's shards and holds no rows.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation|_success).*|(dataset_infos?|dataset_dict|state)\.json"
    r"|.*\.(md|py|sh|ipynb|ya?ml|toml|lock|crc|png|jpe?g|gif|svg|webp)",
    re.IGNORECASE,
)
# Any bytes decode as Windows-1252, and detectors take short Polish or Turkish text for it. It is
# accepted only where each word is then spelt in the letters of one Western language.
_WESTERN = ("àâæçéèêëîïôœùûüÿ", "äöüß", "áéíñóúü", "àáâãçéêíóôõú", "àèéìòóù", "åäæéöø")


def format_of(path: Path) -> str:
    path = Path(path.name.lower())
    return path.with_suffix("").suffix if path.suffix in COMPRESSIONS else path.suffix


def list_files(path: Path) -> list[Path]:
    """A file itself, or a folder's shards in the order of their names."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = sorted(
        file
        for file in path.rglob("*")
        if file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
        and not (
            _NOT_DATA.fullmatch(file.name) and format_of(file) not in (".jsonl", ".csv", *COLUMNAR)
        )
    )
    if unread := [file for file in files if format_of(file) not in FORMATS]:
        raise InputError(
            f"{unread[0]} may hold data, and Guard reads only {', '.join(FORMATS)}. "
            "Convert it, or move it out of the folder."
        )
    if not files:
        raise InputError(f"{path} holds no file that ends in {', '.join(FORMATS)}.")
    return files


def read_file(
    path: Path, columns: Collection[str], encoding: str | None = None, *, lossless: bool = True
) -> Iterator[Record]:
    """A table's header is its first row that names one of `columns`, in any case.

    Two columns with one name are refused, unless not `lossless`: then the last one counts.
    """
    kind = format_of(path)
    if kind not in FORMATS:
        raise InputError(
            f"{path}: the name must end in {', '.join(FORMATS)}, perhaps with .gz, .zst or .bz2."
        )
    try:
        if kind in COLUMNAR:
            with _batches(path) as (_, batches):
                rows = chain.from_iterable(batch.to_pylist() for batch in batches)
                yield from (Record(path, number, row) for number, row in enumerate(rows, 1))
            return
        encoding = encoding or _encoding(path)
        with _open_text(path, encoding) as text:
            opening = text.read(4096)
        with _open_text(path, encoding) as text:
            text.read(int(opening.startswith("\ufeff")))
            if kind in (".csv", ".tsv"):
                yield from read_table(path, text, columns, lossless, is_tsv=kind == ".tsv")
            else:
                yield from read_json(path, opening.removeprefix("\ufeff"), text)
    except (OSError, UnicodeError, LookupError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def read_schema(path: Path) -> pa.Schema:
    with _batches(path) as (schema, _):
        return schema


def _open(path: Path) -> IO[bytes]:
    if compression := COMPRESSIONS.get(path.suffix.lower()):
        return io.BufferedReader(pa.input_stream(path, compression))
    return path.open("rb")


def _open_text(path: Path, encoding: str) -> IO[str]:
    return io.TextIOWrapper(_open(path), encoding, "surrogateescape", newline="")


@contextmanager
def _batches(path: Path) -> Iterator[tuple[pa.Schema, Iterator[Any]]]:
    with _open(path) as stream, tempfile.TemporaryFile() as copy:
        if not stream.seekable():  # These formats are read from their end.
            shutil.copyfileobj(stream, copy)
        source = stream if stream.seekable() else copy
        source.seek(0)
        is_file = source.read(6) == b"ARROW1"
        source.seek(0)
        if format_of(path) == ".parquet":
            parquet = pq.ParquetFile(source)
            yield parquet.schema_arrow, parquet.iter_batches(batch_size=256)
        elif is_file:
            file = pa.ipc.open_file(source)
            yield file.schema, map(file.get_batch, range(file.num_record_batches))
        else:
            reader = pa.ipc.open_stream(source)
            yield reader.schema, reader


def _encoding(path: Path) -> str:
    with _open(path) as stream:
        start = stream.read(4)
        if (unicode := json.detect_encoding(start)) != "utf-8":
            return unicode
        # The first accent may come a million rows in, and one corrupt row is not an encoding.
        lines = chain([start + stream.readline()], stream)
        sample = list(islice((line for line in lines if not line.isascii()), 200))
    if 2 * sum(line.decode(errors="replace").encode() == line for line in sample) >= len(sample):
        return unicode
    words = re.findall(r"[\w\ufffd]+", b"".join(sample).decode("cp1252", "replace").lower())
    accents = ({letter for letter in word if not letter.isascii()} - set("ªº²½") for word in words)
    if not all(any(found <= set(letters) for letters in _WESTERN) for found in accents):
        raise InputError(
            f"{path} is not clearly UTF-8, UTF-16 or Windows-1252. Name its --encoding."
        )
    return "cp1252"
