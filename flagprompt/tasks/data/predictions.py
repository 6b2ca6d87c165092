"""Writes predictions: as JSON lines, or as the input's columns with the prediction beside them."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, TextIO

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.tasks.examples import Example, Prediction, as_text
from flagprompt.utils.storage import atomic

Result = tuple[Example, Prediction]

_TABLES = (".csv", ".tsv", ".xlsx")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?")


def check_destination(path: Path, source: Path, as_table: bool = False) -> None:
    suffixes = _TABLES if as_table else (*_TABLES, ".jsonl", ".json")
    if path.suffix.lower() not in suffixes:
        raise FlagpromptError(f"{path}: {unknown('file type', path.suffix, suffixes)}")
    if path.is_dir():
        raise FlagpromptError(f"{path} is a folder")
    if path.exists() and source.exists() and path.samefile(source):
        raise FlagpromptError(f"{path} is the input file; write the predictions to another")


def json_lines(results: Iterable[Result], abstain: bool = False) -> Iterator[str]:
    for example, prediction in results:
        line: dict[str, Any] = {"label": None if abstain and prediction.doubt else prediction.label}
        if prediction.probabilities:
            line["probabilities"] = {as_text(label): value for label, value in prediction.probabilities.items()}
        if abstain:
            line["doubt"] = prediction.doubt
        if example.id is not None:
            line["idx"] = example.id
        yield json.dumps(line, ensure_ascii=False) + "\n"


def write_predictions(path: Path, columns: Sequence[str], results: Iterable[Result], abstain: bool = False) -> None:
    """`columns` are the input's. With `abstain`, a row in doubt gets no label."""
    if (suffix := path.suffix.lower()) not in _TABLES:
        write_lines(path, json_lines(results, abstain))
        return
    with atomic(path) as partial:
        if suffix == ".xlsx":
            partial.write_bytes(_workbook(table(columns, results, abstain)))
        else:
            # Without the byte-order mark, Excel reads UTF-8 as Windows-1252.
            with partial.open("w", encoding="utf-8-sig", newline="") as file:
                write_separated(file, table(columns, results, abstain), "," if suffix == ".csv" else "\t")


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.writelines(lines)


def write_separated(file: TextIO, rows: Iterable[list[Any]], delimiter: str, line_end: str = "\r\n") -> None:
    csv.writer(file, delimiter=delimiter, lineterminator=line_end).writerows(map(_defused, row) for row in rows)


def table(columns: Sequence[str], results: Iterable[Result], abstain: bool = False) -> Iterator[list[Any]]:
    for index, (example, prediction) in enumerate(results):
        added: dict[str, Any] = {"prediction": None if abstain and prediction.doubt else prediction.label}
        if prediction.confidence is not None:
            added |= {"probability": round(prediction.confidence, 4), "doubt": prediction.doubt}
        if index == 0:
            yield [*columns, *(_unused(name, columns) for name in added)]
        yield [*(example.cells.get(name) for name in columns), *added.values()]


def _unused(name: str, columns: Sequence[str]) -> str:
    return _unused(f"new_{name}", columns) if name in map(str.lower, columns) else name


def _defused(cell: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = as_text(cell).encode(errors="replace").decode()
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") and not _NUMBER.fullmatch(text) else text


def _workbook(rows: Iterable[list[Any]]) -> bytes:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    packed = BytesIO()  # on a full disk, XlsxWriter would leave its file open
    try:
        with Workbook(packed, {"constant_memory": True, "nan_inf_to_errors": True}) as workbook:
            sheet = workbook.add_worksheet("predictions")
            for number, row in enumerate(rows):
                if any(_write_cell(sheet, number, column, cell) for column, cell in enumerate(row)):
                    raise FlagpromptError(f"row {number + 1} is beyond what a workbook can hold; write .csv instead")
    except FileCreateError as error:
        raise FlagpromptError(f"the workbook can't be written: {error}") from None
    return packed.getvalue()


def _write_cell(sheet: Any, row: int, column: int, cell: Any) -> int:
    """Gives 0 if it fits."""
    # Excel keeps 15 digits of a number, which would change a long id.
    if isinstance(cell, int | float) and abs(cell) < 1e15:
        return sheet.write(row, column, cell)
    return sheet.write_string(row, column, as_text(cell).encode(errors="replace").decode())
