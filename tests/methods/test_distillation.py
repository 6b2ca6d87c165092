"""Distillation from any teacher's scores, and its check. Its loss is checked against the formula in test_losses.py."""

import math
from dataclasses import replace

import numpy as np
import pytest
from fitting import ROWS, train

from flagprompt import ClozeModel, Example, HeadModel, TrainingOptions, collate_strategy, load_task
from flagprompt.methods.distillation import distil, fidelity, held_out_rows, raw_scores, with_default_schedule
from flagprompt.training import Trainer
from samples import reviews, sentiment


def texts(count):
    return [Example({"text": f"row {index}"}) for index in range(count)]


def test_fidelity_is_the_share_of_the_divergence_that_is_explained():
    teacher, student = 2 * np.log([[0.9, 0.1], [0.3, 0.7]]), 2 * np.log([[0.8, 0.2], [0.5, 0.5]])

    def divergence(first, second):
        return first * math.log(first / second) + (1 - first) * math.log((1 - first) / (1 - second))

    left = (divergence(0.9, 0.8) + divergence(0.3, 0.5)) / (divergence(0.9, 0.6) + divergence(0.3, 0.6))
    assert fidelity(student, teacher, temperature=2) == pytest.approx(1 - left)
    assert fidelity(teacher + 5, teacher, 2) == pytest.approx(1)
    assert fidelity(2 * np.log([[0.6, 0.4]] * 2), teacher, 2) == pytest.approx(0)
    assert math.isfinite(fidelity(student, np.zeros((2, 2)), 2))


@pytest.mark.parametrize(("rows", "held_out"), [(10, 0), (99, 0), (200, 30), (1000, 100), (20_000, 1000)])
def test_about_a_tenth_is_held_out(rows, held_out):
    assert len(held_out_rows(texts(rows), [], seed=0)) == held_out


def test_no_held_out_text_is_trained_on():
    rows = [*texts(200), *(Example({"text": f"ROW  {index}"}) for index in range(200))]
    held_out = held_out_rows(rows, labelled=texts(90), seed=0)
    assert held_out[30:] == [index + 200 for index in held_out[:30]]
    assert min(held_out) >= 90


def test_the_default_schedule_has_a_floor_and_a_ceiling(tiny):
    cloze, head = ClozeModel.from_pretrained(tiny("bert")), HeadModel.from_pretrained(tiny("bert"), sentiment())
    for model, expected in [(cloze, [80, 125, 3125, 5000]), (head, [300, 375, 5000, 5000])]:
        planned = [with_default_schedule(TrainingOptions(), model, rows) for rows in (10, 1000, 100_000, 10**6)]
        assert [(each.steps, each.lr) for each in planned] == [(steps, 4e-5) for steps in expected]
    assert with_default_schedule(TrainingOptions(), cloze, 10, fewest_steps=250).steps == 250
    for given in (TrainingOptions(steps=3, lr=0.1), TrainingOptions(epochs=2, peft="lora")):
        assert with_default_schedule(given, cloze, 1000, fewest_steps=250) == given


@pytest.mark.parametrize(("steps", "has_learned"), [(1, False), (80, True)])
def test_the_check_tells_whether_the_student_has_learned(tiny, steps, has_learned):
    rows, model = reviews(110), ClozeModel.from_pretrained(tiny("bert", False))
    scores = np.array([[2, -2] if row.label == "negative" else [-2, 2] for row in rows])
    unlabeled, options = [Example(row.fields) for row in rows], TrainingOptions(steps=steps, lr=3e-3, precision="fp32")
    student = distil(model, collate_strategy(sentiment(), model.tokenizer), unlabeled, scores, options, temperature=2)
    assert (student.has_learned, student.is_held_out) == (has_learned, True)
    assert [index for index, row in enumerate(rows) if not student.predictor.was_trained_on(row)] == student.checked


def test_a_labelled_row_keeps_its_value_at_a_temperature(tiny, monkeypatch):
    """The student's scores are divided by the temperature in training, and not in prediction."""
    task, model, seen = load_task("stsb"), ClozeModel.from_pretrained(tiny("roberta")), []
    monkeypatch.setattr(Trainer, "train", lambda self, model, rows, *_, **__: seen.extend(rows) or 1 / 0)
    row = Example(dict.fromkeys(task.fields, "a cat"))
    with pytest.raises(ZeroDivisionError):
        strategy = collate_strategy(task, model.tokenizer)
        distil(model, strategy, [row], np.zeros((1, 2)), TrainingOptions(), 2, labelled=[replace(row, label=4.0)])
    assert seen[-1].soft_label == pytest.approx((1 / 3, 2 / 3))  # as the square roots of 0.2 and 0.8


def test_raw_scores_leave_out_the_calibration(tiny):
    calibrated = train(tiny("bert"), "finetune", calibrate=True)
    assert calibrated.calibration is not None
    assert raw_scores(calibrated, ROWS) == pytest.approx(raw_scores(train(tiny("bert"), "finetune"), ROWS))
