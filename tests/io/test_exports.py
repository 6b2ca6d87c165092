"""What other programs export is read as it was meant, or refused with the flag that settles it."""

import csv
import json
import subprocess
import sys

import pandas
import pytest
import xlsxwriter

from flagprompt import FileOptions, FlagpromptError, load_task, read_labelled
from samples import sentiment
from table_files import separated, workbook

TEXTS = ["The lamp arrived in pieces.", "Setup took me two minutes.", "It hums all night long.", "We bought a second."]
ROWS = list(zip(TEXTS, ["negative", "positive"] * 2, strict=True))
FRAME = pandas.DataFrame(ROWS, columns=["text", "label"])


def read(path, **files):
    return [(row.fields["text"], row.label) for row in read_labelled(path, FileOptions(**files))[1]]


def texts(path, **files):
    return [row.fields["text"] for row in sentiment().stream(path, FileOptions(**files))]


@pytest.mark.parametrize("header", [("body", "via"), ("Anliegen", "Kanal")])
def test_a_cell_that_spells_a_columns_name_is_no_header(write, header):
    rows = zip(TEXTS, ["phone", "phone", "text", "letter"], strict=True)
    assert texts(write("a.csv", separated(rows, header)), **({} if "body" in header else {"header_row": 1})) == TEXTS


def test_a_surveys_questions_are_its_header(write):
    rows = [(f"2025/01/0{day + 1} 9:00:00 AM CET", "Yes", text) for day, text in enumerate(TEXTS)]
    header = ("Timestamp", "Tell us if you would come again.", "How was the lamp that you bought?")
    assert texts(write("a.csv", separated(rows, header))) == TEXTS


@pytest.mark.parametrize("header", [("text", "label"), ("Anliegen", "Urteil")])
@pytest.mark.parametrize("title", ["Lamps, spring sale", '"Lamps, spring sale",', "Reviews"])
def test_a_title_is_not_the_header(write, header, title):
    assert read(write("a.csv", f"{title}\n{separated(ROWS, header)}")) == ROWS


@pytest.mark.parametrize(
    ("content", "flag", "files", "expected"),
    [
        ("Lamps,Spring\n" + separated(ROWS, ("Anliegen", "Urteil")), "--header-row", {"header_row": 2}, TEXTS),
        ("\n".join(["How was the lamp?", *TEXTS]), "--header-row", {"header_row": 1}, TEXTS),
        ("\n".join(["Too dim", *TEXTS]), "--header-row", {"header_row": 0}, ["Too dim", *TEXTS]),
        ("".join(f"{text};1,5\n" for text in TEXTS), "--separator", {"separator": "semicolon"}, TEXTS),
    ],
)
def test_two_readings_are_an_error_that_a_flag_settles(write, content, flag, files, expected):
    with pytest.raises(FlagpromptError, match=f"could be .* or .*{flag}"):
        texts(write("a.csv", content))
    assert texts(write("a.csv", content), **files) == expected


@pytest.mark.parametrize(
    "cells",
    [["Well, no.", "", "one\ntwo\nthree", "fine"], ["it broke; send another", "too dim; too hot", "fine; thanks"]],
)
def test_one_column_stays_one_column(tmp_path, cells):
    pandas.DataFrame({"message": cells}).to_csv(tmp_path / "a.csv", index=False)
    assert texts(tmp_path / "a.csv") == cells


def test_a_row_that_lacks_only_its_label_is_unlabeled(write):
    path = write("a.csv", separated([*ROWS, *([f"No verdict on lamp {number}"] for number in range(9))]))
    assert [label for _, label in read(path)] == [label for _, label in ROWS] + [None] * 9
    assert len(texts(path)) == 13
    with pytest.raises(FlagpromptError, match="line 6 has 1 of 2 fields"):
        texts(write("b.csv", separated([*ROWS, ["It lost its comma. negative"]])))


@pytest.mark.parametrize("text", ["\x1b[1mBOLD\x1b[0m and plain", "pay +AGEAYgBj- now"])
def test_ascii_is_ascii(write, text):
    assert texts(write("a.csv", separated([(text, "negative")]))) == [text]


@pytest.mark.parametrize("separator", [":", " ", "^"])
def test_the_header_shows_any_separator(write, separator):
    assert read(write("a.csv", separated(ROWS, delimiter=separator))) == ROWS


