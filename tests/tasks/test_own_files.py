"""Files that come with no task: their columns and labels are found."""

import io
import json
import tracemalloc
from itertools import cycle, islice

import pandas
import pytest
import xlsxwriter

from flagprompt import FileOptions, FlagpromptError, TaskOptions, read_labelled
from samples import sentiment
from table_files import separated, workbook

TEXTS = [
    "I was charged twice, please refund me",
    "The app crashes when I log in",
    "Why is my invoice so high?",
    "Nothing happens when I press save",
    "My card was declined again today",
    "The page stays blank, and then freezes",
]
LABELS = ["billing", "bug"] * 3
ROWS = list(zip(TEXTS, LABELS, strict=True))
NUMBERED = [(100 + number, *row) for number, row in enumerate(ROWS)]


def read(path, files=None, **options):
    return [(*row.fields.values(), row.label) for row in read_labelled(path, files, TaskOptions(**options))[1]]


FORMS = {
    "clean.csv": separated(ROWS),
    "usual-names.csv": separated(NUMBERED, ("ID", "Ticket body", "Category"), delimiter=";"),
    "other-names.csv": separated(NUMBERED, ("Nr", "Anliegen", "Team")),
    "survey.csv": separated(ROWS, ("What can we do for you today?", "Team")),
    "title.csv": "Tickets of May,,\nExported,2024-05-01,\n,,\n" + separated(NUMBERED, ("Nr", "Anliegen", "Team")),
    "index.csv": separated(NUMBERED, ("", "Anliegen", "Team")),
    "no-header.csv": separated(ROWS[1:], ROWS[0]),
    "no-header.txt": "".join(f"{label}\t{text}\n" for text, label in ROWS),
    "others.csv": separated(
        [(f"u{n}@x.org", f"Ann Lee{n}", "open", f"2024-01-0{n % 9 + 1}", *row) for n, *row in NUMBERED],
        ("email", "customer", "status", "date", "message", "topic"),
    ),
    "spellings.csv": separated(zip(TEXTS, ["billing", "bug", "Billing", "BUG ", "billing", "bug."], strict=True)),
    "list.json": json.dumps([{"id": n, "content": text, "class": label} for n, text, label in NUMBERED], indent=1),
}


@pytest.mark.parametrize("name", FORMS)
def test_obvious_columns_are_found(write, name):
    assert read(write(name, FORMS[name])) == ROWS


def test_workbooks_parquet_and_standard_input(tmp_path, monkeypatch):
    book = workbook(tmp_path / "a.xlsx", Notes=[["read me"]], Data=[["May"], [], ["Nr", "Anliegen", "Team"], *NUMBERED])
    pandas.DataFrame(ROWS, columns=["text", "label"]).to_parquet(tmp_path / "a.parquet")
    assert read(book) == read(tmp_path / "a.parquet") == ROWS
    for content in (
        book.read_bytes(),
        (tmp_path / "a.parquet").read_bytes(),
        FORMS["usual-names.csv"].encode("utf-16"),
    ):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert read("-") == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(TEXTS)),
        ("a.txt", "text\r\n" + "\r\n\r\n".join(TEXTS)),
        ("a.csv", "\n".join(TEXTS)),
        ("a.csv", "\n".join(["Anliegen", *TEXTS])),
        ("a.csv", separated([(n, text) for n, text, _ in NUMBERED], ("id", "message"))),
    ],
)
def test_texts_alone_are_all_read(write, name, content):
    assert [row.fields["text"] for row in sentiment().stream(write(name, content))] == TEXTS


def test_lines_that_all_have_a_comma_are_not_a_table(write):
    lines = ["Hello, where is my parcel", "Thanks, it works now", '"Great", she said']
    assert [row.fields["text"] for row in sentiment().stream(write("a.txt", "\n".join(lines)))] == lines


def test_subject_and_body_are_joined_in_later_files_too(write):
    rows = [(n, f"Case number {n}", text, label if n < 104 else "") for n, text, label in NUMBERED]
    task, examples = read_labelled(write("a.csv", separated(rows, ("id", "subject", "body", "category"))))
    assert [row.label for row in examples] == [*LABELS[:4], None, None]
    assert examples[0].fields == {"text": f"Case number 100 {TEXTS[0]}"}
    [later] = task.stream(write("b.csv", "Body;text;Subject\nhelp;other;Hi\n"))
    assert later.fields == {"text": "Hi help"}


def test_files_with_no_header_may_differ_in_their_order(write):
    task, _ = read_labelled(write("a.csv", FORMS["no-header.csv"]))
    later = write("b.csv", separated([row[:2] for row in NUMBERED[1:]], NUMBERED[0][:2]))
    assert [row.fields["text"] for row in task.stream(later)] == TEXTS


def test_pairs_are_known_by_their_names_or_by_the_option(write):
    rows = [("one two", text, label) for text, label in ROWS]
    assert read(write("a.csv", separated(rows, ("premise", "hypothesis", "label")))) == rows
    path, files = write("b.csv", separated(rows, ("a", "b", "label"))), FileOptions(text_column=("a", "b"))
    assert read(path, files, pair=True) == rows
    assert read(path, files)[0] == (f"one two {TEXTS[0]}", "billing")


SETS = [("a",), ("b",), ("a", "b"), ("c",), None, ("a", "c")]


