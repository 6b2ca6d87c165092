"""Reads the sheet of a workbook that holds the rows."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

from flagprompt.errors import FlagpromptError, first_line, listing, unknown
from flagprompt.io.cells import ErrorValue, Line, Table, is_blank
from flagprompt.io.header import TOP_ROWS, Expected, Grid
from flagprompt.options import FileOptions
from flagprompt.utils import limits
from flagprompt.utils.memory import without_collection

_FEWEST_SENTENCES = 3  # a sheet of notes has fewer
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?r="([A-Z]{1,3})(\d{1,7})"[^>]*(?<!/)>')


def read_workbook(path: Path, expected: Expected, options: FileOptions) -> Table:
    sheets = {name: sheet for name, sheet in _sheets(path, options.sheet).items() if sheet[1]}
    if not sheets:
        raise FlagpromptError("the file is empty")
    grids = {name: Grid(lines[:TOP_ROWS], expected) for name, (_, lines) in sheets.items()}
    known = {name: [cell for header in grid.named() for cell in header.names] for name, grid in grids.items()}
    wanted = [name for name in sheets if any(map(expected.is_wanted, known[name]))]
    enough = max(1, min(_FEWEST_SENTENCES, max(grid.sentences for grid in grids.values())))
    likely = [
        name for name, grid in grids.items() if grid.sentences >= enough or any(map(expected.is_text_name, known[name]))
    ]
    name, *others = wanted or likely or sheets
    if others:
        raise FlagpromptError(f"several sheets could hold the rows ({listing([name, *others])}); pick one with --sheet")
    (left, lines), header = sheets[name], grids[name].header(options.header_row)
    below = [line for line in lines if line[0] >= header.line + header.is_in_file]
    names = dict(lines[:TOP_ROWS])[header.line] if header.is_in_file else header.names
    table = Table.under(names, f"sheet {name!r}", below.__iter__, "row")
    return replace(table, number_formats=partial(_number_formats, path, name, left, table.columns))


def _sheets(path: Path, only: str | None) -> dict[str, tuple[int, list[Line]]]:
    """Each sheet's first used column, and its rows from there on."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if is_zipfile(path):
            with ZipFile(path) as archive:
                _check_sizes(archive)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook, without_collection():
            if only is not None and only not in workbook.sheet_names:
                raise unknown("sheet", only, workbook.sheet_names)
            names = workbook.sheet_names if only is None else [only]
            return {name: _used_part(workbook, name) for name in names}
    except (CalamineError, BadZipFile) as error:
        if "Cell limit" in str(error):
            raise limits.SHEET.passed_by("a sheet") from None
        raise FlagpromptError(f"can't be opened as a workbook: {first_line(error)}") from None


def _check_sizes(archive: ZipFile) -> None:
    """calamine holds every cell up to the last row and column, so one stray cell can cost gigabytes."""
    limits.WORKBOOK.check(sum(member.file_size for member in archive.infolist()), "the workbook")
    for member in archive.infolist():
        if "worksheets/" in member.filename:
            most = max(limits.EMPTY_CELLS.most, member.file_size)
            with archive.open(member) as file:
                stated = re.findall(rb'dimension ref="(?:\w+:)?([A-Z]{1,3})(\d{1,7})"', file.read(4096))
            if not stated or _area(stated) > most:
                area = _area(cells := _FILLED_CELL.findall(archive.read(member)))
                limits.SHEET.check(area, "a sheet")
                if area > most:
                    far = b"".join(max(cells, key=lambda cell: _area([cell]))).decode()
                    raise FlagpromptError(f"{limits.EMPTY_CELLS.passed_by('a sheet')}; delete its stray cell {far}")


def _area(cells: list[tuple[bytes, bytes]]) -> int:
    last = max({column for column, _ in cells}, key=lambda column: (len(column), column), default=b"")
    columns = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(last)))
    return columns * max((int(row) for _, row in cells), default=0)


def _used_part(workbook: Any, name: str) -> tuple[int, list[Line]]:
    from python_calamine import CellError, MergedCellsNotSupported

    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        sheet, merged = workbook.get_sheet_by_name(name, load_merged_cells=False), []
    (top, left), grid = sheet.start or (0, 0), sheet.to_python(preserve_errors=True)
    # People merge a label down over its rows. A title is merged across, and stays one cell.
    for (first, column), (last, right) in merged:
        if first >= top and left <= column == right < left + sheet.width:
            for row in grid[first - top + 1 : last - top + 1]:
                row[column - left] = grid[first - top][column - left]
    return left, [
        (
            number,
            [ErrorValue(cell.value) if type(cell) is CellError else cell for cell in row]
            if CellError in map(type, row)
            else row,
        )
        for number, row in enumerate(grid, top + 1)
        if row.count("") < len(row) and not is_blank(row)
    ]


def _number_formats(path: Path, name: str, left: int, columns: list[str]) -> dict[tuple[str, str], str]:
    """Only .xlsx and .xlsm files have any to give."""
    from openpyxl import load_workbook

    if not (is_zipfile(path) and any(each.endswith("workbook.xml") for each in ZipFile(path).namelist())):
        return {}
    with path.open("rb") as file:
        sheet = load_workbook(file, read_only=True)[name]
        sheet.reset_dimensions()
        return {
            (f"row {cell.row}", column): cell.number_format
            for row in sheet.iter_rows()
            for column, cell in zip(columns, row[left:], strict=False)
            if cell.number_format not in (None, "General")
        }