@pytest.mark.parametrize(
    ("encoding", "lines"),
    [
        ("cp1250", ["Żarówka przepaliła się po dwóch dniach.", "Świetna lampa, dziękuję bardzo."]),
        ("big5", ["燈泡兩天就壞了，請幫我退貨。", "這盞燈很漂亮，謝謝你們的服務。"]),
        ("cp1253", ["Η λάμπα κάηκε μετά από δύο ημέρες.", "Πολύ καλό φωτιστικό, ευχαριστώ."]),
        ("cp1254", ["Ampul iki günde bozuldu, değişim istiyorum.", "Çok güzel bir ışık, teşekkür ederim."]),
        ("cp1255", ["הנורה נשרפה אחרי יומיים בלבד.", "מנורה יפה מאוד, תודה רבה לכם."]),
        ("mac_roman", ["L’ampoule a grillé après deux journées.", "Très belle lumière, je suis très content."]),
    ],
)
def test_a_code_page_is_detected_and_named(write, caplog, encoding, lines):
    assert texts(write("a.csv", separated([(line, "negative") for line in lines * 4]), encoding)) == lines * 4
    assert "name another with --encoding" in caplog.text


def test_an_encoding_can_be_named(write, caplog):
    path = write("a.csv", "text,label\n½ ™ ©,negative\n", "cp1252")
    assert (texts(path, encoding="cp1252"), caplog.text) == (["½ ™ ©"], "")
    with pytest.raises(FlagpromptError, match="not text in utf-8"):
        texts(path, encoding="utf-8")
    with pytest.raises(FlagpromptError, match="unknown encoding 'klingon'"):
        texts(path, encoding="klingon")


RECORDS = FRAME.to_dict("records")
DOCUMENTS = {
    **{orient: FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "records", "table")},
    "lists": json.dumps(FRAME.to_dict("list"), indent=1),
    "wrapped": json.dumps({"title": "Lamps", "result": {"items": RECORDS}}),
    "nested": json.dumps([{"review": {"body": text, "verdict": {"label": label}}} for text, label in ROWS]),
    "not strict": json.dumps([row | {"stars": float("nan"), "id": 10**30, "note": "\ud83d NaN"} for row in RECORDS]),
    "Label Studio": json.dumps(
        [
            {
                "data": {"text": text},
                "annotations": [{"result": [{"from_name": "tone", "value": {"choices": [label]}}]}],
            }
            for text, label in ROWS
        ]
    ),
}


@pytest.mark.parametrize("layout", DOCUMENTS)
def test_json_in_its_usual_layouts(write, layout):
    assert read(write("a.json", DOCUMENTS[layout])) == ROWS


def test_json_with_several_lists_needs_its_key(write):
    path = write("a.json", json.dumps({"train": RECORDS, "test": RECORDS[:2]}))
    with pytest.raises(FlagpromptError, match=r"\(train, test\).*--sheet"):
        read(path)
    assert read(path, sheet="test") == ROWS[:2]


def test_fasttext_and_folders(write, tmp_path):
    assert read(write("a.txt", "".join(f"__label__{label} {text}\n" for text, label in ROWS))) == ROWS
    for number, (text, label) in enumerate(ROWS):
        (tmp_path / "reviews" / label).mkdir(parents=True, exist_ok=True)
        write(f"reviews/{label}/{number}.txt", text + "\n")
    write("reviews/.DS_Store", b"\0\1")
    assert sorted(read(tmp_path / "reviews")) == sorted(ROWS)
    with pytest.raises(FlagpromptError, match="a subfolder of text files for each label"):
        read(tmp_path)


def test_a_stray_cell_is_refused_before_the_sheet_is_loaded(tmp_path, monkeypatch):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["text", *TEXTS])
        sheet.write("BZ1000000", "oops")
    monkeypatch.setattr("python_calamine.CalamineWorkbook", None)
    with pytest.raises(FlagpromptError, match="delete its stray cell BZ1000000"):
        texts(tmp_path / "a.xlsx")


def test_a_legend_is_not_taken_for_the_table(tmp_path):
    legend = [["Category", "Description"], ["negative", "The buyer is unhappy"], ["positive", "The buyer is happy"]]
    path = workbook(tmp_path / "a.xlsx", Lamps=[["Anliegen", "Urteil"], *ROWS], Key=legend)
    with pytest.raises(FlagpromptError, match=r"\(Lamps, Key\).*--sheet"):
        read(path)
    assert read(path, sheet="Lamps") == ROWS


