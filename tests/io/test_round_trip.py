"""Any table that a usual writer writes is read back as it was, or refused. The cases come from fixed seeds."""

import csv
import io
import random

import pandas
import pytest
import xlsxwriter

from flagprompt import FileOptions, FlagpromptError
from flagprompt.io.cells import as_text
from flagprompt.tasks.data.columns import is_usual_name
from flagprompt.tasks.data.reading import open_table

WORDS = "my parcel never came the app crashes when I log in please refund this order thanks team".split()  # noqa: SIM905
ODD = [",", ";", "|", "\t", "\n", '"', "'", ", ", "; ", '""', '5"', "it's", "1,5", "#", "=", ":", "é", "ü", "NA"]
NAMES_AS_CELLS = ["text", "label", "id", "question", "email", "NA", "007", "ok", "-", "'-", "=1+1", '"Hello"', "a,b"]
USUAL = {"text": ["text", "Text", "message", "Body"], "label": ["label", "Category"], "id": ["id", ""], "day": ["Day"]}
UNUSUAL = {"text": ["Anliegen", "What went wrong?"], "label": ["Team"], "id": ["Nr", ""], "day": ["Opened on"]}
TITLES = ["Tickets", "Feedback", "Tickets, May 2024", "Export; all teams", 'The "big" list', "Rows: 32", "", "sep=;"]
PREAMBLES = [["Exported", "2024-05-01"], ["Rows", "32"], ["Teams", "All of them"]]
QUOTINGS = [
    {},
    {"quoting": csv.QUOTE_ALL},
    {"quoting": csv.QUOTE_NONNUMERIC},
    {"quoting": csv.QUOTE_ALL, "quotechar": "'"},
    {"doublequote": False, "escapechar": "\\"},
    {"quoting": csv.QUOTE_NONE, "escapechar": "\\"},
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252", "mac_roman", "cp850", "cp1250"]


def text(draw):
    if draw.random() < 0.1:
        return draw.choice(NAMES_AS_CELLS)
    pieces = [draw.choice(ODD) if draw.random() < 0.1 else draw.choice(WORDS) for _ in range(draw.randint(4, 12))]
    return " ".join(pieces).strip() + draw.choice(["", ".", "?"])


def table(draw, names):
    kinds = ["text", *draw.sample(["label", "id", "day"], draw.randint(0, 3))]
    draw.shuffle(kinds)
    header = [
        draw.choice(names[kind][: None if index == 0 else 1 + (kind != "id")]) for index, kind in enumerate(kinds)
    ]
    labels = draw.choice([["bug", "billing"], ["question", "feedback", "review"], [0, 1], ["a b", "c"]])
    cells = {
        "text": lambda row: text(draw),
        "label": lambda row: draw.choice(labels),
        "id": lambda row: row + 100,
        "day": lambda row: f"2024-05-{row % 28 + 1:02}",
    }
    rows = [
        [cells[kind](row) for kind in kinds] for row in range(draw.choice([2, 3, 8, 30, 120][2 * (names is UNUSUAL) :]))
    ]
    if len(header) == 1:  # a column's name among the first texts could itself be the header
        rows = [["no name here, just a text"] if is_usual_name(row[0]) else row for row in rows[:5]] + rows[5:]
    return header, [row for row in rows if row != header or len(row) == 1]


def write(draw, folder, header, rows):
    """Returns the file and the options that it needs."""
    titles = [[title] for title in draw.sample(TITLES, draw.choice([0, 0, 1, 2]))]
    titles = [title for title in titles if len(header) > 1 or title != ["Feedback"]]  # there it is a header
    titles += draw.sample(PREAMBLES, 1) if len(header) > 1 and draw.random() < 0.1 else []
    writer = draw.choice(["csv", "csv", "pandas", "xlsxwriter"])
    if writer == "xlsxwriter":
        with xlsxwriter.Workbook(folder / "a.xlsx", {"strings_to_formulas": False}) as workbook:
            sheet, left = workbook.add_worksheet(), draw.choice([0, 0, 2])
            for number, row in enumerate([*titles, header, *rows]):
                sheet.write_row(number, left, row)
        return folder / "a.xlsx", FileOptions()
    buffer, separator = io.StringIO(), draw.choice(",,;\t\t|")
    dialect = {"lineterminator": draw.choice(["\n", "\r\n"]), **draw.choice(QUOTINGS[:3] * 2 + QUOTINGS)}
    if draw.random() < 0.5:  # as a spreadsheet saves them, or else as they are typed
        titles = [title + [""] * (len(header) - len(title)) for title in titles]
        csv.writer(buffer, delimiter=separator, **dialect).writerows(title for title in titles if title != [""])
    else:
        buffer.writelines(separator.join(title) + "\n" for title in titles)
    if writer == "pandas":
        pandas.DataFrame(rows, columns=header).to_csv(buffer, sep=separator, index=False, **dialect)
    else:
        csv.writer(buffer, delimiter=separator, **dialect).writerows([header, *rows])
    path, encoding = folder / ("a.tsv" if separator == "\t" else "a.csv"), draw.choice(ENCODINGS)
    path.write_bytes(buffer.getvalue().encode(encoding))
    return path, FileOptions(encoding=None if encoding.startswith("utf") else encoding)


def check(seed, names, folder):
    """Returns whether the file was read. If so, it was read right."""
    draw = random.Random(seed)
    header, rows = table(draw, names)
    path, options = write(draw, folder, header, rows)
    try:
        found = open_table(path, options)
        cells = [None if row.fault else list(map(as_text, row.cells.values())) for row in found.rows()]
    except FlagpromptError as error:
        assert names is UNUSUAL and "--" in str(error), f"seed {seed}: {error}"
        return False
    assert found.columns == [name or "column (1)" for name in header], f"seed {seed}"
    assert cells == [list(map(str, row)) for row in rows], f"seed {seed}"
    return True


@pytest.mark.parametrize(("names", "fewest_read"), [(USUAL, 1000), (UNUSUAL, 700)], ids=["usual", "unusual"])
def test_a_table_is_read_back_or_refused(tmp_path, names, fewest_read):
    assert sum(check(seed, names, tmp_path) for seed in range(1000)) >= fewest_read
