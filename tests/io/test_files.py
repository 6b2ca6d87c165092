"""Files as people save them."""

import csv
import json

import pytest
from hypothesis import given, settings, strategies as st

from flagprompt import FileOptions, FlagpromptError, Task, load_task
from samples import OFFICIAL, sentiment
from table_files import ROWS, separated, workbook


def pairs(path, task=None, **options):
    return [(row.fields["text"], row.label) for row in (task or sentiment()).read(path, FileOptions(**options))]


OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
VARIANTS = {
    "clean.csv": separated().encode(),
    "semicolons.csv": separated(delimiter=";").encode(),
    "tabs.csv": separated(delimiter="\t").encode(),
    "commas.tsv": separated().encode(),
    "quoted.tsv": separated(delimiter="\t", quoting=csv.QUOTE_ALL).encode(),
    "crlf.csv": separated().replace("\n", "\r\n").encode(),
    "bom.csv": separated().encode("utf-8-sig"),
    "utf16.txt": separated(delimiter="\t").encode("utf-16"),
    "windows.csv": separated(delimiter=";").encode("cp1252"),
    "title.csv": ('Reviews, "2024\nText\n,\n\n' + separated()).encode(),
    "gaps.csv": (separated(ROWS[:2]) + "\n,\n  \n" + separated(ROWS[2:]) + ",,\n").encode(),
    "CASE.CSV": separated([(t, f" {label.upper()} ") for t, label in ROWS], (" Text", "LABEL ")).encode(),
    "extra.csv": separated(
        [(n, label, t, "") for n, (t, label) in enumerate(ROWS)], ("", "label", "text", "")
    ).encode(),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)).encode(),
    "list.jsonl": json.dumps(OBJECTS, indent=2, ensure_ascii=False).encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_as_the_clean_file(write, name):
    assert pairs(write(name, VARIANTS[name])) == ROWS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("ÄÖÜ", "utf-8"),
        ("İstanbul £5 €7", "utf-8"),
        ("It’s a “fine” café – for £5", "cp1252"),
        ("今天的比赛很精彩", "gbk"),
        ("café", "utf-16-le"),
    ],
)
def test_a_short_file_keeps_its_letters(write, text, encoding):
    assert pairs(write("a.csv", f"text,label\n{text},positive\n", encoding)) == [(text, "positive")]


def test_a_workbook_reads_as_the_clean_file(tmp_path):
    table = [["Reviews"], [], ["Text", "Label"], *ROWS]
    assert pairs(workbook(tmp_path / "a.xlsx", Notes=[["read me"]], Data=table)) == ROWS
    twice = workbook(tmp_path / "b.xlsx", One=table, Two=table[:4])
    with pytest.raises(FlagpromptError, match=r"several sheets .*One, Two.*--sheet"):
        pairs(twice)
    assert pairs(twice, sheet="Two") == ROWS[:1]


TEXTS = st.text(st.sampled_from("ab \"\t,;\n'\\é"), max_size=12).filter(lambda text: text == text.strip())


@settings(deadline=None, derandomize=True)
@given(texts=st.lists(TEXTS, min_size=1, max_size=5), delimiter=st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_comes_back(tmp_path_factory, texts, delimiter):
    rows = [(text, "positive") for text in texts]
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    path.write_text(separated(rows, delimiter=delimiter), encoding="utf-8")
    assert pairs(path) == rows


@pytest.mark.parametrize(
    "texts", [['"Go, he said.', "plain", 'It ended."'], ['"Hello"', "plain"], ['a 5" nail', '"Stop," he said']]
)
def test_bare_quotes_in_a_tsv_are_text(write, texts):
    content = "text\tlabel\n" + "".join(f"{text}\tpositive\n" for text in texts)
    assert [text for text, _ in pairs(write("own.tsv", content))] == texts


def test_qqps_quotes_are_escapes(write):
    assert load_task("qqp").read(write("a.tsv", OFFICIAL["qqp"][1]))[0].fields["question1"] == 'What is "PET"?'


def test_in_a_single_column_commas_are_text(write):
    assert pairs(write("a.csv", "text\nwell, well\nfine\n")) == [("well, well", None), ("fine", None)]
    assert pairs(write("b.csv", 'text\n"well, well"\nfine\n')) == [("well, well", None), ("fine", None)]


def test_blank_labels_and_placeholders_are_no_class(write):
    assert [label for _, label in pairs(write("a.csv", "text,label\na,\nb,-1\nc, \nd,positive\n"))] == [None] * 3 + [
        "positive"
    ]


@pytest.mark.parametrize(
    ("labels", "cells"), [((False, True), "FALSE true"), ((3, 7), "3.0 7"), ((-1, 1), "-1 1"), (("007", "7"), "007 7")]
)
def test_labels_come_back_as_they_were_given(write, labels, cells):
    task = Task(name="own", fields=("text",), labels=labels)
    found = [label for _, label in pairs(write("a.csv", separated([("x", cell) for cell in cells.split()])), task)]
    assert [(type(label), label) for label in found] == [(type(label), label) for label in labels]


def test_columns_can_be_named_and_joined(write):
    path = write("a.csv", "subject,body,mood\nHi,all good,positive\n")
    assert pairs(path, text_column=("Subject", "body"), label_column="mood") == [("Hi all good", "positive")]
    with pytest.raises(FlagpromptError, match="no column 'feeling'"):
        pairs(path, text_column=("body",), label_column="feeling")


def test_a_few_short_rows_are_skipped_unless_strict(write, caplog):
    path = write("a.csv", "id,text,label\nshort\n" + "1,fine,positive\n" * 9 + "2,one,too,many\n")
    assert len(pairs(path)) == 9
    assert "skipped 2 rows: line 2 has 1 of 3 fields, line 12 has 4 of 3 fields" in caplog.text
    with pytest.raises(FlagpromptError, match="line 2 has 1 of 3 fields"):
        sentiment().read(path, strict=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,positive\nodd,neutral\n", "a.csv, line 3: unknown label 'neutral'"),
        ("a.csv", "words;label\nfine;positive\n", "no column 'text'; the file has 'words', 'label'"),
        ("a.csv", "text,label,text\na,positive,b\n", "two columns are named 'text'"),
        ("a.csv", 'text,label\n"open,positive\nfine,positive\n', "line 2 has a quote that is not closed"),
        ("a.csv", "id,text,label\n" + "short\n" * 9 + "1,fine,positive\n", "too many rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "empty"),
        ("a.csv", bytes(range(256)) * 8, "not text"),
        ("a.xlsx", "text,label\n", "can't be opened as a workbook"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 starts JSON that is not valid"),
        ("a.jsonl", '{"text": "a"}\n{"words": "b"}\n', "line 2: the row has no 'text'"),
        ("a.jsonl", '{"text": ["a"]}\n' * 2, "holds a JSON list"),
        ("a.json", "[1, 2]", "item 1 is not a JSON object"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(write, name, content, message):
    with pytest.raises(FlagpromptError) as error:
        pairs(write(name, content))
    assert message in str(error.value)
    assert name in str(error.value)


def test_regression_labels_are_numbers_in_range(write):
    task = load_task("stsb")
    assert task.read(write("a.csv", "sentence1;sentence2;score\na;b;3,5\n"))[0].label == 3.5
    with pytest.raises(FlagpromptError, match="line 2: the label '7' is not a number from 0 to 5"):
        task.read(write("a.csv", "sentence1,sentence2,score\na,b,7\n"))
