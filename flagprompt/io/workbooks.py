"""Reads a workbook's sheets as grids of cells."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

from flagprompt.errors import FlagpromptError, first_line, unknown
from flagprompt.utils import limits

Grid = list[list[Any]]


def read_sheets(path: Path, only: str | None) -> dict[str, Grid]:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if is_zipfile(path):
            with ZipFile(path) as archive:
                limits.WORKBOOK.check(sum(member.file_size for member in archive.infolist()), "the workbook")
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            if only is not None and only not in workbook.sheet_names:
                raise unknown("sheet", only, workbook.sheet_names)
            names = workbook.sheet_names if only is None else [only]
            return {name: _grid(workbook.get_sheet_by_name(name, load_merged_cells=True)) for name in names}
    except (CalamineError, BadZipFile) as error:
        if "Cell limit" in str(error):
            raise limits.SHEET.passed_by("a sheet") from None
        raise FlagpromptError(f"can't be opened as a workbook: {first_line(error)}") from None


def _grid(sheet: Any) -> Grid:
    from python_calamine import MergedCellsNotSupported

    last_row, last_column = sheet.end or (0, 0)
    limits.SHEET.check((last_row + 1) * (last_column + 1), "a sheet")
    grid = sheet.to_python(skip_empty_area=False)
    try:
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        merged = []
    # People merge a label down over its rows. A title is merged across, and stays one cell.
    for (top, left), (bottom, right) in merged:
        if left == right <= last_column:
            for row in grid[top + 1 : bottom + 1]:
                row[left] = grid[top][left]
    return grid
