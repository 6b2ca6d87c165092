"""Long rows are read in windows, so that what decides them may stand anywhere."""

import csv
import json
import random
import re

import numpy as np
import pytest

from flagprompt import (
    AutoOptions,
    Example,
    ScoringOptions,
    Task,
    export_onnx,
    fit,
    from_labels,
    load_run,
    read_labelled,
)
from flagprompt.cloze import TokenizerAdapter
from flagprompt.methods.auto import ridge
from flagprompt.methods.auto.folds import Folds
from flagprompt.predictors import chunks, windows
from flagprompt.predictors.windows import Windowed, split_text
from flagprompt.tasks.data.infer_task import new_task
from samples import TICKETS, TOPICS, topical

pytestmark = pytest.mark.usefixtures("tiny_defaults")
TASK = new_task(list(TOPICS))
FILLER = "It is okay because it was not very bad and so it is good."


def buried(rows, sentences=50, filler=(FILLER,)):
    """Each row's text at the start, in the middle or at the end of the filler."""
    generator, result = random.Random(0), []
    for row in rows:
        parts = [filler[index % len(filler)] for index in range(sentences)]
        parts.insert(generator.choice([0, sentences // 2, sentences]), row.fields["text"])
        result.append(Example({"text": "\n".join(parts)}, row.label))
    return result


def wordy(count, seed=0):
    """Rows with enough words to fill a window of their own."""
    return [Example({"text": f"{row.fields['text']} " * 2}, row.label) for row in topical(count, seed)]


def accuracy(predictor, rows):
    return predictor.evaluate(rows).metrics["accuracy"]


@pytest.mark.parametrize("name", ["bert", "roberta", "flan"])
@pytest.mark.parametrize(
    "text", [f"{FILLER} " * 40, "cat dog " * 300, "体育股票" * 200, "这是一则新闻。" * 90, "cat" + " " * 5000 + "dog"]
)
def test_windows_hold_the_whole_text_and_fit(tiny, name, text):
    tokenizer = TokenizerAdapter.from_pretrained(tiny(name))
    texts, is_cut = split_text(tokenizer, text, 50, 50, 8192)
    assert ("".join("".join(texts).split()), is_cut) == ("".join(text.split()), False)
    assert max(map(len, tokenizer.encode(texts))) <= 50
    assert split_text(tokenizer, text, 50, 50, 100)[1]


def test_windows_end_where_sentences_do(tiny):
    texts, _ = split_text(TokenizerAdapter.from_pretrained(tiny("bert")), f"{FILLER} " * 40, 50, 50, 8192)
    assert {text.strip() for text in texts} <= {" ".join([FILLER] * count) for count in (1, 2, 3)}


@pytest.mark.parametrize("is_training_long", [False, True])
def test_the_deciding_sentence_may_stand_anywhere(is_training_long):
    train, test = buried(wordy(24)) if is_training_long else wordy(24), buried(wordy(30, seed=1))
    predictor = fit(TASK, train, fast=True)
    assert accuracy(predictor, test) > 0.9
    assert predictor.training["estimate"]["value"] > 0.75
    assert not any(each.cut for each in predictor.predict(test))
    assert accuracy(fit(TASK, train, fast=True, max_length=500), test) < 0.85


def test_windows_change_nothing_for_a_row_that_fits():
    rows = topical(6, seed=1)
    whole, cut = fit(TASK, topical(12)), fit(TASK, topical(12), max_length=500)
    assert whole.predict(rows) == cut.predict(rows)
    beside_long = whole.predict(buried(rows) + rows)[6:]
    for own, other in zip(beside_long, cut.predict(rows), strict=True):
        assert own.probabilities == pytest.approx(other.probabilities, abs=1e-4)


def test_held_out_rows_are_pooled_as_new_rows_are():
    generator, folds = np.random.default_rng(0), Folds.stratified(TASK, topical(30))
    counts = generator.integers(1, 5, 30)
    feature = Windowed(generator.normal(size=(counts.sum(), 5)).astype(np.float32), counts)
    term, held_out, _ = ridge.fit_ridge(feature, folds, is_embedding=True)
    others, fold = np.flatnonzero(folds.numbers != 0), np.flatnonzero(folds.numbers == 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ridge, "_scaling", lambda *_: term)
        rest = Folds(
            folds.kind, folds.targets[others], folds.groups[others], folds.numbers[others], folds.sample_weights[others]
        )
        without, *_ = ridge.fit_ridge(feature.of_rows(others), rest, is_embedding=True)
    assert held_out[fold] == pytest.approx(without.scores(feature.of_rows(fold)), abs=0.02)


@pytest.mark.parametrize("fast", [False, True])
def test_with_no_examples_the_end_counts_too(tiny, fast):
    predictor = from_labels(TASK, None if fast else tiny("bert"), auto=AutoOptions(fast=fast))
    first, second = predictor.predict([f"{FILLER} " * 40 + ending for ending in ("cat dog.", "one two.")])
    assert first.probabilities != pytest.approx(second.probabilities, abs=1e-5)


def test_a_pairs_other_text_stands_in_every_window(tiny):
    task = new_task([False, True], is_pair=True)
    rows = [Example({"first": row.fields["text"], "second": "cat"}, row.label == "pet") for row in topical(9)]
    predictor, long = fit(task, rows, model=tiny("bert"), embedding_model=str(tiny("bert"))), f"{FILLER} " * 40
    cloze = predictor.encode([Example({"first": "three four", "second": long})])[0]
    decoded = [predictor.parts[0].model.tokenizer.decode(record.before) for record in cloze.records]
    assert len(decoded) > 1
    assert all("three four" in text for text in decoded)
    assert [each.cut for each in predictor.predict([("cat", long), (long, long)])] == [False, True]


def test_an_encoder_reads_each_of_several_long_fields():
    task = Task(name="mail", fields=("subject", "body"), labels=tuple(TOPICS), pair=False)
    rows = [Example({"subject": "", "body": row.fields["text"]}, row.label) for row in wordy(24)]
    test = [Example({"subject": row.fields["text"], "body": FILLER * 60}, row.label) for row in buried(wordy(9, 1))]
    evaluation = fit(task, rows, fast=True).evaluate(test)
    assert (evaluation.metrics["accuracy"] > 0.85, evaluation.cut) == (True, 0)


def test_a_row_past_the_limit_is_marked(cli, write, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "MOST_TOKENS", 1000)
    fit(TASK, topical(9), fast=True, save_dir=tmp_path / "run")
    rows = write("rows.csv", f"text\n{FILLER * 50}\n{FILLER * 100}\n")
    command = ["predict", "--run", tmp_path / "run", "--data", rows]
    result = cli(*command)
    assert [json.loads(line).get("cut") for line in result.out.splitlines()] == [None, True]
    assert re.search(r"1 of 2 rows had to be cut to fit: \S+/model\d+ reads at most 1,000 tokens", result.err)
    cli(*command, "--out", tmp_path / "sorted.csv", "--min-confidence", 0)
    assert [row["doubt"] for row in csv.DictReader((tmp_path / "sorted.csv").open(encoding="utf-8-sig"))] == ["", "cut"]
    assert "2 of 2 rows had to be cut to fit" in (err := cli(*command, "--max-length", 100).err)
    assert "reads at most 100 tokens" in err


def test_long_rows_make_shorter_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_CHARACTERS_AT_ONCE", 1000)
    rows = iter([Example({"text": "a" * 400})] * 7)
    assert [size for _, size in chunks.encoded_chunks(rows, len)] == [3, 3, 1]


@pytest.mark.slow
def test_an_export_reads_windows_and_languages_as_its_run_does(tmp_path):
    german = Example({"text": "Ich kann mich seit gestern nicht mehr anmelden, bitte helfen Sie mir."})
    predictor = fit(TASK, [*topical(12), german], precision="fp32")
    export_onnx(predictor, tmp_path / "exported")
    rows = [*buried(topical(3)), german, "Я не могу войти", "Kifurushi changu hakijafika", FILLER * 700]
    exported = load_run(tmp_path / "exported", ScoringOptions()).predict(rows)
    for own, other in zip(predictor.predict(rows), exported, strict=True):
        assert (own.label, own.cut, own.doubt) == (other.label, other.cut, other.doubt)
        assert own.probabilities == pytest.approx(other.probabilities, abs=1e-4)
    assert (exported[-2].doubt, exported[-1].cut) == ("other language", True)


@pytest.mark.slow
@pytest.mark.real_models
@pytest.mark.parametrize("how", ["trained", "fast", "names"])
def test_the_real_models_find_a_ticket_among_small_print(how):
    small_print = [
        "Our office is at 12 Mill Lane, and is open on weekdays from nine to five.",
        "The views in this message are the author's own and not those of the firm.",
        "Think of the environment before you print this page.",
    ]
    task, rows = read_labelled(TICKETS / "train.csv")
    predictor = from_labels(task) if how == "names" else fit(task, rows, fast=how == "fast")
    test = task.read(TICKETS / "test.csv")
    test = [row for label in task.labels for row in [row for row in test if row.label == label][:3]]
    assert accuracy(predictor, buried(test, 36, small_print)) > 0.7
