"""Reading a large file in each format with `Task.read`, against a plain loop that only parses it."""

import csv
import json
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

import pyarrow.parquet
import xlsxwriter
from python_calamine import CalamineWorkbook

from benchmarks.context import Context
from benchmarks.measuring import cost_of
from flagprompt import load_task

Row = dict[str, Any]
ROWS, WORKBOOK_ROWS = 364_000, 50_000  # the first is the size of QQP's training file
DELIMITERS = {".csv": ",", ".tsv": "\t"}


def run(context: Context) -> None:
    pairs = question_pairs(context)
    for name in context.selected(("csv", "tsv", "json", "jsonl", "parquet", "xlsx")):
        path, rows = context.scratch / f"rows.{name}", pairs[: WORKBOOK_ROWS if name == "xlsx" else None]
        write_rows(path, rows)
        ours, plain = (
            min(cost_of(read, path, len(rows)) for _ in range(context.size(3, 1))) for read in (_read, _read_plainly)
        )
        context.report(
            f"{name}: {len(rows):,} rows, {path.stat().st_size / 2**20:.0f} MB",
            f"{ours.seconds:.2f} s and {ours.added_mb:.0f} MB; the plain loop {plain.seconds:.2f} s and "
            f"{plain.added_mb:.0f} MB; {ours.seconds / plain.seconds:.1f}x its time",
        )


def question_pairs(context: Context) -> list[Row]:
    """Rows with QQP's columns. Its dev rows' questions are paired anew, so that no two rows are the same."""
    rows = load_task("qqp").read(context.data / "glue/QQP/dev.tsv")
    return [
        {
            "id": number,
            "qid1": 2 * number,
            "qid2": 2 * number + 1,
            "question1": rows[index].fields["question1"],
            "question2": rows[index - shift].fields["question2"],
            "is_duplicate": int(rows[index].label),
        }
        for number, (shift, index) in enumerate(islice(product(range(len(rows)), repeat=2), context.size(ROWS, 100)))
    ]


def write_rows(path: Path, rows: list[Row]) -> None:
    """In the format that the path's suffix names. JSON is one list on one line."""
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path, {"strings_to_formulas": False, "strings_to_urls": False}) as workbook:
            sheet = workbook.add_worksheet()
            for number, cells in enumerate([rows[0].keys(), *(row.values() for row in rows)]):
                sheet.write_row(number, 0, cells)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if path.suffix == ".json":
                json.dump(rows, file, ensure_ascii=False)
            elif path.suffix == ".jsonl":
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            else:
                writer = csv.DictWriter(file, list(rows[0]), delimiter=DELIMITERS[path.suffix])
                writer.writeheader()
                writer.writerows(rows)


def _read(path: Path, count: int) -> None:
    assert len(load_task("qqp").read(path)) == count


def _read_plainly(path: Path, count: int) -> None:
    assert len(list(_plain_rows(path))) == count


def _plain_rows(path: Path) -> Iterator[Row]:
    if path.suffix == ".parquet":
        yield from pyarrow.parquet.ParquetFile(path).read().to_pylist()
    elif path.suffix == ".xlsx":
        header, *lines = CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()
        yield from (dict(zip(header, cells, strict=True)) for cells in lines)
    else:
        with path.open(encoding="utf-8", newline="") as file:
            if path.suffix == ".json":
                yield from json.load(file)
            elif path.suffix == ".jsonl":
                yield from map(json.loads, file)
            else:
                yield from csv.DictReader(file, delimiter=DELIMITERS[path.suffix])
