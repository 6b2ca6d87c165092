"""Writes rows of cells so that a spreadsheet shows each as it is, and runs none as a formula."""

import csv
import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from flagprompt.errors import FlagpromptError
from flagprompt.io.cells import ErrorValue, Line, as_text

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
_FORMULA = re.compile(r"'*\s*[-=+@]")
_NUMBER = re.compile(r"[-+][$€£¥]?(?=[.,]?\d)(\d{1,3}([,.' \xa0\u202f]\d{3})+|\d*)([.,]\d+)?([eE][-+]?\d+)?\s?[%€]?")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MOST_ROWS, _MOST_COLUMNS, _LONGEST_CELL = 2**20, 2**14, 2**15 - 1  # in a sheet


class Formatted(NamedTuple):
    """A workbook's cell with its number format, such as 501 that shows as 00501."""

    value: Any
    number_format: str


def write_table(path: Path, rows: Iterable[list[Any]]) -> None:
    if (suffix := path.suffix.lower()) == ".xlsx":
        path.write_bytes(_workbook(rows))
        return
    # Without the byte-order mark, Excel reads UTF-8 as Windows-1252.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        write_separated(file, rows, "," if suffix == ".csv" else "\t")


def write_separated(file: TextIO, rows: Iterable[list[Any]], delimiter: str, line_end: str = "\r\n") -> None:
    csv.writer(file, delimiter=delimiter, lineterminator=line_end).writerows(map(_defused, row) for row in rows)


def is_own_output(header: Sequence[str]) -> bool:
    """Whether a table has the columns that `predict` adds, even if its `prediction` has been renamed."""
    return "prediction" in header or {"probability", "doubt"} <= set(header)


def without_apostrophes(lines: Iterable[Line]) -> Iterator[Line]:
    """Undoes the defusing."""
    return ((number, list(map(undefused, cells))) for number, cells in lines)


def undefused(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _text(cell: Any) -> str:
    return cell.code if isinstance(cell, ErrorValue) else as_text(cell).encode(errors="replace").decode()


def _defused(cell: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = _text(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _workbook(rows: Iterable[list[Any]]) -> bytes:
    from openpyxl import Workbook

    workbook, packed = Workbook(write_only=True), BytesIO()  # on a full disk, openpyxl would leave its file open
    sheet = workbook.create_sheet("predictions")
    try:
        for number, row in enumerate(rows, 1):
            if number > _MOST_ROWS or len(row) > _MOST_COLUMNS or any(len(_text(cell)) > _LONGEST_CELL for cell in row):
                raise FlagpromptError(f"row {number} is beyond what a workbook can hold; write .csv instead")
            sheet.append([_sheet_cell(sheet, cell) for cell in row])
    finally:
        workbook.save(packed)  # also deletes its temporary file
    return packed.getvalue()


def _sheet_cell(sheet: Any, given: Any) -> Any:
    from openpyxl.cell import WriteOnlyCell

    value, number_format = given if isinstance(given, Formatted) else (given, None)
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta) and not getattr(
        value, "tzinfo", None
    )
    # Excel keeps 15 digits of a number, which would change a long id.
    if is_time or (isinstance(value, int) and abs(value) < 1e15) or (isinstance(value, float) and abs(value) < 1e308):
        cell = WriteOnlyCell(sheet, value)
    elif text := _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", _text(value)):
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "e" if isinstance(value, ErrorValue) else "s"
    else:
        return None
    cell.number_format = number_format or cell.number_format
    return cell
