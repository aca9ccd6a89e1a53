"""Rows from JSONL, JSON, CSV, TSV and Parquet, one at a time, whatever the size of the file."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import pyarrow as pa
import pyarrow.parquet as pq

from guard.errors import InputError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_UNDECODED = re.compile("[\udc80-\udcff]")
_SPACE = re.compile(r"\s*")
_CHUNK = 1 << 20
_TITLE_LINES = 50


@dataclass(frozen=True)
class Record:
    file: Path
    line: int
    """Where the row starts, from 1. In Parquet, the row's number."""
    value: Any = None
    text: str | None = None
    """A JSON row or a broken row, as the file has it."""
    error: str | None = None
    item: int | None = None
    """Its number in a JSON array, from 1: a whole array may be on one line."""

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}" + (f", item {self.item}" if self.item else "")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def list_files(path: Path) -> list[Path]:
    """A file itself, or a folder's shards in the order of their names."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    visible = (
        file
        for file in path.rglob("*")
        if file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)
    )
    files = sorted(file for file in visible if format_of(file) in FORMATS)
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
        raise InputError(f"{path}: the name must end in {', '.join(FORMATS)}, or those and .gz.")
    try:
        with open_binary(path) as stream:
            if kind == ".parquet":
                batches = pq.ParquetFile(stream).iter_batches(batch_size=256)
                rows = chain.from_iterable(batch.to_pylist() for batch in batches)
                yield from (Record(path, number, row) for number, row in enumerate(rows, 1))
                return
            encoding = encoding or _encoding(path, stream)
            text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
            if text.read(1) != "\ufeff":
                text.seek(0)
            if kind in (".csv", ".tsv"):
                yield from _read_table(path, text, columns, lossless)
            else:
                yield from _read_json(path, text)
    except (OSError, EOFError, UnicodeError, LookupError, zlib.error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def open_binary(path: Path) -> IO[bytes]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    stream: IO[bytes] = opener(path, "rb")
    return stream


def _encoding(path: Path, stream: IO[bytes]) -> str:
    unicode = json.detect_encoding(stream.read(4))
    stream.seek(0)
    if unicode != "utf-8":
        return unicode
    # The first accent may come a million rows in. Valid UTF-8 is never left to a guess, which
    # would take noisy text for Windows-1252.
    lines = list(islice((line for line in stream if not line.isascii()), 200))
    stream.seek(0)
    if 2 * sum(line.decode(errors="replace").encode() == line for line in lines) >= len(lines):
        return unicode
    found = charset_normalizer.from_bytes(
        b"".join(lines), cp_isolation=["cp1252"], threshold=0.5, preemptive_behaviour=False
    ).best()
    if found is None:
        raise InputError(
            f"{path} is not clearly UTF-8, UTF-16 or Windows-1252. Name its --encoding."
        )
    return found.encoding


def _read_json(path: Path, text: IO[str]) -> Iterator[Record]:
    start = text.tell()
    opening = text.read(4096).lstrip()
    text.seek(start)
    if re.match(r"\[|\{\s*\n", opening):
        yield from _read_document(path, text)
        return
    for number, line in enumerate(text, 1):
        if line.strip():
            try:
                yield _checked(Record(path, number, json.loads(line), line.strip()))
            except (ValueError, RecursionError) as error:
                problem = f"not valid JSON ({getattr(error, 'msg', error)})"
                yield Record(path, number, text=line.strip(), error=problem)


def _read_document(path: Path, text: IO[str]) -> Iterator[Record]:
    """The items of an array, or indented objects one after another, without loading them all."""
    decode, items = json.JSONDecoder().raw_decode, count(1)
    buffer, at, line, open_array = "", 0, 1, False
    while True:
        if len(buffer) - at < _CHUNK:
            buffer, at = buffer[at:] + text.read(_CHUNK), 0
        end = _SPACE.match(buffer, at).end()  # type: ignore[union-attr]
        if end == at == len(buffer):
            break
        if end == at and buffer[at] in (",]" if open_array else "["):
            open_array, end = buffer[at] != "]", at + 1
        elif end == at:
            try:
                value, end = decode(buffer, at)
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(buffer) - 16 or "Unterminated" in error.msg
                if cut_short and (more := text.read(len(buffer))):
                    buffer += more
                    continue
                line += buffer.count("\n", at, error.pos)
                raise InputError(f"{path}, line {line}: not valid JSON ({error.msg}).") from None
            flat = re.sub(r"[\r\n]\s*", " ", buffer[at:end])
            yield _checked(Record(path, line, value, flat, item=next(items)))
        line, at = line + buffer.count("\n", at, end), end
    if open_array:
        raise InputError(f"{path} ends before its JSON array does.")


def _read_table(
    path: Path, text: IO[str], columns: Collection[str], lossless: bool
) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    top = list(islice(text, _TITLE_LINES))
    skipped, delimiter, header = _find_header(path, top, columns)
    if lossless and len(set(header)) < len(header):
        raise InputError(f"{path}, line {skipped}: two columns have the same name.")
    lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in chain(top[skipped:], text):
            lines.append(line)
            yield line

    rows = csv.reader(remembered(), delimiter=delimiter, strict=True)
    while True:
        number = skipped + rows.line_num + 1
        lines.clear()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if format_of(path) == ".tsv" and len(lines) == 1:  # Most TSV has no quoting at all.
                cells = lines[0].rstrip("\r\n").split(delimiter)
            else:
                problem = f"bad quoting ({error}) in {len(lines)} line(s)"
                yield Record(path, number, text="".join(lines), error=problem)
                continue
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            problem = f"{len(cells)} cells where the header has {len(header)}"
            yield Record(path, number, text="".join(lines), error=problem)
        else:
            record = Record(path, number, dict(zip(header, cells, strict=False)))
            yield _checked(record, "".join(lines))


def _find_header(
    path: Path, lines: list[str], columns: Collection[str]
) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its names."""
    known, found = {name.casefold() for name in columns}, []
    marks = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    for number, line in enumerate(lines, 1):
        splits = {mark: next(csv.reader([line], delimiter=mark), []) for mark in marks}
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        header = splits[delimiter]
        while header and not header[-1].strip():
            header.pop()
        if any(name.strip().casefold() in known for name in header):
            found.append((number, delimiter, header))
    if not found:
        raise InputError(
            f"{path}: no header in the first {_TITLE_LINES} lines names any of {sorted(known)}. "
            "Name your columns with the command's column options."
        )
    # A title may be a single word that is also a column's name.
    return found[1] if len(found) > 1 and len(found[0][2]) == 1 < len(found[1][2]) else found[0]


def _checked(record: Record, text: str | None = None) -> Record:
    text = text or record.text or ""
    if not _UNDECODED.search(text):
        return record
    return replace(record, value=None, text=text, error="bytes outside the file's encoding")
