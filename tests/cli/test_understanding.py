"""`explain` on each kind of run, and what `train`, `evaluate` and `predict` add to understand one."""

import csv
import json
import os
import random
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import pytest
from predictors.test_export import run_with_only_its_requirements

from flagprompt import ClozeClassifier, Example, Task, export_onnx, fit, from_labels, load_run, read_labelled, zero_shot
from flagprompt.cli.printing import explanation_text
from flagprompt.predictors.explaining.page import page
from flagprompt.tasks.data.infer_task import new_task
from samples import TOPICS, as_csv, choice_rows, choice_task, reviews, sentiment, topical, two_patterns

pytestmark = pytest.mark.usefixtures("tiny_defaults")
NAMES, TASK = list(TOPICS), new_task(list(TOPICS))


def table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """An auto run of two models, beside its rows."""
    folder = tmp_path_factory.mktemp("private")
    (folder / "rows.csv").write_text(as_csv(topical(24)))
    task, rows = read_labelled(folder / "rows.csv")
    fit(task, rows, model=tiny("roberta"), embedding_model=tiny("distilbert"), save_dir=folder / "run")
    return folder / "run"


def test_a_training_row_is_nearest_to_itself_and_the_run_holds_no_text(run, cli):
    lines = cli("explain", "--run", run, "--data", run.parent / "rows.csv", "--rows", 3, "--json").out.splitlines()
    assert len(lines) == 3
    for number, (line, row) in enumerate(zip(map(json.loads, lines), topical(24), strict=False), 2):
        nearest, *others = line["neighbours"]
        assert nearest == {
            "place": f"rows.csv, line {number}",
            "label": row.label,
            "similarity": pytest.approx(1, 0.01),
        }
        assert [each["similarity"] < nearest["similarity"] for each in others] == [True, True]
        assert [each["pattern"] is None for each in line["opinions"][-2:]] == [False, True]
        assert line["label"] == line["opinions"][-1]["label"] == row.label != line["runner_up"]
    stored = b"".join(path.read_bytes() for path in run.iterdir() if path.is_file())
    assert not any(text.encode() in stored for text in [run.parent.name, *(row.fields["text"] for row in topical(24))])


def test_the_top_word_is_the_one_whose_deletion_does_most(run):
    predictor, text = load_run(run), topical(1, seed=3)[0].fields["text"]
    [explanation] = predictor.explain([text])
    words, label = text.split(), explanation.prediction.label
    shortened = predictor.predict([" ".join(words[:index] + words[index + 1 :]) for index in range(len(words))])
    assert (
        explanation.words[0].text == min(zip((each.probabilities[label] for each in shortened), words, strict=True))[1]
    )


def test_an_ensembles_opinions_are_its_members_predictions(tiny):
    predictor, [row] = zero_shot(two_patterns(), tiny("roberta")), reviews(1)
    [explanation] = predictor.explain([row])
    own = [part.predict([row])[0] for part in predictor.parts]
    assert [each[2:4] for each in explanation.opinions] == [(each.label, each.confidence) for each in own]
    assert len({explanation.name_of(each) for each in explanation.opinions}) == 2


def of_each_kind(kind, tiny):
    rows = topical(18)
    match kind:
        case "by names":
            return from_labels(TASK), rows
        case "finetune" | "supervised":
            return fit(sentiment(), reviews(4), method=kind, model=tiny("roberta"), steps=1), reviews(2)
        case "choice":
            return fit(choice_task(), choice_rows()), choice_rows()
        case "pair":
            task = new_task(NAMES, is_pair=True)
            rows = [Example({"first": row.fields["text"], "second": "the film"}, row.label) for row in rows]
        case "multi-label":
            task, rows = new_task(NAMES, is_multi=True), [replace(row, label=(row.label,)) for row in rows]
        case "regression":
            task = Task(name="t", fields=("text",), kind="regression", range=(0, 2))
            rows = [replace(row, label=float(NAMES.index(row.label))) for row in rows]
        case "long":
            task, rows = TASK, [replace(row, fields={"text": f"{row.fields['text']}. " * 30}) for row in rows[:6]]
    return fit(task, rows, fast=True), rows


