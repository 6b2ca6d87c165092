"""Task files, the built-in tasks and their metrics."""

import json

import pytest

from flagprompt import Example, FlagpromptError, builtin_tasks, load_task, sample_shots
from flagprompt.tasks import compute_metrics
from samples import OFFICIAL, reviews, sentiment

OWN = """
fields = ["text"]
labels = ["spam", "ham"]
[[pvps]]
pattern = "{text} It is {mask}."
verbalizer = { spam = "junk", ham = ["fine", "real"] }
"""


def official(write, name):
    suffix, content = OFFICIAL[name]
    return load_task(name).read(write(f"rows.{suffix}", content))


def test_every_builtin_task_has_two_pvps_and_a_sample():
    assert builtin_tasks() == sorted(OFFICIAL)
    assert all(len(load_task(name).pvps) >= 2 for name in builtin_tasks())
    assert [load_task(name).is_pair for name in ("SST-2", "qqp", "WiC", "AX-b")] == [False, True, True, True]


def test_a_task_file_can_add_only_pvps(write):
    task = load_task(write("mine.toml", 'extends = "wsc"\n[[pvps]]\npattern = "{text} {pronoun} is {mask}."'))
    assert (task.name, task.reader) == ("mine", "wsc")
    assert task.pvps[0].pattern == "{text} {pronoun} is {mask}."
    assert task.pvps[1:] == load_task("wsc").pvps


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{mask}", "x", "exactly one {mask}, and has 0"),
        ("{mask}", "{mask} {mask}", "exactly one {mask}, and has 2"),
        ("{text}", "{txet}", "unknown field 'txet'"),
        ("{text}", "{text.__class__}", "unknown field"),
        ("{text}", "{text|upper}", "unknown filter 'upper'"),
        ("{text}", "{text} {", "unmatched"),
        ("{text}", "", "uses no field"),
        ('spam = "junk", ', "", "no words for the label 'spam'"),
        ('"junk"', '" "', "no words for the label 'spam'"),
        ("spam =", "spma =", "unknown label 'spma'"),
        ("labels", "lables", "lables"),
        ('["text"]', '"text"', "fields"),
        ('["text"]', '["text", "label"]', "can't also be a field"),
        ('"ham"]', '"ham", "Spam "]', "labels must differ"),
        ("fields", 'metrics = ["pearson"]\nfields', "unknown metric"),
        ("fields", 'reader = "os.system"\nfields', "unknown reader"),
        ("fields", 'extends = "nothing"\nfields', "unknown task"),
        ("fields", 'kind = "choice"\nfields', "goes together with choices"),
        ("fields", 'kind = "regression"\nfields', "needs range"),
        ("[[pvps]]", "[[pvps]", "line 4"),
    ],
)
def test_a_faulty_task_file_is_named_with_its_fault(write, old, new, message):
    with pytest.raises(FlagpromptError, match=r"mine\.toml") as error:
        load_task(write("mine.toml", OWN.replace(old, new)))
    assert message in str(error.value)


def test_an_unknown_task_suggests_a_known_one():
    with pytest.raises(FlagpromptError, match="did you mean 'boolq'"):
        load_task("bolq")


def test_a_users_choice_task_reads_columns_or_a_list(write):
    head = 'kind = "choice"\nfields = ["q"]\n'
    columns = load_task(write("a.toml", head + 'choices = ["a", "b", "c"]\nlabels = ["A", "B", "C"]'))
    [row] = columns.read(write("a.csv", "q,a,b,c,label\nWhy?,rain,sun,,b\n"))
    assert ([tuple(choice) for choice in row.choices], row.label) == ([("rain", "A"), ("sun", "B")], "B")
    listed = load_task(write("b.toml", head + 'choices = ["options"]'))
    [row] = listed.read(write("b.jsonl", '{"q": "Why?", "options": ["x", "y", "z"], "label": ["z", "X"]}'))
    assert listed.target(row) == (1, 0, 1)
    with pytest.raises(FlagpromptError, match=r"line 2: unknown label 'C'"):
        columns.read(write("a.csv", "q,a,b,c,label\nWhy?,rain,sun,,c\n"))


def test_copa_gets_its_connective(write):
    cause, effect = official(write, "copa")
    assert (cause.fields["lead_in"], effect.fields["lead_in"]) == ("I got wet because", "It rained, so")
    assert [choice.text for choice in cause.choices] == ["it rained", "I slept"]


def test_record_spans_include_their_last_letter(write):
    first, second = official(write, "record")
    assert [choice.text for choice in first.choices] == ["Ada", "Bo Li", "Rome"]
    assert (first.fields["before"], first.fields["after"]) == ("Then ", "'s train left.")
    assert load_task("record").target(second) == (0, 1, 1)


def test_multirc_gives_a_row_for_each_answer(write):
    right, wrong = official(write, "multirc")
    assert (right.label, wrong.label, wrong.id) == (1, 0, {"passage": 3, "question": 9, "answer": 1})
    assert right.group == wrong.group