@pytest.mark.parametrize(
    "spell", ["|".join, "; ".join, ", ".join, lambda labels: str(list(labels)), lambda labels: json.dumps(labels)]
)
def test_several_labels_in_a_cell(write, spell):
    rows = [(text, spell(labels) if labels else "") for text, labels in zip(TEXTS, SETS, strict=True)]
    assert read(write("a.csv", separated(rows))) == list(zip(TEXTS, SETS, strict=True))


def test_a_column_for_each_label(write):
    marks = [[""] * 3 if labels is None else [int(name in labels) for name in "abc"] for labels in [*SETS[:5], ()]]
    path = write("a.csv", separated([(text, *row) for text, row in zip(TEXTS, marks, strict=True)], ("text", *"abc")))
    task, rows = read_labelled(path, options=TaskOptions(multi_label=True))
    assert ([row.label for row in rows], task.allow_empty) == ([*SETS[:5], ()], True)
    with pytest.raises(FlagpromptError, match="--multi-label"):
        read(path)


def test_a_comma_in_a_name_makes_no_second_label(write):
    rows = list(zip(TEXTS, ["shipping, returns", "bug"] * 3, strict=True))
    assert read(write("a.csv", separated(rows))) == rows


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ([True, False, None], (False, True)),
        ([10, 2, 3.0], (2, 3, 10)),
        ([-1, 0, 1], (-1, 0, 1)),
        (["yes", -1, "no"], ("no", "yes")),
        (["007", "7", "NA"], ("007", "7", "NA")),
    ],
)
def test_labels_keep_their_types(write, cells, labels):
    content = "\n".join(json.dumps({"text": text, "label": cell}) for text, cell in zip(TEXTS, cells, strict=False))
    found = read_labelled(write("a.jsonl", content))[0].labels
    assert [(type(label), label) for label in found] == [(type(label), label) for label in labels]


def test_a_column_of_label_names_describes_the_numbers(write):
    rows = [(text, int(label == "bug"), label) for text, label in ROWS]
    task, examples = read_labelled(write("a.csv", separated(rows, ("text", "label", "label_text"))))
    assert (task.descriptions, examples[0].fields) == ({"0": "billing", "1": "bug"}, {"text": TEXTS[0]})


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        (
            ("Frage", "Antwort", "label"),
            [(t, t, label) for t, label in ROWS],
            "any of 'Frage', 'Antwort'.*--text-column",
        ),
        (("text", "team", "state"), [(*row, row[1]) for row in ROWS], "any of 'team', 'state'.*--label-column"),
        (("id", "text"), [row[:2] for row in NUMBERED], "no column looks like the label"),
        (("id", "label"), [(n, label) for n, _, label in NUMBERED], "looks like the text"),
        (("text", "label"), [(text, "Bug") for text in TEXTS], "every row has the label 'Bug'"),
        (("text", "label"), [(text, "") for text in TEXTS], "no row has a label"),
        (("text", "label"), [(TEXTS[0], n / 7) for n in range(20)], "regression"),
    ],
)
def test_what_is_not_obvious_is_an_error(write, header, rows, message):
    with pytest.raises(FlagpromptError, match=f"a.csv: .*{message}"):
        read(write("a.csv", separated(rows, header)))


def test_an_encoding_shows_late_in_a_large_file(write):
    path = write("a.csv", "text,label\n" + "plain words,positive\n" * 20_000 + "ÄÖÜ café,negative\n", "cp1252")
    assert sentiment().read(path)[-1].fields["text"] == "ÄÖÜ café"


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "txt"])
def test_a_streamed_file_is_never_in_memory(write, suffix):
    def peak(count, encoding):
        texts = [text * 20 for text in islice(cycle(TEXTS), count)]
        objects = [json.dumps({"text": text}) for text in texts]
        content = {"jsonl": "\n".join(objects), "json": "[" + ",\n".join(objects) + "]", "txt": "\n".join(texts)}
        table = separated(enumerate(texts), ("id", "text"), delimiter="," if suffix == "csv" else "\t")
        path = write(f"a.{suffix}", content.get(suffix, table))
        tracemalloc.start()
        assert sum(1 for _ in sentiment().stream(path, FileOptions(encoding=encoding))) == count
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most, path.stat().st_size

    peak(1, None)  # loads the encoding detector
    assert peak(12_000, "utf-8")[0] < 1.3 * peak(2_000, "utf-8")[0]
    most, size = peak(12_000, None)
    assert most < 2.5 * size  # the detector sees all the bytes, for a moment


def test_show_says_how_a_file_was_read(cli, write):
    out = cli("show", "--data", write("a.csv", FORMS["usual-names.csv"])).out
    assert "semicolon-separated text; text from 'Ticket body'; label from 'Category'" in out
    assert "labels: billing 3, bug 3" in out
    assert TEXTS[2] in out
    assert "labels: none were read (no column" in cli("show", "--data", write("a.txt", "\n".join(TEXTS))).out


def test_a_label_that_is_merged_over_its_rows_is_each_ones(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "merged.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range("A1:B1", "Our tickets")
        sheet.write_row("A2", ["text", "label"])
        sheet.write_column("A3", ["charged twice", "wrong invoice", "it crashes", "not yet sorted"])
        sheet.merge_range("B3:B4", "billing")
        sheet.write("B5", "bug")
    assert [row.label for row in read_labelled(tmp_path / "merged.xlsx")[1]] == ["billing", "billing", "bug", None]