@pytest.mark.parametrize(
    "kind",
    [
        *("finetune", "choice", "multi-label", "regression"),
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("by names", "supervised", "pair", "long")),
    ],
)
def test_any_run_is_explained(tiny, tmp_path, kind):
    predictor, rows = of_each_kind(kind, tiny)
    predictor.save(tmp_path / "run")
    explanations = load_run(tmp_path / "run").explain(rows[:2])
    for each, expected in zip(explanations, predictor.predict(rows[:2]), strict=True):
        assert each.prediction.probabilities == pytest.approx(expected.probabilities, abs=0.01)
    assert any(each.words for each in explanations)
    assert {each.model for each in explanations[0].opinions} == {part.model.source.name for part in predictor.parts}
    assert "".join(page("title", explanations)).count("<article>") == 2
    for each in explanations:
        assert all(each.example.fields[word.field][word.start : word.end] == word.text for word in each.words)
        assert json.loads(json.dumps(each.as_json()))["opinions"]
        assert ("nearest:" in explanation_text(each)) == (kind in ("pair", "multi-label", "regression", "long"))
        if len(each.opinions) == 1:
            assert each.opinions[0].label == pytest.approx(each.prediction.label, abs=0.01)
            assert each.opinions[0].probability == pytest.approx(each.prediction.confidence, abs=0.01)


@pytest.mark.slow
def test_an_export_is_explained_without_torch(run, tmp_path):
    export_onnx(fit(*read_labelled(run.parent / "rows.csv"), fast=True), tmp_path / "onnx")
    explain = ["explain", "--data", run.parent / "rows.csv", "--rows", 1]
    [line] = run_with_only_its_requirements(
        tmp_path / "onnx", [*explain, "--json"], [*explain, "--out", tmp_path / "x.html"]
    )
    assert json.loads(line)["neighbours"][0]["place"] == "rows.csv, line 2"
    assert "<mark" in (tmp_path / "x.html").read_text()


MARKUP = [
    "<script>document.title = 'changed'</script> cat",
    '<img src=x onerror="document.body.remove()"> </p></article><h1>rain &amp; <!-- film',
    "{{ 7 * 7 }} {% endfor %} <mask> \"good\" 'food'\nsecond  line 退款",
    "",
]


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts, self.is_in_text = set(), [], False
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if ("class", "text") in attrs:
            self.texts, self.is_in_text = [*self.texts, ""], True

    def handle_endtag(self, tag):
        self.is_in_text &= tag != "p"

    def handle_data(self, data):
        if self.is_in_text:
            self.texts[-1] += data


@pytest.mark.parametrize("reader", ["parser", pytest.param("chromium", marks=pytest.mark.slow)])
def test_markup_in_texts_labels_and_names_stays_text_in_the_page(tiny, cli, tmp_path, reader):
    labels = dict(zip(NAMES, ["<b>bold", '"><i x="', "<u>"], strict=True))
    train = [("text", "label"), *((row.fields["text"], labels[row.label]) for row in topical(12))]
    train, data = table(tmp_path / "<s>.csv", train), table(tmp_path / "<em>.csv", enumerate(["text", *MARKUP]))
    cli("train", "--train", train, "--embedding-model", tiny("distilbert"), "--out", tmp_path / "run")
    cli("explain", "--run", tmp_path / "run", "--data", data, "--out", out := tmp_path / "why.html")
    markup = out.read_text("utf-8")
    if reader == "chromium":
        if (browser := shutil.which("chromium")) is None:
            pytest.skip("Chromium is not installed")
        flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
        flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
        words = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
        markup = subprocess.run([*words, out.as_uri()], capture_output=True, check=True, timeout=200).stdout.decode()
    shown = Page(markup)
    assert shown.texts == MARKUP
    assert "mark" in shown.tags
    assert shown.tags.isdisjoint({"script", "img", "link", "a", "b", "i", "u", "s", "em", "mask"})


def test_explain_prints_no_control_characters_and_refuses_other_formats(run, cli, write):
    data = write("rows.csv", "text\nthe \x1b[2J cat\n")
    printed = cli("explain", "--run", run, "--data", data).out
    assert "\\x1b[2J cat" in printed
    assert all(f"\n  {title}: " in printed for title in ("predicted", "runner-up", "words", "models", "nearest"))
    assert ".html, .jsonl" in cli("explain", "--run", run, "--data", data, "--out", "x.csv", fails=True).err


def test_the_classifier_explains():
    rows = topical(9)
    classifier = ClozeClassifier(fast=True).fit([row.fields["text"] for row in rows], [row.label for row in rows])
    [explanation] = classifier.explain([rows[4].fields["text"]])
    assert explanation.neighbours[0].place == "X, row 4"


def test_examples_are_known_by_their_index_and_a_files_name_may_be_any_bytes():
    rows = topical(9)
    rows[2] = replace(rows[2], place=os.fsdecode(b"caf\xe9.csv, line 2"))
    predictor = fit(TASK, rows, fast=True, sample_weight=[0] + [1] * 8)
    places = [each.neighbours[0].place for each in predictor.explain([rows[2], rows[4]])]
    assert places == ["caf?.csv, line 2", "the data, row 4"]


