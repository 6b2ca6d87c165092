"""Turns a file, as people save it, into rows of named cells."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, first_line, listing, unknown
from flagprompt.tasks.delimited import DELIMITERS, Line, split_lines, top_lines
from flagprompt.tasks.examples import as_text

_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
# Left to choose among all encodings, a detector takes short Western files for other code pages.
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252 cp1251 gb18030 cp932 cp949"
_HEADER_DEPTH = 50

IsHeader = Callable[[Sequence[str]], bool]


@dataclass
class Table:
    format: str
    columns: list[str]
    rows: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # each with its place, such as "line 7"
    malformed: list[str] = field(default_factory=list)


def column_key(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def read_text(path: Path) -> str:
    import chardet

    try:
        content = path.read_bytes()
        found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS.split())
        return content.decode(str(found["encoding"]))
    except OSError as error:
        raise FlagpromptError(error.strerror) from None
    except (LookupError, UnicodeDecodeError):
        raise FlagpromptError("this is not text in a known encoding; save it as UTF-8") from None


def read_table(path: Path, is_header: IsHeader, layout: Sequence[str] = (), sheet: str | None = None) -> Table:
    """The header is the first row that `is_header` accepts, which also settles the separator and the sheet.

    A file with no such row is read by `layout` if that fits. Else it comes back with its likeliest header and no rows.
    """
    if path.suffix.lower() in _WORKBOOKS:
        return _read_workbook(path, is_header, layout, sheet)
    text = read_text(path)
    if not text.strip():
        raise FlagpromptError("the file is empty")
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _read_json(text)

    usual = "," if path.suffix.lower() == ".csv" else "\t"
    tops = {delimiter: top_lines(text, delimiter, _HEADER_DEPTH) for delimiter in [usual, *DELIMITERS]}
    delimiter, start, columns = _find_header(tops, is_header, layout)
    table = Table(f"{DELIMITERS[delimiter]}-separated text", columns)
    if start is not None:
        _fill(table, split_lines(text, delimiter, start, len(columns)), "line")
    return table


def _find_header(
    tops: dict[str, list[Line]], is_header: IsHeader, layout: Sequence[str]
) -> tuple[str, int | None, list[str]]:
    """Which reading (a separator or a sheet) has the table, how many lines come before its rows, and its columns."""
    headers = [
        (reading, number, [as_text(cell) for cell in cells])
        for reading, lines in tops.items()
        for number, cells in lines
    ]
    accepted = [header for header in headers if is_header(header[2])]
    if accepted:
        # A title that is just a column's name, such as "Text", loses to the wider header below it.
        return max(accepted, key=lambda header: (sum(map(bool, header[2])) > 1, -header[1]))
    for reading, lines in tops.items():
        fitting = [number for number, cells in lines if len(cells) == len(layout)]
        if len(fitting) * 2 > len(lines):
            return reading, fitting[0] - 1, list(layout)
    if not headers:
        raise FlagpromptError("the file is empty")
    widths = Counter((reading, len(cells)) for reading, _, cells in headers)
    reading, _, columns = max(headers, key=lambda header: (len(header[2]) > 1, widths[header[0], len(header[2])]))
    return reading, None, columns


def _fill(table: Table, lines: Iterator[Line], unit: str) -> None:
    header = [name.strip() for name in table.columns]
    # Unnamed and repeated columns get names of their own, so that no cell is lost.
    table.columns = [
        name if name and name not in header[:index] else f"{name or 'column'} ({index + 1})"
        for index, name in enumerate(header)
    ]
    width = max(index + 1 for index, name in enumerate(header) if name)
    for number, cells in lines:
        if cells == header:  # files joined end to end repeat it
            continue
        if len(cells) < width or any(as_text(cell).strip() for cell in cells[len(header) :]):
            table.malformed.append(f"{unit} {number} has {len(cells)} of {width} fields")
        else:
            table.rows.append((f"{unit} {number}", dict(zip(table.columns, cells, strict=False))))


def _read_workbook(path: Path, is_header: IsHeader, layout: Sequence[str], sheet: str | None) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as workbook:
            if sheet is not None and sheet not in workbook.sheet_names:
                raise unknown("sheet", sheet, workbook.sheet_names)
            grids = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                for name in (workbook.sheet_names if sheet is None else [sheet])
            }
    except (CalamineError, OSError) as error:
        raise FlagpromptError(f"can't be opened as a workbook: {first_line(error)}") from None

    def lines(name: str, start: int = 0) -> Iterator[Line]:
        numbered = enumerate(grids[name][start:], start + 1)
        return ((number, cells) for number, cells in numbered if any(as_text(cell).strip() for cell in cells))

    tops = {name: list(islice(lines(name), _HEADER_DEPTH)) for name in grids}
    fitting = [name for name, top in tops.items() if any(is_header(list(map(as_text, cells))) for _, cells in top)]
    if len(fitting) > 1:
        raise FlagpromptError(f"several sheets have the task's columns ({listing(fitting)}); pick one with --sheet")
    name, start, columns = _find_header(tops, is_header, layout)
    table = Table(f"sheet {name!r}", columns)
    if start is not None:
        _fill(table, lines(name, start), "row")
    return table


def _read_json(text: str) -> Table:
    """A list of objects, or objects one after another, whatever the file is named."""
    table = Table("JSON", [])
    decoder, gap = json.JSONDecoder(strict=False), re.compile(r"[\s\ufeff]*")
    position = counted_to = 0
    line = 1
    while (position := gap.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", counted_to, position)
        counted_to = position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise FlagpromptError(f"line {line} starts JSON that is not valid: {error}") from None
        except RecursionError:
            raise FlagpromptError(f"line {line} is nested too deeply") from None
        if isinstance(value, list):
            table.rows += [(f"item {number}", item) for number, item in enumerate(value, len(table.rows) + 1)]
        else:
            table.rows.append((f"line {line}", value))
    for place, row in table.rows:
        if not isinstance(row, dict):
            raise FlagpromptError(f"{place} is not a JSON object")
    table.columns = list(dict.fromkeys(name for _, row in table.rows for name in row))
    return table
