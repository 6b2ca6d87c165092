"""A trained model's probabilities are softened, and its labels stay."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest

from flagprompt import Example, Predictor, Task, fit, load_run, load_task
from flagprompt.predictors.analysis import analyse
from flagprompt.predictors.base import Scored
from flagprompt.predictors.single import TorchScorer
from flagprompt.predictors.temperature import Temperature
from flagprompt.training.temperature_fit import fit_temperature
from samples import choice_rows, choice_task, probabilities, reviews, sentiment

TWO = Task(name="two", fields=("text",), labels=("no", "yes"))


@dataclass(kw_only=True)
class Written(Predictor):
    """A row's text is its scores."""

    parts = ()

    def score(self, encoded, options, advance):
        raise NotImplementedError

    def raw_scores(self, inputs, eager=False):
        return ((row, Scored(np.array(row.fields["text"].split(), dtype=float), False)) for row in inputs)


def rows(count, scores="0 12", label="yes"):
    return [Example({"text": scores + " " * number}, label) for number in range(count)]


def confidence(trained, held_out=(), scores="0 12"):
    predictor = Written(task=TWO, temperature=fit_temperature(Written(task=TWO), trained, held_out))
    return predictor.predict(rows(1, scores))[0].confidence


def test_confidence_grows_with_the_training_rows_and_falls_fast_below_their_margin():
    assert [confidence(rows(count)) for count in (8, 32, 512)] == pytest.approx([0.92, 0.92, 0.98], abs=1e-4)
    half = confidence(rows(32), scores="0 6")
    assert 1 / 4 < np.log(half / (1 - half)) / np.log(0.92 / 0.08) < 1 / 3


def test_few_rows_of_several_labels_are_doubted_half_as_much():
    task = Task(name="four", fields=("text",), labels=tuple("abcd"))
    found = []
    for count in (16, 256, 1024):
        trained = rows(count, "12 0 0 0", "a")
        predictor = Written(task=task, temperature=fit_temperature(Written(task=task), trained))
        found.append(predictor.predict(trained[:1])[0].confidence)
    assert found == pytest.approx([0.96, 0.96, 0.98], abs=1e-4)


def test_held_out_rows_outweigh_the_training_rows():
    found = confidence(rows(32), rows(140) + rows(60, label="no"))
    assert found == pytest.approx((140 + 8 * 0.92) / 208, abs=1e-4)


def test_a_model_that_is_not_too_sure_is_left_alone():
    assert fit_temperature(Written(task=TWO), rows(32, "0 1")) is None
    assert fit_temperature(Written(task=TWO), rows(32), rows(2, label="no") * 20).value < 12 / 0.5 + 1e-6


def test_several_labels_are_softened_without_raising_the_absent_ones_much():
    task = Task(name="tags", fields=("text",), labels=tuple("abcd"), kind="multi-label")
    trained = rows(32, "9 -9 -9 -9", ("a",))
    [prediction] = Written(task=task, temperature=fit_temperature(Written(task=task), trained)).predict(trained[:1])
    assert prediction.label == ("a",)
    assert prediction.probabilities["b"] == pytest.approx(0.08 / 4, abs=1e-4)


def test_the_order_of_the_labels_never_changes():
    for scores in np.random.default_rng(0).normal(0, 5, (200, 6)):
        for is_multi_label in (False, True):
            assert (Temperature(5, 9).soften(scores, is_multi_label).argsort() == scores.argsort()).all()
        assert (np.sign(Temperature(5, 9).soften(scores, True)) == np.sign(scores)).all()


@pytest.mark.parametrize(("task", "trained"), [(sentiment(), reviews()), (choice_task(), choice_rows())])
def test_a_run_keeps_its_temperature_and_reports_the_loss_that_it_has(train, tmp_path, task, trained):
    settings = {
        "steps": 40,
        "batch_size": 12,
        "lr": 2e-2,
        "dropout": False,
        "save_dir": tmp_path,
        "best_metric": "last",
    }
    predictor = train("roberta", task, trained, trained, **settings)
    soft, raw = predictor.predict(trained), replace(predictor, temperature=None).predict(trained)
    assert [each.label for each in soft] == [each.label for each in raw]
    assert np.mean([each.confidence for each in soft]) == pytest.approx(0.92, abs=0.02)
    assert min(each.confidence for each in raw) > 0.95
    for again in (load_run(tmp_path), train("roberta", task, trained, trained, **settings, resume=True)):
        assert probabilities(again, trained) == pytest.approx(probabilities(predictor, trained), abs=1e-6)
        assert again.evaluate(trained).loss == pytest.approx(predictor.training["dev"]["loss"], abs=1e-6)


@pytest.mark.parametrize("best_metric", ["last", "first_is_best"])
def test_the_final_dev_figures_come_from_the_kept_steps_scores(train, monkeypatch, best_metric):
    sizes, read, falling = [], TorchScorer.read, itertools.count(0, -1)
    monkeypatch.setattr(TorchScorer, "read", lambda *call: sizes.append(len(call[1])) or read(*call))
    monkeypatch.setattr("flagprompt.training.trainer.fit_temperature", lambda *_: Temperature(3, 1))
    dev, metrics = reviews(19)[12:], {"first_is_best": lambda *_: next(falling)}
    predictor = train(rows=reviews(12), dev=dev, eval_interval=3, best_metric=best_metric, metrics=metrics)
    assert (sizes, predictor.training["kept_step"]) == ([7, 7], 6 if best_metric == "last" else 3)
    assert predictor.training["dev"]["loss"] == predictor.evaluate(dev).loss


@pytest.mark.slow
def test_a_real_model_at_the_defaults_ends_early_accurate_and_calibrated(data):
    task, splits = load_task("sst2"), data / "lm-bff" / "SST-2"
    predictor = fit(task, task.read(splits / "16-87" / "train.tsv"), method="finetune", precision="fp32")
    held_out = [row for row in task.read(sorted(splits.glob("*/dev.tsv"))) if not predictor.was_trained_on(row)]
    predictions = predictor.predict(held_out)
    evaluation = predictor.evaluate(held_out, predictions=predictions)
    assert predictor.training["kept_step"] < 40
    assert evaluation.metrics["accuracy"] > 0.85
    assert evaluation.loss < 0.45
    assert analyse(task, held_out, predictions).calibration_error < 0.1
