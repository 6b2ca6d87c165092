"""Past a limit, a file is refused under a cap on memory and processor time. Just below it, it is read."""

import json
import subprocess
import sys
import zipfile

import pytest
import xlsxwriter

from flagprompt import ClozeModel, Example, FlagpromptError, collate_strategy, read_labelled
from flagprompt.cloze.tokenization.vocabularies import TransformersVocabulary
from flagprompt.utils import limits
from samples import TASK, TICKETS, choice_task, sentiment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

CAPPED = """
import resource, flagprompt.cli
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
flagprompt.cli.main()
"""
ROWS = "text,label\nfine,positive\nawful,negative\n"


def far_cell(path, *others):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        for cell in ("XFD1048576", *others):
            sheet.write(cell, "text")


def huge_when_unpacked(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("xl/sharedStrings.xml", "")
        archive.filelist[0].file_size = limits.WORKBOOK.most + 1


def endless_line(path):
    with path.open("w") as file:
        file.write(ROWS)
        file.writelines(["word " * 10**6] * 8)


TOO_MUCH = {
    "line.csv": (endless_line, "line 4 has more than 32,000,000 characters"),
    "quote.csv": (lambda: ROWS + '"' + ("word " * 200 + "\n") * 33_000, "the cell on line 4 has more than 32,000,000"),
    "object.json": (lambda: '{"text": "' + "word " * 7 * 10**6, "a value has more than 32,000,000"),
    "columns.csv": (lambda: ("text" + ",a" * 10**5 + "\n") * 3, "more than 20,000 columns"),
    "columns.jsonl": (lambda: "".join(f'{{"{number}": 1}}\n' for number in range(10**5)), "more than 20,000 columns"),
    "deep.json": (lambda: '{"text": ' + "[" * 10**6, "more than 100 levels"),
    "nested.json": (lambda: '{"text": "a", "b": ' + "[" * 150 + "]" * 150 + "}", "more than 100 levels"),
    "digits.json": (lambda: '{"text": ' + "1" * 10**4 + "}", "thousands of digits"),
    "far.xlsx": (lambda path: far_cell(path, "A1"), "more than 100,000,000 cells"),
    "lone.xlsx": (far_cell, "more than 100,000,000 cells"),
    "packed.xlsx": (huge_when_unpacked, "more than 2,000,000,000 bytes"),
    "labels.csv": (lambda: ROWS + "".join(f"a,label {number}\n" for number in range(10**4)), "than 10,000 labels"),
    "label.csv": (lambda: ROWS + "a," + "x" * 10**7, "a label has more than 10,000 characters"),
    "large.toml": (lambda: TASK + "#" * 10**7, "more than 4,000,000 characters"),
    "deep.toml": (lambda: "a = " + "[" * 10**6, "more than 100 levels"),
    "dotted.toml": (lambda: "a." * 10**6 + "a = 1", "more than 100 levels"),
    "digits.toml": (lambda: "a = " + "1" * 10**4, "4300 digits"),
    "pattern.toml": (lambda: TASK.replace("It", "It " * 10**5), "a pattern has more than 100,000 characters"),
    "phrase.toml": (lambda: TASK.replace("great", "great " * 10**4), "verbalizer has more than 10,000 characters"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_too_much_is_refused(tmp_path, name):
    (make, message), path = TOO_MUCH[name], tmp_path / name
    if make.__code__.co_argcount:
        make(path)
    else:
        path.write_text(make())
    given = ["--task", path, "--train", TICKETS / "train.csv"] if path.suffix == ".toml" else ["--train", path]
    words = [sys.executable, "-c", CAPPED, "train", *given, "--out", tmp_path / "run"]
    result = subprocess.run(words, capture_output=True, text=True, timeout=300)
    path.unlink()
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr[-2000:]
    assert result.stderr.startswith(f"error: {path}")
    assert message in result.stderr


@pytest.mark.parametrize(("choices", "message"), [([*range(10_001)], "10,000 choices"), (["x" * 10_001], "a choice")])
def test_too_many_choices_are_refused(write, choices, message):
    with pytest.raises(FlagpromptError, match=f"line 1: .*{message}"):
        choice_task().read(write("rows.jsonl", json.dumps({"text": "a", "options": choices})))


def test_the_most_labels_and_columns_are_read(write):
    labels = ROWS + "".join(f"a text,label {number}\n" for number in range(limits.LABELS.most - 2))
    assert len(read_labelled(write("labels.csv", labels))[0].labels) == limits.LABELS.most
    wide = "".join(line + ",1" * (limits.COLUMNS.most - 2) + "\n" for line in ROWS.splitlines())
    assert [row.label for row in sentiment().read(write("wide.csv", wide))] == ["positive", "negative"]


def test_json_on_one_line_may_be_longer_than_a_row(write, monkeypatch):
    monkeypatch.setattr(limits, "ROW", limits.ROW._replace(most=10**5))
    assert len(sentiment().read(write("rows.json", json.dumps([{"text": "word " * 99}] * 2000)))) == 2000


@pytest.fixture
def tokenized(monkeypatch):
    lengths, encode = [], TransformersVocabulary.encode
    monkeypatch.setattr(
        TransformersVocabulary, "encode", lambda self, texts: lengths.extend(map(len, texts)) or encode(self, texts)
    )
    return lengths


@pytest.mark.slow
def test_a_10_mb_cell_is_not_tokenized_whole_by_any_command(cli, write, tiny_defaults, tokenized, tmp_path):
    rows = write("rows.csv", ROWS + "good " * 2_000_000 + ",positive\nbad,negative\n")
    cli("train", "--train", rows, "--out", tmp_path / "run")
    assert "1 of 4 rows had to be cut" in cli("predict", "--run", tmp_path / "run", "--data", rows).err
    assert 1000 < max(tokenized) < 200_000  # the windows of 8,192 tokens


def test_a_10_mb_field_that_may_not_be_cut_is_not_tokenized(tiny, tokenized):
    strategy = collate_strategy(sentiment("{text|keep} {mask}"), ClozeModel.from_pretrained(tiny("bert")).tokenizer)
    with pytest.raises(FlagpromptError, match="may not be cut"):
        strategy([Example({"text": "good " * 2_000_000})])
    assert max(tokenized) < 100_000
