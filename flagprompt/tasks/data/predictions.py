"""Writes predictions: as JSON lines, or as the input's columns with the prediction beside them."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.io.cells import Table, as_text
from flagprompt.io.writing import TABLE_SUFFIXES, Formatted, write_table
from flagprompt.tasks.examples import Example, Label, Prediction

PredictedRow = tuple[Example, Prediction]


def check_file_type(path: Path, as_table: bool = False) -> None:
    suffixes = TABLE_SUFFIXES if as_table else (*TABLE_SUFFIXES, ".jsonl", ".json")
    if path.suffix.lower() not in suffixes:
        raise FlagpromptError(f"{path}: {unknown('file type', path.suffix, suffixes)}")


def json_lines(results: Iterable[PredictedRow], abstain: bool = False) -> Iterator[str]:
    for example, prediction in results:
        line: dict[str, Any] = {"label": None if abstain and prediction.doubt else prediction.label}
        if prediction.probabilities and prediction.label is not None:
            line["probabilities"] = {as_text(label): value for label, value in prediction.probabilities.items()}
        if abstain or prediction.label is None:
            line["doubt"] = prediction.doubt
        if prediction.cut:
            line["cut"] = True
        if example.id is not None:
            line["idx"] = example.id
        yield json.dumps(line, ensure_ascii=False) + "\n"


def write_predictions(
    path: Path,
    source: Table,
    columns: Sequence[str],
    results: Iterable[PredictedRow],
    abstain: bool = False,
    labels: Sequence[Label] = (),
) -> None:
    """`columns` are those of `source` to repeat. With `abstain`, a row in doubt gets no label.

    A table gets a column with the probability of each of the `labels`.
    """
    if (suffix := path.suffix.lower()) in TABLE_SUFFIXES:
        write_table(
            path, table(columns, results, abstain, source.number_formats() if suffix == ".xlsx" else {}, labels)
        )
    else:
        write_lines(path, json_lines(results, abstain))


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        file.writelines(lines)


def table(
    columns: Sequence[str],
    results: Iterable[PredictedRow],
    abstain: bool = False,
    number_formats: Mapping[tuple[str, str], str] | None = None,
    labels: Sequence[Label] = (),
) -> Iterator[list[Any]]:
    """The header, and then the rows."""
    for index, (example, prediction) in enumerate(results):
        added: dict[str, Any] = {"prediction": None if abstain and prediction.doubt else prediction.label}
        if prediction.probabilities:
            added["probability"] = prediction.confidence and round(prediction.confidence, 4)
        added["doubt"] = "; ".join(filter(None, [prediction.doubt, "cut" * prediction.cut])) or None
        if index == 0:
            names = [*added, *(f"{as_text(label)}_probability" for label in labels)]
            yield [*columns, *(_unused(name, columns) for name in names)]
        shares = [
            None if prediction.label is None else round(prediction.probabilities.get(label, 0), 4) for label in labels
        ]
        cells = [example.cells.get(name) for name in columns]
        if number_formats:
            formats = (number_formats.get((example.place.rpartition(", ")[2], name)) for name in columns)
            cells = [Formatted(cell, own) if own else cell for cell, own in zip(cells, formats, strict=True)]
        yield [*cells, *added.values(), *shares]


def _unused(name: str, columns: Sequence[str]) -> str:
    return _unused(f"new_{name}", columns) if name.lower() in map(str.lower, columns) else name
