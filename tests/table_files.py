"""Writes tables as people save them."""

import csv
import io

import xlsxwriter

ROWS = [
    ("The café was naïve, but it’s “fine”", "positive"),
    ('She said "no"; twice', "negative"),
    ("NA", "positive"),
    ("null", "negative"),
    ("007", "positive"),
    ("", "negative"),
    ("two\nlines", "positive"),
]


def separated(rows=ROWS, header=("text", "label"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return buffer.getvalue()


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 1, row)
    return path
