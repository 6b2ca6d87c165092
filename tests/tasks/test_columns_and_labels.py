"""The text never gives the label away, and the labels are those that the file means."""

import json

import numpy as np
import pandas
import polars
import pytest

from flagprompt import PVP, ClozeClassifier, FlagpromptError, Task, TaskOptions, load_run, read_labelled, zero_shot
from table_files import separated

TEXTS = [
    f"the {thing} came in a {state} box" for thing in ("cat", "dog", "food", "film") for state in ("wet", "dry", "bad")
]


def read(write, header, rows, **options):
    return read_labelled(write("a.csv", separated(rows, header)), options=TaskOptions(**options))


def labels(write, cells, **options):
    cells = list(cells)
    task, rows = read(write, ("text", "label"), [(f"text number {n}", cell) for n, cell in enumerate(cells)], **options)
    return task, [row.label for row in rows]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("label_title", lambda n: f"Kind of thing {n % 2}"),
        ("subject", lambda n: ["Money matters", "Broken things"][n % 2]),
        ("resolution_summary", lambda n: f"Sent to team {n % 2} on day {n}"),
        ("question", lambda n: "What came in the box today?"),
        ("category_description", lambda n: f"All that concerns team {n % 2}"),
    ],
)
@pytest.mark.parametrize("body", ["text", "answer"])
def test_a_column_that_is_not_the_rows_own_text_is_left_out(write, name, cell, body):
    _, rows = read(write, (name, body, "label"), [(cell(n), text, n % 2) for n, text in enumerate(TEXTS)])
    assert [row.fields["text"] for row in rows] == TEXTS


@pytest.mark.parametrize("name", ["account_type", "type", "product_category"])
def test_a_vague_name_does_not_settle_the_label(write, name):
    with pytest.raises(FlagpromptError, match=f"any of '{name}', 'desk'.*--label-column"):
        read(write, (name, "text", "desk"), [("ab"[n % 2], text, "xyz"[n % 3]) for n, text in enumerate(TEXTS)])


@pytest.mark.parametrize(
    "cells", [["-", "+"], ["-1", "-0.5", "0", "0.5"], ["1", "1,5", "2", "2,5", "5"], ["N/A", "?", "C#", "F#", "[gone]"]]
)
def test_each_of_these_is_a_class(write, cells):
    task, found = labels(write, cells * 2)
    assert (task.kind, sorted(task.labels), found) == ("single-label", sorted(cells), cells * 2)


@pytest.mark.parametrize(
    "spell", ["#".join, lambda names: str(tuple(names)), lambda names: json.dumps({"choices": names})]
)
def test_annotation_tools_join_labels(write, spell):
    assert labels(write, ["wet", "late", spell(["late", "wet"])])[1] == [("wet",), ("late",), ("late", "wet")]


@pytest.mark.parametrize(
    "cells",
    [["a|b", "c|d", "a|c", "a"], ["wet, late", "wet, torn", "dry, torn"], ["1", "3", "1,3"], ["UI", "UX", "UI/UX"]],
)
def test_labels_that_might_be_joined_need_the_flag(write, cells):
    with pytest.raises(FlagpromptError, match="could be one label or several; give --multi-label or --no-multi-label"):
        labels(write, cells)
    assert labels(write, cells, multi_label=False)[1] == cells
    assert max(map(len, labels(write, cells, multi_label=True)[1])) == 2


def lines(write, cells):
    return write("a.jsonl", "\n".join(json.dumps({"text": "some text", "label": cell}) for cell in cells))


def test_vectors_of_zeros_and_ones(write):
    path, expected = lines(write, [[1, 0, 0], [0, 1, 1], [0, 0, 0], None]), [(0,), (1, 2), (), None]
    task, rows = read_labelled(path)
    assert (task.labels, task.allow_empty, [row.label for row in rows]) == ((0, 1, 2), True, expected)
    assert [row.label for row in task.read(path)] == expected
    assert labels(write, ["[1, 0, 0]", "[0 1 1]", "[0, 0, 0]", ""])[1] == expected


def test_lists_of_one_label_can_be_single_labels(write):
    task, rows = read_labelled(lines(write, [["wet"], ["late"], []]), options=TaskOptions(multi_label=False))
    assert (task.kind, [row.label for row in rows]) == ("single-label", ["wet", "late", None])


def test_spaces_and_underscores_merge(write):
    task, found = labels(write, ["Torn Box", "Torn Box", "torn_box", "wet"])
    assert found == ["Torn Box"] * 3 + ["wet"]
    assert task.read(write("b.csv", "text,label\nmore,TORN_BOX\n"))[0].label == "Torn Box"


@pytest.mark.parametrize("typo", ["delivrey", "delivry", "deliverry", "delivary", "deliveryy"])
def test_a_rare_label_one_edit_from_a_common_one_is_an_error(write, typo):
    cells = ["delivery"] * 8 + ["billing"] * 8 + [typo]
    with pytest.raises(FlagpromptError, match=f"'{typo}' .* typo for 'delivery' .*--describe"):
        labels(write, cells)
    assert len(labels(write, cells, describe=f"{typo}=another thing")[0].labels) == 3


