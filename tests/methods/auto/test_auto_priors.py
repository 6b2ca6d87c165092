"""What auto makes of the labels' real shares, of its own pseudo-labels, and of labels that are ordered."""

import random
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

import samples
from flagprompt import Example, fit, load_run
from flagprompt.methods.auto import learning
from flagprompt.tasks.data.infer_task import new_task
from samples import TOPICS, topical

pytestmark = pytest.mark.usefixtures("tiny_defaults")
TASK, UNEVEN = new_task(list(TOPICS)), ["pet"] * 8 + ["food", "number"]


def probabilities(predictor, rows):
    return samples.probabilities(predictor, rows).reshape(len(rows), -1)


@pytest.mark.parametrize("self_trains", [True, False])
def test_uneven_unlabeled_rows_move_the_prior(tiny, monkeypatch, self_trains):
    monkeypatch.setattr(learning, "is_better", lambda *_: self_trains)
    rows, test = topical(30, noise=0.6), topical(100, seed=1, labels=UNEVEN, noise=0.6)
    unlabeled = topical(150, seed=2, labels=UNEVEN, noise=0.6)
    plain, shifted = (fit(TASK, rows, unlabeled=given, model=tiny("flan")) for given in ((), unlabeled))
    assert ("self-trained" in str(shifted.training["chose"])) == self_trains
    assert probabilities(shifted, test)[:, 0].mean() > probabilities(plain, test)[:, 0].mean() + 0.03
    assert shifted.evaluate(test).loss < plain.evaluate(test).loss
    assert shifted.training["estimate"] == plain.training["estimate"]


def test_self_training_does_not_show_a_fold_its_own_labels(monkeypatch):
    """Each unlabeled row is a near copy of a labelled one, whose label follows nothing."""
    monkeypatch.setattr(learning, "is_better", lambda *_: True)
    labels = random.Random(0).choices(list(TOPICS), k=60)
    rows = [Example(row.fields, label) for row, label in zip(topical(60, noise=1), labels, strict=True)]
    copies = [Example({"text": row.fields["text"] + end}) for row in rows for end in (" .", " !", " ?", " ,")]
    assert probabilities(fit(TASK, rows, unlabeled=copies, fast=True), rows).max(axis=1).mean() < 0.7


def test_the_nearest_rows_of_a_self_trained_run_are_labelled_ones(tiny, monkeypatch):
    monkeypatch.setattr(learning, "is_better", lambda *_: True)
    rows = [replace(row, place=f"rows.csv, line {number}") for number, row in enumerate(topical(12))]
    unlabeled = topical(12, seed=1)
    run = fit(TASK, rows, unlabeled=unlabeled, fast=True)
    assert "self-trained" in str(run.training["chose"])
    own, other = (each.neighbours for each in run.explain([rows[7], unlabeled[0]]))
    assert own[0] == (rows[7].place, rows[7].label, pytest.approx(1, abs=0.01))
    assert len({each[:2] for each in other} & {(row.place, row.label) for row in rows}) == 3


def test_rows_that_one_model_cannot_read_get_no_pseudo_labels(monkeypatch):
    monkeypatch.setattr(learning, "is_better", lambda *_: True)
    russian = [Example({"text": f"Я не могу войти в свой аккаунт {number} дней"}) for number in range(4)]
    run = fit(TASK, topical(9), unlabeled=topical(20, seed=1) + russian)
    assert run.head.fallback is not None
    assert "self-trained on 20 unlabeled rows" in str(run.training["chose"])


def test_ordered_labels_are_confused_only_with_their_neighbours(tmp_path):
    def rated(count, seed):
        generator, stars = random.Random(seed), [1 + index % 5 for index in range(count)]
        words = ([("cat" if generator.random() < star / 6 else "food") for _ in range(12)] for star in stars)
        return [Example({"text": " ".join(each)}, star) for each, star in zip(words, stars, strict=True)]

    task, test = new_task([3, 1, 5, 2, 4]), rated(200, 1)
    plain = fit(task, rated(30, 0), fast=True)
    fit(structs.replace(task, ordered=True), rated(30, 0), fast=True, save_dir=tmp_path / "run")
    ordered = load_run(tmp_path / "run")
    assert ordered.evaluate(test).loss < plain.evaluate(test).loss - 0.05
    rises = np.diff(probabilities(ordered, test)[:, np.argsort(task.labels)]) > 0
    assert (np.diff(rises.astype(int)) <= 0).all()  # one peak


def test_three_steps_with_few_rows_are_plain_classes():
    plain, ordered = (fit(structs.replace(TASK, ordered=given), topical(24), fast=True) for given in (False, True))
    assert ordered.task.label_values is not None
    assert probabilities(ordered, topical(6, seed=1)) == pytest.approx(probabilities(plain, topical(6, seed=1)))
