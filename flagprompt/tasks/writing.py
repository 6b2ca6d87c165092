"""Writes predictions: as JSON lines, or as the input's columns with the prediction beside them."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.storage import atomic
from flagprompt.tasks.examples import Example, Prediction, as_text

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".xlsx")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?")


def check_destination(path: Path, source: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise FlagpromptError(f"{path}: {unknown('file type', path.suffix, _SUFFIXES)}")
    if path.is_dir():
        raise FlagpromptError(f"{path} is a folder")
    if path.exists() and source.exists() and path.samefile(source):
        raise FlagpromptError(f"{path} is the input file; write the predictions to another")


def json_lines(examples: Sequence[Example], predictions: Iterable[Prediction]) -> Iterator[str]:
    for prediction, example in zip(predictions, examples, strict=True):
        line: dict[str, Any] = {"label": prediction.label}
        if prediction.probabilities:
            line["probabilities"] = {as_text(label): value for label, value in prediction.probabilities.items()}
        if example.id is not None:
            line["idx"] = example.id
        yield json.dumps(line, ensure_ascii=False) + "\n"


def write_predictions(path: Path, examples: Sequence[Example], predictions: Iterable[Prediction]) -> None:
    suffix = path.suffix.lower()
    with atomic(path) as partial:
        if suffix == ".xlsx":
            _write_workbook(partial, _table(examples, predictions))
        elif suffix in (".csv", ".tsv"):
            # Without the byte-order mark, Excel reads UTF-8 as Windows-1252.
            with partial.open("w", encoding="utf-8-sig", newline="") as file:
                writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t")
                writer.writerows(map(_defused, row) for row in _table(examples, predictions))
        else:
            with partial.open("w", encoding="utf-8", errors="replace") as file:
                file.writelines(json_lines(examples, predictions))


def _table(examples: Sequence[Example], predictions: Iterable[Prediction]) -> Iterator[list[Any]]:
    columns = list(dict.fromkeys(name for example in examples for name in example.cells))
    for index, (prediction, example) in enumerate(zip(predictions, examples, strict=True)):
        added = {"prediction": prediction.label}
        if prediction.probabilities:
            added["probability"] = round(prediction.probabilities[prediction.label], 4)
        if index == 0:
            yield [*columns, *(_unused(name, columns) for name in added)]
        yield [*(example.cells.get(name) for name in columns), *added.values()]


def _unused(name: str, columns: Sequence[str]) -> str:
    return _unused(f"new_{name}", columns) if name in map(str.lower, columns) else name


def _defused(cell: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = as_text(cell).encode(errors="replace").decode()
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") and not _NUMBER.fullmatch(text) else text


def _write_workbook(path: Path, rows: Iterable[list[Any]]) -> None:
    from xlsxwriter import Workbook

    with Workbook(path, {"constant_memory": True, "nan_inf_to_errors": True}) as workbook:
        sheet = workbook.add_worksheet("predictions")
        for number, row in enumerate(rows):
            for column, cell in enumerate(row):
                # Excel keeps 15 digits of a number, which would change a long id.
                if isinstance(cell, int | float) and abs(cell) < 1e15:
                    failure = sheet.write(number, column, cell)
                else:
                    failure = sheet.write_string(number, column, as_text(cell).encode(errors="replace").decode())
                if failure:
                    raise FlagpromptError(f"row {number + 1} is beyond what a workbook can hold; write .csv instead")