def test_a_label_that_the_run_lacks_is_a_miss_in_evaluating_and_an_error_in_training(run, cli, write, tmp_path):
    path, predictor = write("new.csv", as_csv(topical(3)) + "the cat,toy\n"), load_run(run)
    rows = predictor.task.read(path, keep_unseen=True)
    predictions = predictor.predict(rows)
    assert [each.prediction for each in predictor.explain(rows)][-1].label == predictions[-1].label
    assert predictor.evaluate(rows, predictions=predictions).unseen_labels == {"toy": 1}
    train = ("train", "--train", run.parent / "rows.csv", "--dev", path, "--out", tmp_path / "run")
    assert "new.csv, line 5: unknown label 'toy'" in cli(*train, fails=True).err


def test_train_lists_the_rows_that_were_mislabelled(tiny, cli, tmp_path):
    rows = topical(90)
    for index in (7, 50):
        rows[index] = replace(rows[index], label=NAMES[NAMES.index(rows[index].label) - 1])
    (path := tmp_path / "rows.csv").write_text(as_csv(rows))
    printed = cli("train", "--train", path, "--embedding-model", tiny("distilbert"), "--out", tmp_path / "run").out
    suspects = load_run(tmp_path / "run").training["mislabelled"]
    assert {each["place"]: each["predicted"] for each in suspects} == {
        f"rows.csv, line {index + 2}": topical(90)[index].label for index in (7, 50)
    }
    assert f"rows.csv, line 9: {rows[7].label}, predicted " in printed
    assert f"\n    {rows[7].fields['text']}\n" in printed
    assert "the second half of the rows improved the accuracy by" in printed


def test_more_labels_help_until_the_task_is_learnt(tiny):
    def curve(task, rows):
        return fit(task, rows, embedding_model=tiny("distilbert")).training.get("learning_curve")

    # Each pair of words has an arbitrary label, which only the other row with that pair can tell.
    generator, words = random.Random(0), sorted({word for text in TOPICS.values() for word in text})
    pairs = [(f"{first} {second}", generator.choice(NAMES)) for first, second in combinations(words, 2)]
    scarce = [Example({"text": f"{text} " * 3 + ending}, label) for text, label in pairs for ending in ".,"]
    assert curve(TASK, scarce)["is_rising"] is True
    assert curve(TASK, topical(300))["is_rising"] is False
    assert curve(TASK, topical(12))["is_rising"] is None
    assert curve(TASK, topical(6)) is None


def test_evaluate_puts_ratings_in_proportion(tiny, cli, tmp_path):
    rated = [(row.fields["text"], NAMES.index(row.label) * 2 + 1) for row in topical(24)]
    train = table(tmp_path / "train.csv", [("text", "label"), *rated])
    test = table(tmp_path / "test.csv", [("text", "label"), *((text, 5) for text, _ in rated[:9]), (rated[9][0], 4)])
    cli("train", "--train", train, "--embedding-model", tiny("distilbert"), "--out", tmp_path / "run")
    evaluate = ("evaluate", "--run", tmp_path / "run", "--data", test)

    plain = cli(*evaluate)
    assert "accuracy: 0.3000\nmacro_f1: 0." in plain.out
    assert "95% interval of accuracy: 0.1078 to 0.6032\nalways saying 5: accuracy 0.9000" in plain.out
    assert "doesn't have: 4 (1 row)" in plain.out
    assert "below that of always giving the commonest label" in plain.err
    assert "absolute" not in plain.out
    assert "--ordered gives" in plain.err
    ordered = json.loads(cli(*evaluate, "--ordered", "--json").out)
    assert ordered["mean_absolute_error"] == pytest.approx((3 * 4 + 3 * 2 + abs(rated[9][1] - 4)) / 10)
    assert ordered["unseen_labels"] == {"4": 1}


def test_a_table_can_have_each_labels_probability_and_reads_back(run, cli, tmp_path):
    rows = [("text", "verdict"), *((row.fields["text"], row.label) for row in topical(6) * 3), ("", "pet")]
    predict = ("predict", "--run", run, "--data", table(tmp_path / "rows.csv", rows))
    cli(*predict, "--probabilities", "--out", out := tmp_path / "out.csv")
    *written, blank = csv.DictReader(Path(out).read_text("utf-8-sig").splitlines())
    for row, line in zip(written, map(json.loads, cli(*predict).out.splitlines()), strict=False):
        assert {name: float(row[f"{name}_probability"]) for name in NAMES} == pytest.approx(
            line["probabilities"], abs=1e-4
        )
    assert [blank[f"{name}_probability"] for name in NAMES] == [""] * 3
    assert read_labelled(out)[0].labels == tuple(sorted(NAMES))
    assert "leave out --probabilities" in cli(*predict, "--probabilities", fails=True).err
