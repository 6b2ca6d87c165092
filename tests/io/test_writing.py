"""A table of predictions keeps the user's cells, runs no formula, and reads back."""

import csv
import datetime
import json

import openpyxl
import pytest

from flagprompt import ClozeClassifier, FileOptions, Task, zero_shot
from samples import sentiment
from table_files import separated

SIGNS = {"-": "terrible", "+": "great"}


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    zero_shot(sentiment(verbalizer=SIGNS), tiny("bert")).save(folder := tmp_path_factory.mktemp("signs") / "run")
    return folder


def test_numbers_stay_and_formulas_are_defused_and_read_back(cli, run, write, tmp_path):
    numbers, formulas = ["-7%", "-2,500.75", "+.25", "-3E-2", "-$5"], ["=2+2", "@you", "- wet", "+1-555-0199", "'=kept"]
    cli(
        "predict",
        "--run",
        run,
        "--data",
        write("a.csv", separated(zip(formulas, numbers, strict=True), ("text", "change"))),
        "--out",
        tmp_path / "b.csv",
    )
    _, *rows = csv.reader((tmp_path / "b.csv").read_text("utf-8-sig").splitlines())
    assert [row[:2] for row in rows] == [[f"'{text}", number] for text, number in zip(formulas, numbers, strict=True)]
    task = Task(name="signs", fields=("text",), labels=tuple(SIGNS))
    found = task.read(tmp_path / "b.csv", FileOptions(label_column="prediction"))
    assert [(row.fields["text"], f"'{row.label}") for row in found] == [
        (text, row[2]) for text, row in zip(formulas, rows, strict=True)
    ]


@pytest.mark.parametrize("command", ["predict", "suggest"])
def test_a_workbooks_cells_keep_their_values_types_and_formats(cli, run, tmp_path, command):
    cells = {
        "zip": (72, "00000"),
        "day": (datetime.datetime(2025, 1, 9), "dd.mm.yyyy"),
        "share": (0.125, "0.0%"),
        "took": (datetime.timedelta(hours=30), "[hh]:mm:ss"),
        "lookup": ("#N/A", "General"),
        "paid": (True, "General"),
        "text": ("the film _x0041_ was good", "@"),
    }
    book = openpyxl.Workbook()
    for column, (name, (value, number_format)) in enumerate(cells.items(), 2):
        book.active.cell(3, column, name)
        book.active.cell(5, column, value).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    cli(command, "--run", run, "--data", tmp_path / "a.xlsx", "--out", tmp_path / "b.xlsx")

    def typed(path):
        header, *_, row = [row for row in openpyxl.load_workbook(path).active.iter_rows() if row[1].value]
        found = {
            name.value: (cell.value, cell.data_type, cell.number_format) for name, cell in zip(header, row, strict=True)
        }
        return [found[name] for name in cells if name != "text"]

    assert typed(tmp_path / "b.xlsx") == typed(tmp_path / "a.xlsx")
    assert [row.fields for row in sentiment().stream(tmp_path / "b.xlsx")] == [
        row.fields for row in sentiment().stream(tmp_path / "a.xlsx")
    ]


def test_a_blank_text_gets_no_label(cli, run, write, tmp_path):
    data = write("a.csv", "id,text,label\n1,,+\n2,  ,-\n3,the film was good,+\n")
    lines = list(map(json.loads, cli("predict", "--run", run, "--data", data).out.splitlines()))
    assert lines[:2] == [{"label": None, "doubt": "no text"}] * 2
    cli("predict", "--run", run, "--data", data, "--out", tmp_path / "b.csv")
    rows = list(csv.DictReader((tmp_path / "b.csv").read_text("utf-8-sig").splitlines()))
    assert [(bool(row["prediction"]), bool(row["probability"]), row["doubt"] == "no text") for row in rows] == [
        (False, False, True)
    ] * 2 + [(True, True, False)]
    evaluation = json.loads(cli("evaluate", "--run", run, "--data", data, "--json").out)
    assert evaluation["metrics"]["accuracy"] == (lines[2]["label"] == "+") / 3
    assert set(ClozeClassifier.load(run).predict(["", " "])) <= set(SIGNS)