@pytest.mark.parametrize(
    ("common", "rare"),
    [("Category A", "Category B"), ("severity 1", "severity 2"), ("stage III", "stage II"), ("cars", "cats")],
)
def test_these_are_no_typos(write, common, rare):
    assert len(labels(write, [common] * 9 + [rare])[0].labels) == 2


Y = ["ab"[number % 2] for number in range(len(TEXTS))]


@pytest.fixture
def given(monkeypatch):
    """What a classifier would train on."""

    def stop(task, rows, **_):
        raise StopIteration(task, rows)

    def fit(X, y=None):
        with pytest.raises(StopIteration) as stopped:
            ClozeClassifier().fit(X, y)
        task, rows = stopped.value.args
        return task.labels, [row.fields["text"] for row in rows], [row.label for row in rows]

    monkeypatch.setattr("flagprompt.methods.fit", stop)
    return fit


FRAME = pandas.DataFrame({"text": TEXTS, "label": Y})


@pytest.mark.parametrize(
    "data",
    [
        (FRAME.text.values, FRAME.label.values),
        (FRAME.text.array, pandas.Categorical(Y)),
        (polars.DataFrame({"text": TEXTS, "label": Y}),),
        (polars.DataFrame({"text": TEXTS}), polars.Series(Y)),
        (polars.Series(TEXTS), polars.Series(Y).cast(polars.Categorical)),
    ],
)
def test_the_arrays_of_pandas_and_polars(given, data):
    assert given(*data) == (("a", "b"), TEXTS, Y)


def test_nullable_integers_and_unique_labels(given, tiny_defaults):
    cells = [1, 2] * 5 + [None] * 2
    assert given(TEXTS, pandas.array(cells, dtype="Int64")) == ((1, 2), TEXTS, cells)
    names = pandas.Series(["cat", "food", "cat"]).unique()
    assert ClozeClassifier(fast=True).fit_labels(names).classes_.tolist() == ["cat", "food"]


def test_the_column_passed_as_y_is_never_text(given):
    frame = pandas.DataFrame({"title": [f"Kind number {n % 9}" for n in range(12)], "body": TEXTS})
    assert given(frame, frame["title"])[1] == given(frame, frame["title"].tolist())[1] == TEXTS


def test_y_keeps_the_classes_that_scorers_count(given):
    assert given(TEXTS, ["torn box", "torn_box"] * 6)[0] == ("torn box", "torn_box")


def test_tuples_and_frames_of_zeros_and_ones(given):
    vectors, expected = [(1, 0), (0, 1), (1, 1)] * 4, [(0,), (1,), (0, 1)] * 4
    assert given(TEXTS, vectors)[2] == expected
    frame = pandas.DataFrame([*vectors[:-1], (np.nan, np.nan)], columns=["wet", "late"])
    assert given(TEXTS, frame)[::2] == (("wet", "late"), [*([("wet",), ("late",), ("wet", "late")] * 4)[:-1], None])


def test_a_programs_values_are_checked_as_a_task_files_are(tiny, tmp_path):
    with pytest.raises(FlagpromptError, match=r"score: .*'Mean'.*mean"):
        PVP("{text} {mask}", score="Mean")
    with pytest.raises(FlagpromptError, match=r"kind: .*'multilabel'"):
        Task(name="own", fields=("text",), labels=("a", "b"), kind="multilabel")
    pvp = PVP("{text} It was {mask}.", {True: "great", False: "terrible"})
    task = Task(name="own", fields=["text"], labels=np.array([False, True]), pvps=[pvp])
    zero_shot(task, tiny("bert")).save(tmp_path / "run")
    assert load_run(tmp_path / "run").task == task


def test_notes_on_a_few_rows_are_not_the_text(write):
    rows = [(text, n % 2, "Ask the desk about this one" * (n == 3)) for n, text in enumerate(TEXTS)]
    assert [row.fields["text"] for row in read(write, ("Inquiry", "label", "Comments"), rows)[1]] == TEXTS


@pytest.mark.parametrize("name", ["id", "Ticket ID"])
def test_a_lone_column_of_ids_is_not_the_text(write, name):
    task = Task(name="boxes", fields=("text",), labels=("wet", "dry"))
    with pytest.raises(FlagpromptError, match=f"no column 'text'; the file has '{name}'"):
        task.read(write("ids.csv", f"{name}\n101\n102\n103\n"))
    assert len(task.read(write("texts.csv", "\n".join([name, *TEXTS])))) == len(TEXTS)


def test_rival_names_are_an_error(write):
    rows = [(text, f"Passed on to desk {n}", n % 2, n % 3) for n, text in enumerate(TEXTS)]
    with pytest.raises(FlagpromptError, match="any of 'Comments', 'Ticket description'"):
        read(write, ("Ticket description", "Comments", "label", "other"), rows)
    with pytest.raises(FlagpromptError, match="any of 'agent_comment', 'Details'"):
        read(write, ("Details", "agent_comment", "label", "other"), rows)
    with pytest.raises(FlagpromptError, match="any of 'shipping_label', 'category'"):
        read(write, ("text", "note", "shipping_label", "category"), rows)


@pytest.mark.parametrize("data", [(FRAME.to_dict(),), (set(TEXTS), Y), ([text.encode() for text in TEXTS], Y)])
def test_what_has_no_order_or_is_not_text_is_refused(no_weights, data):
    with pytest.raises(FlagpromptError, match="expected"):
        ClozeClassifier().fit(*data)