def test_a_benchmarks_bare_quotes_are_declared_and_a_spreadsheets_copy_still_reads(write):
    rows = [('"Dim" is the word .', "0"), ("bright , warm", "1")]
    bare = "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)
    assert load_task("sst2").quoting == "bare"
    for content in (bare, separated(rows, ("sentence", "label"), delimiter="\t")):
        assert [(row.fields["sentence"], row.label) for row in load_task("sst2").read(write("a.tsv", content))] == rows


@pytest.mark.parametrize(
    ("name", "files"),
    [("a.csv", {"sheet": "One"}), ("a.jsonl", {"separator": "tab"}), ("a.xlsx", {"encoding": "big5"})],
)
def test_an_option_that_a_format_cannot_use_is_refused(write, name, files):
    with pytest.raises(FlagpromptError, match=f"has no use for --{next(iter(files))}"):
        read(write(name, "text\n"), **files)


def test_several_files_are_read_together_each_with_its_own_columns(write, tmp_path):
    first = write("a.csv", separated([row[::-1] for row in ROWS[:1]], ("topic", "message")))
    second = workbook(tmp_path / "b.xlsx", One=[["text", "label"], *ROWS[1:]], Two=[["text"], ["other"]])
    assert read([first, second], sheet="One") == ROWS


def test_the_hosts_limit_on_a_csv_cell_is_left_alone(write):
    path = write("a.csv", "text,label\n" + "long " * 50_000 + ",a\nshort,b\n")
    program = f"import csv, flagprompt; flagprompt.read_labelled({str(path)!r}); print(csv.field_size_limit())"
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True)
        == f"{csv.field_size_limit()}\n"
        == "131072\n"
    )


MANY = [(f"The lamp number {number} came in a box.", ["billing", "bug"][number % 2]) for number in range(20)]


@pytest.mark.parametrize("odd", [("Dim light", "complaint"), ("Forgot ID", "login"), ("Feedback", "question")])
def test_a_short_row_among_the_rest_is_no_header(write, odd):
    rows = [*MANY[:9], odd, *MANY[9:]]
    assert read(write("a.csv", separated(rows, ("Verbatim", "Category")))) == rows
    with pytest.raises(FlagpromptError, match="row 1 could be the header"):
        read(write("a.csv", separated(rows, ("Verbatim", "Team"))))


def test_notes_with_a_usual_name_are_not_taken_for_the_header(write):
    with pytest.raises(FlagpromptError, match="row 1 or row 3"):
        read(write("a.csv", "Title,Lamps\n\n" + separated(MANY, ("Verbatim", "Team"))))


def test_a_label_that_is_a_texts_name_makes_no_header(write):
    rows = [("It could be a little brighter.", "feedback"), *MANY, ("Do you ship abroad?", "question")]
    assert read(write("a.csv", separated(rows[1:], rows[0]))) == rows


def test_a_late_apostrophe_is_windows(write):
    path = write("a.csv", separated([*MANY * 1000, ("It’s €5", "bug")]), "cp1252")
    assert read(path)[-1] == ("It’s €5", "bug")


def test_quotes_around_every_text_are_a_writers(write):
    content = "text\tlabel\n" + "".join(f'"{text}"\t{label}\n' for text, label in MANY) + "NA\tbug\n"
    assert read(write("a.tsv", content)) == [*MANY, ("NA", "bug")]


def test_plain_text_is_not_cut_at_its_commas(write):
    lines = [f"{text[:-1]}, {['thanks', 'please'][number % 2]}" for number, (text, _) in enumerate(MANY)]
    assert texts(write("a.txt", "\n".join(lines))) == lines


def test_joined_files_repeat_their_header_behind_a_byte_order_mark(write):
    assert read(write("a.csv", separated(ROWS).encode("utf-8-sig") * 2)) == ROWS * 2


def test_only_sheets_that_could_hold_texts_are_rivals(tmp_path):
    lists = [["Category"], *([f"kind {number}"] for number in range(50))]
    assert read(workbook(tmp_path / "a.xlsx", Lists=lists, Lamps=[["Anliegen", "Urteil"], *MANY])) == MANY


def test_a_note_beside_one_column_changes_nothing(tmp_path):
    rows = [["text"], [MANY[0][0], "check"], *([text] for text, _ in MANY[1:])]
    assert texts(workbook(tmp_path / "a.xlsx", Lamps=rows)) == [text for text, _ in MANY]
