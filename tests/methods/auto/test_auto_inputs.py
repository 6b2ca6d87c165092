"""What auto makes of copies, blank texts, very few rows, very many labels, and its options."""

import doctest
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from flagprompt import (
    AutoOptions,
    Example,
    FlagpromptError,
    PromptOptions,
    ScoringOptions,
    TrainingOptions,
    fit,
    from_labels,
    read_labelled,
)
from flagprompt.methods.auto import folds, ridge
from flagprompt.methods.auto.folds import Folds
from flagprompt.predictors import single
from flagprompt.tasks.data.infer_task import new_task
from flagprompt.tasks.examples import Choice
from flagprompt.tasks.sampling import sample_shots
from samples import TICKETS, TOPICS, choice_rows, choice_task, probabilities, topical, two_patterns

pytestmark = pytest.mark.usefixtures("tiny_defaults")
TASK, FAST = new_task(list(TOPICS)), AutoOptions(fast=True)


def same_head(first, second):
    ours, theirs = first.head.tensors(), second.head.tensors()
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[key], theirs[key]) for key in ours)


def respelt(row, **changes):
    return replace(
        row, fields={name: text.replace(" ", "  ").capitalize() for name, text in row.fields.items()}, **changes
    )


def arbitrary(count):
    """Distinct rows whose labels follow nothing."""
    return list({row.folded_digest(): row for row in topical(count, noise=1)}.values())


def test_copies_in_another_case_or_spacing_are_no_evidence():
    rows = arbitrary(60)
    estimate = fit(TASK, rows + [respelt(row) for row in rows], auto=FAST).training["estimate"]
    assert estimate["rows"] == len(rows)
    assert estimate["low"] < 1 / 3 < estimate["high"] < 0.6


def test_copies_with_another_label_share_a_fold_and_count_once():
    rows = topical(30)
    copies = [replace(row, label="pet" if row.label == "food" else "food") for row in rows]
    numbers = Folds.stratified(TASK, rows + list(map(respelt, copies))).numbers
    assert numbers[:30].tolist() == numbers[30:].tolist()
    estimate = fit(TASK, rows + copies, auto=FAST).training["estimate"]
    assert estimate["rows"] == len({row.folded_digest() for row in rows})
    assert 0.3 < estimate["value"] <= 0.5  # one prediction can match only one of a text's two labels


def test_a_label_whose_rows_are_all_copies_has_one_row():
    rows = topical(3)
    assert fit(TASK, rows + [respelt(row) for row in rows], auto=FAST).training["estimate"] is None


@pytest.mark.parametrize("kind", ["multi-label", "choice"])
def test_copies_do_not_narrow_the_interval(kind):
    if kind == "choice":
        task = choice_task()
        rows = [Example(row.fields, "cat", (Choice("cat", "cat"), Choice("dog", "dog"))) for row in arbitrary(12)]
    else:
        task, rows = new_task(list(TOPICS), is_multi=True), [replace(row, label=(row.label,)) for row in arbitrary(24)]
    once, padded = (fit(task, given).training["estimate"] for given in (rows, rows * 2 + list(map(respelt, rows))))
    assert padded["rows"] == len(rows)
    assert padded["high"] - padded["low"] == pytest.approx(once["high"] - once["low"], rel=0.3)


def test_unlabeled_copies_of_labelled_rows_are_not_self_trained_on():
    rows = topical(60, noise=0.5)
    copies = [respelt(row, label=None) for row in rows]
    assert same_head(fit(TASK, rows + copies, auto=FAST), fit(TASK, rows, auto=FAST))


def test_blank_texts_change_neither_the_head_nor_the_estimate(caplog):
    rows = topical(12, noise=0.5)
    blank = [Example({"text": text}, label) for text in ("", " \n") for label in (*TOPICS, None)]
    plain, padded = fit(TASK, rows, auto=FAST), fit(TASK, rows + blank, auto=FAST)
    assert same_head(plain, padded)
    assert padded.training["estimate"] == plain.training["estimate"]
    assert "left out 6 labelled rows with no text" in caplog.text


