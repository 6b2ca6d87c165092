"""Turns a file, as people save it, into rows of named cells."""

import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple

from flagprompt.errors import FlagpromptError, first_line, listing
from flagprompt.io.delimited import DELIMITERS, Line, is_escaped, split_lines, top_lines
from flagprompt.io.header import IsHeader, find_header
from flagprompt.io.json_rows import json_rows
from flagprompt.io.text_files import TextFile
from flagprompt.io.workbooks import read_sheets
from flagprompt.tasks.data.columns import is_usual_name
from flagprompt.tasks.examples import as_text
from flagprompt.utils import limits

STANDARD_INPUT = Path("-")
_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
_HEADER_DEPTH = 50


class Row(NamedTuple):
    place: str  # such as "line 7"
    cells: dict[str, Any]
    fault: str = ""  # why it doesn't match the header


@dataclass
class Table:
    format: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]  # goes through the file again each time, so that no file need fit in memory
    copy: IO[bytes] | None = None  # what came through a pipe; it is deleted with the table


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_table(path: Path, is_header: IsHeader, layout: Sequence[str] = (), sheet: str | None = None) -> Table:
    """The header also settles the separator and the sheet. `layout` names the columns of a file that has none."""
    try:
        if path != STANDARD_INPUT and path.is_file():
            return _read_file(path, is_header, layout, sheet)
        copy = NamedTemporaryFile(suffix=path.suffix)  # noqa: SIM115
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
        table = _read_file(Path(copy.name), is_header, layout, sheet)
    except OSError as error:
        raise FlagpromptError(error.strerror or first_line(error)) from None
    table.copy = copy
    return table


def _read_file(path: Path, is_header: IsHeader, layout: Sequence[str], sheet: str | None) -> Table:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        signature = file.read(4)
    if suffix in _WORKBOOKS or signature == b"PK\x03\x04":
        return _read_workbook(path, is_header, layout, sheet)
    if suffix == ".parquet" or signature == b"PAR1":
        return _read_parquet(path)
    text = TextFile(path)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*+(\[\s*+)?\{\s*+"', next(text.blocks(), "")):
        names: dict[str, Any] = {}
        for _, row in json_rows(text.blocks()):
            names |= dict.fromkeys(row)
            limits.COLUMNS.check(len(names), "the file")
        return Table("JSON", list(names), lambda: (Row(*row) for row in json_rows(text.blocks())))
    return _read_text(text.lines, suffix, is_header, layout)


def _read_text(lines: Callable[[], Iterator[str]], suffix: str, is_header: IsHeader, layout: Sequence[str]) -> Table:
    top = list(islice(lines(), 20 * _HEADER_DEPTH))
    tops = {mark: top_lines(top, mark, _HEADER_DEPTH) for mark in ["," if suffix == ".csv" else "\t", *DELIMITERS]}
    delimiter, start, columns, is_made_up = find_header(tops, is_header, layout)
    if suffix not in (".csv", ".tsv"):
        # Commas in every line of a text file are likelier prose than a table, and a short first line is no header.
        is_named = is_header(columns) or any(map(is_usual_name, columns))
        is_named &= len(columns) > 1 or start == tops[delimiter][0][0]
        if (delimiter != "\t" or len(columns) == 1) and (is_made_up or not is_named) and columns != list(layout):
            return Table("plain text, a row a line", ["text"], lambda: _plain_rows(lines()))
    kind = f"{DELIMITERS[delimiter]}-separated text" if len(columns) > 1 else "one column of text"
    # Nothing separates one column's cells, so a comma in it is text.
    delimiter = delimiter if len(columns) > 1 else "\t"
    has_quoting = delimiter != "\t" or is_escaped(islice(lines(), max(start - 1, 0), None), len(columns))
    return _table(kind, columns, lambda: split_lines(lines(), delimiter, start, has_quoting), "line")


def _plain_rows(lines: Iterator[str]) -> Iterator[Row]:
    return (Row(f"line {number}", {"text": line.rstrip("\n")}) for number, line in enumerate(lines, 1) if line.strip())


def _table(kind: str, names: list[str], lines: Callable[[], Iterator[Line]], unit: str) -> Table:
    limits.COLUMNS.check(len(names), "the file")
    header = [name.strip() for name in names]
    first = {name: index for index, name in reversed(list(enumerate(header)))}
    # Unnamed and repeated columns get names of their own, so that no cell is lost.
    columns = [
        name if name and first[name] == index else f"{name or 'column'} ({index + 1})"
        for index, name in enumerate(header)
    ]
    width = max(index + 1 for index, name in enumerate(header) if name)

    def rows() -> Iterator[Row]:
        for number, cells in lines():
            if cells == header:  # files joined end to end repeat it
                continue
            is_too_wide = len(cells) > len(header) and any(as_text(cell).strip() for cell in cells[len(header) :])
            if len(cells) < width or is_too_wide:
                yield Row(f"{unit} {number}", {}, f"{unit} {number} has {len(cells)} of {width} fields")
            else:
                yield Row(f"{unit} {number}", dict(zip(columns, cells, strict=False)))

    return Table(kind, columns, rows)


def _read_workbook(path: Path, is_header: IsHeader, layout: Sequence[str], sheet: str | None) -> Table:
    grids = read_sheets(path, sheet)

    def lines(name: str, start: int = 0) -> Iterator[Line]:
        numbered = islice(enumerate(grids[name], 1), start, None)
        return ((number, cells) for number, cells in numbered if any(as_text(cell).strip() for cell in cells))

    tops = {name: list(islice(lines(name), _HEADER_DEPTH)) for name in grids}
    # The first of these tests that any sheet passes decides: the task's columns, the usual names, any table.
    for could_be_header in (is_header, lambda row: any(map(is_usual_name, row)), lambda row: sum(map(bool, row)) > 1):
        fitting = {
            name: top for name, top in tops.items() if any(could_be_header([*map(as_text, row)]) for _, row in top)
        }
        if len(fitting) > 1:
            raise FlagpromptError(f"several sheets could hold the rows ({listing(fitting)}); pick one with --sheet")
        if fitting:
            break
    name, start, columns, _ = find_header(fitting or tops, is_header, layout)
    return _table(f"sheet {name!r}", columns, lambda: lines(name, start), "row")


def _read_parquet(path: Path) -> Table:
    from pyarrow import ArrowException, parquet

    def batches() -> Iterator[Any]:
        """The schema, then the rows."""
        try:
            with parquet.ParquetFile(path) as file:
                yield file.schema_arrow
                yield from file.iter_batches(batch_size=1024)
        except (ArrowException, OSError) as error:
            raise FlagpromptError(f"can't be read as Parquet: {first_line(error)}") from None

    def rows() -> Iterator[Row]:
        cells = (row for batch in islice(batches(), 1, None) for row in batch.to_pylist())
        return (Row(f"row {number}", row) for number, row in enumerate(cells, 1))

    return Table("Parquet", next(batches()).names, rows)