def test_wsc_finds_spans_that_disagree_with_their_indices(write):
    text = "Ada gave it to Bo since the cup was his , and it pleased him."
    target = {"span1_text": "The Cup", "span1_index": 5, "span2_text": "it", "span2_index": 11}
    row = json.dumps({"text": text, "target": target})
    [example] = load_task("wsc").read(write("wsc.jsonl", row))
    assert example.fields["text"] == text.replace("and it", "and *it*")
    assert [tuple(choice) for choice in example.choices] == [("the cup", True), ("Ada", False), ("Bo", False)]


def test_agnews_reads_its_original_layout(write):
    rows = official(write, "agnews")
    assert [(row.fields["text"], row.label) for row in rows] == [
        ("Cup final The home side won.", "Sports"),
        ("New chip It is small, and fast.", "Technology"),
    ]


def test_a_row_in_another_format_is_named(write):
    with pytest.raises(FlagpromptError, match="line 1: the row has no 'entities'"):
        load_task("record").read(write("rows.jsonl", '{"passage": {"text": "x"}, "qas": []}'))


def measure(task_name, truth, predicted, groups=None):
    task = load_task(task_name)
    rows = [Example({}, label, group=group) for label, group in zip(truth, groups or [None] * len(truth), strict=True)]
    return compute_metrics(task, predicted, rows)


def test_metrics_against_values_worked_out_on_paper():
    assert measure("mrpc", "11100", "10010") == pytest.approx({"accuracy": 2 / 5, "f1": 2 / 5})
    assert measure("cola", "11100", "11000") == pytest.approx({"mcc": 4 / 6})
    e, c, n = load_task("cb").labels
    assert measure("cb", [e, e, c, n], [e, c, c, c]) == pytest.approx({"accuracy": 1 / 2, "f1": (2 / 3 + 1 / 2) / 3})
    assert measure("stsb", [0, 1, 2], [0, 1, 5]) == pytest.approx({"pearson": 5 / 28**0.5, "spearman": 1})
    assert measure("multirc", [1, 0, 1, 1], [1, 0, 1, 0], "aabb") == pytest.approx({"f1a": 4 / 5, "em": 1 / 2})
    no, yes = load_task("axg").labels
    assert measure("axg", [no] * 4, [yes, yes, no, yes]) == {"accuracy": 1 / 4, "gender_parity": 1 / 2}
    answers = [("The U.S.", "America"), ("Bo Li",)]
    assert measure("record", answers, ["US", "Li"]) == pytest.approx({"f1": (1 + 2 / 3) / 2, "em": 1 / 2})


def test_shots_are_stratified_and_seeded():
    rows = reviews(40)
    first, again, other = (sample_shots(sentiment(), rows, 3, seed) for seed in (0, 0, 1))
    assert sorted(row.label for row in first) == ["negative"] * 3 + ["positive"] * 3
    assert first == again != other


@pytest.mark.parametrize(
    ("path", "rows", "is_labelled"),
    [
        ("glue/MRPC/dev.tsv", 408, True),
        ("glue/QQP/dev.tsv", 2000, True),
        ("glue/QQP/train.tsv", 599, True),
        ("glue/CoLA/dev.tsv", 1043, True),
        ("glue/CoLA/test.tsv", 50, False),
        ("glue/MNLI/dev_matched.tsv", 150, True),
        ("glue/MNLI/dev_mismatched.tsv", 1, True),
        ("glue/MNLI/test_matched.tsv", 1, False),
        ("glue/STS-B/dev.tsv", 1500, True),
        ("glue/QNLI/dev.tsv", 2000, True),
        ("glue/RTE/dev.tsv", 277, True),
        ("superglue/MultiRC/val.jsonl", 4848, True),
        ("superglue/ReCoRD/dev32.jsonl", 32, True),
        ("superglue/WSC/unlabeled.jsonl", 554, False),
        ("superglue/AX-g/AX-g.jsonl", 356, True),
        ("clue/cluewsc/dev.json", 159, True),
        ("clue/tnews/dev.json", 240, True),
    ],
)
def test_real_files_give_every_row(data, path, rows, is_labelled):
    examples = load_task(path.split("/")[1]).read(data / path)
    assert [example.label is not None for example in examples] == [is_labelled] * rows


@pytest.mark.parametrize("path", ["MRPC/dev.tsv", "STS-B/dev.tsv", "QNLI/dev.tsv", "RTE/train.tsv"])
def test_real_bare_quotes_are_unchanged(data, path):
    lines = (data / "glue" / path).read_text(encoding="utf-8").split("\n")[1:]
    for example, line in zip(load_task(path.split("/")[0]).read(data / "glue" / path), lines, strict=False):
        assert set(example.fields.values()) <= set(line.split("\t"))