@pytest.mark.parametrize(
    ("texts", "message"),
    [(["", " "], "has any text"), (["cat", " "], "that has text has the label 'pet'"), (["cat", "Cat"], "same text")],
)
def test_rows_with_nothing_to_tell_apart_are_refused(no_weights, texts, message):
    with pytest.raises(FlagpromptError, match=message):
        fit(TASK, [Example({"text": text}, label) for text, label in zip(texts, TOPICS, strict=False)])


@pytest.mark.real_models
def test_one_row_a_label_gives_probabilities_near_the_accuracy():
    task, rows = read_labelled(TICKETS / "train.csv")
    right, confidences = [], []
    for seed in range(3):
        shots = sample_shots(task, rows, 1, seed)
        rest = [row for row in rows if row not in shots]
        for row, prediction in fit(task, shots, auto=FAST).stream(rest):
            right.append(prediction.label == row.label)
            confidences.append(prediction.confidence)
    assert np.mean(confidences) == pytest.approx(np.mean(right), abs=0.2)


@pytest.mark.slow
def test_memory_grows_with_the_labels_and_not_with_rows_times_labels(monkeypatch):
    """Both caps are scaled down, so that a few hundred labels are past them."""
    monkeypatch.setattr(ridge, "MOST_CENTRES", 32)
    monkeypatch.setattr(folds, "_MOST_HELD_OUT_SCORES", 40_000, raising=False)

    def peak(labels):
        rows = topical(2 * labels, noise=1)
        rows = [Example({"text": f"{row.fields['text']} {n}"}, n % labels) for n, row in enumerate(rows)]
        tracemalloc.start()
        try:
            fit(new_task(list(range(labels))), rows, auto=FAST)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    fit(TASK, topical(9), auto=FAST)  # what it imports is not counted
    assert peak(1000) < 5 * peak(250)


def test_validating_on_a_sample_gives_much_the_same_run(monkeypatch):
    rows, test = topical(400, noise=0.6), topical(200, seed=1, noise=0.6)
    whole = fit(TASK, rows, auto=FAST)
    monkeypatch.setattr(folds, "_MOST_HELD_OUT_SCORES", 150 * len(TOPICS))
    sampled = fit(TASK, rows, auto=FAST)
    estimate = sampled.training["estimate"]
    assert estimate["rows"] == 150
    assert estimate["low"] < whole.training["estimate"]["value"] < estimate["high"]
    assert sampled.evaluate(test).loss == pytest.approx(whole.evaluate(test).loss, abs=0.05)
    assert np.mean([each.fit for each in sampled.predict(test)]) == pytest.approx(0.5, abs=0.1)


def test_the_seed_draws_the_folds():
    rows = topical(30, noise=0.6)
    first, again, other = (fit(TASK, rows, auto=FAST, options=TrainingOptions(seed=seed)) for seed in (1, 1, 2))
    assert same_head(first, again)
    assert not np.allclose(probabilities(first, rows), probabilities(other, rows), atol=1e-4)


def test_no_calibrate_leaves_the_label_words_scores_raw(tiny):
    raw, shifted = (
        fit(TASK, topical(9), model=tiny("flan"), prompt=PromptOptions(calibrate=on)) for on in (False, True)
    )
    assert np.ptp(raw.head.bias) < 1e-6 < np.ptp(shifted.head.bias)


def test_the_batch_size_holds_while_fitting_and_predicting(monkeypatch):
    sizes, read = set(), single.read_states

    def recording(model, records, budget, advance):
        return read(model, records, budget, sizes.add)

    monkeypatch.setattr(single, "read_states", recording)
    fit(TASK, topical(9), options=TrainingOptions(batch_size=2)).predict(topical(9))
    from_labels(TASK, unlabeled=topical(9), options=ScoringOptions(batch_size=2)).predict(topical(9))
    assert max(sizes) == 2


