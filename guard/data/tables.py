"""Rows from CSV and TSV, as spreadsheets and scripts save them."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from guard.console import log
from guard.data.records import Record, checked
from guard.errors import InputError

_TITLE_LINES = 50


def read_table(
    path: Path, text: IO[str], columns: Collection[str], lossless: bool, is_tsv: bool
) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    top = list(islice(text, _TITLE_LINES))
    skipped, delimiter, header = _find_header(path, top, columns, "\t,;|" if is_tsv else ",;\t|")
    if lossless and len(set(header)) < len(header):
        raise InputError(f"{path}, line {skipped}: two columns have the same name.")
    lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in chain(top[skipped:], text):
            lines.append(line)
            yield line

    rows = csv.reader(remembered(), delimiter=delimiter, strict=True)
    warned = False
    while True:
        number = skipped + rows.line_num + 1
        lines.clear()
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if is_tsv and len(lines) == 1:  # Most TSV has no quoting at all.
                cells = lines[0].rstrip("\r\n").split(delimiter)
            else:
                problem = f"bad quoting ({error}) in {len(lines)} line(s)"
                yield Record(path, number, text="".join(lines), error=problem)
                continue
        if not any(cell.strip() for cell in cells):
            continue
        # A stray quote joins lines, each of which is a row by itself.
        merged = min(len(lines), len(header)) > 1 and all(
            line.count(delimiter) == len(header) - 1 for line in lines
        )
        problem = f"a quote makes one row of {len(lines)} lines that each look like a row"
        if merged and delimiter != "\t" and len(lines) > 2 and not warned:  # Prose has commas too.
            log.warning(f"{path}, line {number}: {problem}. If it is a stray quote, remove it.")
            warned = True
        if merged and delimiter == "\t":
            yield Record(path, number, text="".join(lines), error=f"{problem}: a stray quote?")
        elif len(cells) < len(header) or any(cells[len(header) :]):
            problem = f"{len(cells)} cells where the header has {len(header)}"
            yield Record(path, number, text="".join(lines), error=problem)
        else:
            record = Record(path, number, dict(zip(header, cells, strict=False)))
            yield checked(record, "".join(lines))


def _find_header(
    path: Path, lines: list[str], columns: Collection[str], delimiters: str
) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its names.

    It is the first line that names a known column, if all above it look like a title.
    """
    known = {name.casefold() for name in columns}
    widest_above = 0
    for number, line in enumerate(lines, 1):
        delimiter = max(delimiters, key=lambda mark: len(_cells(line, mark)))
        header = _cells(line, delimiter)
        # A title may be a single word that is also a column's name.
        is_title = len(header) == 1 and any(
            _starts_table(lines[number:], d, known) for d in delimiters
        )
        if _names_any(header, known) and not is_title:
            if len(header) > widest_above:
                return number, delimiter, header
            break
        widest_above = max(widest_above, len(header)) if header else 0
    raise InputError(
        f"{path}: no header in the first {_TITLE_LINES} lines names any of {sorted(known)}. "
        "Name your columns with the command's column options."
    )


def _starts_table(lines: list[str], delimiter: str, known: Collection[str]) -> bool:
    rows = [cells for line in lines if (cells := _cells(line, delimiter))][:2]
    return len(rows) == 2 and len(rows[0]) == len(rows[1]) > 1 and _names_any(rows[0], known)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _names_any(cells: list[str], known: Collection[str]) -> bool:
    return any(name.strip().casefold() in known for name in cells)
