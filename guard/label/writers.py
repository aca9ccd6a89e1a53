"""Writes labelled rows as JSONL or Parquet, and finds out beforehand what either would lose."""

import gzip
import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from guard.data.files import COLUMNAR, format_of, read_schema
from guard.data.records import Record
from guard.errors import InputError
from guard.label.exports import Row
from guard.label.labels import COLUMN, Label

_ARROW_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)


def json_line(value: Any, **options: Any) -> bytes:
    # A lone surrogate cannot be UTF-8, and its backslash escape is also its JSON escape.
    return f"{json.dumps(value, ensure_ascii=False, **options)}\n".encode(errors="backslashreplace")


class JsonlWriter:
    def survey(self, rows: Iterable[tuple[Record, Row]]) -> None:
        for record, row in rows:
            try:
                if record.text is None:
                    json_line(row, allow_nan=False)
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"{record.where}: JSON cannot hold this row ({error}). Write Parquet."
                ) from None

    def open(self, path: Path, label_type: pa.DataType) -> None:
        self._file = gzip.open(path, "wb") if path.suffix == ".gz" else path.open("wb")  # noqa: SIM115

    def write(self, rows: Iterable[tuple[Record, Row, Label]]) -> None:
        for record, row, label in rows:
            if record.text is None or row is not record.value:
                self._file.write(json_line({**row, COLUMN: label}))
            else:  # The row's own text keeps every number and escape exactly as it was.
                self._file.write(record.text[:-1].encode() + b", " + json_line({COLUMN: label})[1:])

    def close(self) -> None:
        self._file.close()


class ParquetWriter:
    def __init__(self, rewritten: Collection[str]) -> None:
        self._schema, self._rewritten = pa.schema([]), rewritten

    def survey(self, rows: Iterable[tuple[Record, Row]]) -> None:
        """Widen the schema to take these rows, if that changes none of their values."""
        rows = list(rows)
        if not rows:
            return
        where = f"{rows[0][0].where} and the {len(rows) - 1} rows after it"
        # Parquet and Arrow declare their types, which Python's values no longer show.
        declared = {record.file for record, _ in rows if format_of(record.file) in COLUMNAR}
        plain = [row for record, row in rows if record.file not in declared]
        try:
            schemas = [self._schema]
            for file, row in {r.file: row for r, row in rows if r.file in declared}.items():
                schemas.append(_declared_schema(file, row, self._rewritten))
            if plain:
                array = pa.array(plain)
                if not all(map(_same, plain, array.to_pylist())):
                    raise pa.ArrowInvalid("a column mixes types")
                schemas.append(pa.schema(array.type))
            self._schema = _unify(schemas)
            pq.ParquetWriter(pa.BufferOutputStream(), self._schema).close()
        except _ARROW_ERRORS as error:
            reason = str(error).partition("Could not convert")[0] or "a column mixes types"
            raise InputError(
                f"{where}: Parquet would change values ({reason}). Write JSONL."
            ) from None

    def open(self, path: Path, label_type: pa.DataType) -> None:
        self._schema = self._schema.remove_metadata().append(pa.field(COLUMN, label_type))
        self._file = pq.ParquetWriter(path, self._schema)

    def write(self, rows: Iterable[tuple[Record, Row, Label]]) -> None:
        if labelled := [{**row, COLUMN: label} for _, row, label in rows]:
            self._file.write_table(pa.Table.from_pylist(labelled, self._schema))

    def close(self) -> None:
        self._file.close()


def writer_for(path: Path, rewritten: Collection[str]) -> JsonlWriter | ParquetWriter:
    """`rewritten` are the columns that the export makes anew."""
    if path.suffix.lower() == ".parquet":
        return ParquetWriter(rewritten)
    if path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
        return JsonlWriter()
    raise InputError(
        f"The output's name must end in .jsonl, .jsonl.gz or .parquet, not {path.name!r}."
    )


def _declared_schema(file: Path, row: Row, rewritten: Collection[str]) -> pa.Schema:
    schema = read_schema(file)
    return pa.schema(
        (name, pa.array([value]).type) if name in rewritten else schema.field(name)
        for name, value in row.items()
    )


def _unify(schemas: list[pa.Schema]) -> pa.Schema:
    """Columns and struct fields may be added, but no integer may become a float."""
    unified = pa.unify_schemas(schemas, promote_options="permissive")
    for schema in schemas:
        for field in schema:
            if _widens(field.type, unified.field(field.name).type):
                raise pa.ArrowInvalid(f"the column {field.name!r} mixes types")
    return unified


def _widens(old: pa.DataType, new: pa.DataType) -> bool:
    if pa.types.is_struct(old):
        return any(_widens(field.type, new.field(field.name).type) for field in old)
    if pa.types.is_list(old) or pa.types.is_large_list(old):
        return _widens(old.value_type, new.value_type)
    return bool(pa.types.is_integer(old) and not pa.types.is_integer(new))


def _same(before: Any, after: Any) -> bool:
    """Equal in value and type. A field that a row lacks may become null."""
    if isinstance(before, dict) and isinstance(after, dict):
        return all(_same(before.get(key), after.get(key)) for key in before.keys() | after.keys())
    if isinstance(before, list) and isinstance(after, list):
        return len(before) == len(after) and all(map(_same, before, after))
    return type(before) is type(after) and (before == after or before != before)