def test_unlabeled_rows_are_refused_where_nothing_would_read_them(tiny, no_weights):
    rows = [replace(row, label=(row.label,)) for row in topical(9)]
    with pytest.raises(FlagpromptError, match="no use for --unlabeled"):
        fit(new_task(list(TOPICS), is_multi=True), rows, model=tiny("roberta"), unlabeled=topical(60, seed=1))


def test_a_named_encoder_is_self_trained_on_however_few_rows(tiny, caplog):
    with caplog.at_level("INFO", "flagprompt"):
        predictor = fit(TASK, topical(9), unlabeled=topical(9, seed=1), auto=AutoOptions(embedding_model=tiny("bert")))
    assert "self-trained on 9" in str(predictor.training["chose"]) or "did not help" in caplog.text


@pytest.mark.parametrize(
    ("task", "given", "message"),
    [
        (TASK, {"auto": FAST, "prompt": PromptOptions(calibrate=True)}, "leave out --calibrate"),
        (TASK, {"auto": FAST, "prompt": PromptOptions(calibrate=False)}, "leave out --calibrate"),
        (TASK, {"auto": FAST, "prompt": PromptOptions(input_form="cloze")}, "--input-form"),
        (TASK, {"model": "roberta", "distil": False}, "leave out --no-distil"),
        (TASK, {"model": "roberta", "thorough": True}, "--thorough tries a larger"),
        (TASK, {"auto": FAST, "thorough": True}, "--thorough tries a larger"),
        (choice_task(), {"thorough": True}, "leave out --thorough"),
        (TASK, {"unlabeled": topical(9)}, "blank or repeats a labelled row"),
        (choice_task(), {"unlabeled": choice_rows()}, "no use for --unlabeled"),
        (choice_task(), {"prompt": PromptOptions(calibrate=False)}, "no label prior"),
        (choice_task(), {"auto": FAST}, "needs a language model"),
    ],
)
def test_fit_refuses_what_would_have_no_effect(tiny, no_weights, task, given, message):
    given = given | {"model": tiny(given["model"])} if "model" in given else given
    with pytest.raises(FlagpromptError, match=message):
        fit(task, topical(9) if task is TASK else choice_rows(), **given)


@pytest.mark.parametrize(
    ("task", "given", "message"),
    [
        (TASK, {"unlabeled": topical(9), "prompt": PromptOptions(calibrate=False)}, "only for calibration"),
        (TASK, {"unlabeled": [Example({"text": " "})]}, "any text"),
        (TASK, {"auto": FAST, "prompt": PromptOptions(input_form="cloze")}, "--input-form"),
        (TASK, {"options": ScoringOptions(rank_timeout=5)}, "rank_timeout needs a launcher"),
        (TASK, {"options": ScoringOptions(model_parallel_size=2)}, "leave out --model-parallel-size"),
        (choice_task(), {}, "a choice task has no label names"),
    ],
)
def test_from_labels_refuses_what_would_have_no_effect(no_weights, task, given, message):
    with pytest.raises(FlagpromptError, match=message):
        from_labels(task, **given)


def test_from_labels_uses_every_model_and_pattern_that_is_named(tiny):
    encoders = (str(tiny("bert")), str(tiny("distilbert")))
    auto, language_model = AutoOptions(embedding_model=encoders), str(tiny("roberta"))
    predictor = from_labels(two_patterns(), language_model, auto=auto, prompt=PromptOptions(pattern=(0, 1)))
    assert [scorer.model.source.name for scorer in predictor.parts] == [language_model, language_model, *encoders]
    with pytest.raises(FlagpromptError, match="can't compare these rows"):
        from_labels(new_task(["food", "rain"], is_pair=True), language_model, auto=auto)


def test_the_example_of_from_labels():
    [example] = doctest.DocTestFinder().find(from_labels, globs={})
    assert doctest.DocTestRunner().run(example) == (0, 4)
