"""What `evaluate` gives beside the task's metrics."""

import json
from dataclasses import asdict

import pytest
from keyword_predictor import KeywordPredictor
from msgspec import structs
from sklearn.metrics import f1_score

from flagprompt import Evaluation, Example, FlagpromptError, Task
from flagprompt.tasks.data.infer_task import new_task

STARS = Task(name="t", fields=("text",), label="stars", labels=(1, 2, 4, 5))
WORDS = {"awful": (0, 9), "poor": (1, 9), "good": (2, 9), "superb": (3, 9)}


def evaluated(task, *counted_rows, keywords=WORDS):
    rows = [(text, label) for count, text, label in counted_rows for _ in range(count)]
    table = [{"text": f"{text} {number}", task.label: label} for number, (text, label) in enumerate(rows)]
    return KeywordPredictor(task=task, keywords=keywords).evaluate(table)


def test_ratings_are_held_against_always_giving_the_commonest():
    evaluation = evaluated(STARS, (52, "superb", 5), (20, "good", 5), (10, "awful", 1), (18, "poor", 4))
    assert evaluation.metrics == {"accuracy": 0.62}
    assert evaluation.macro_f1 == pytest.approx((1 + 2 * 52 / 124) / 4)
    assert evaluation.mean_absolute_error == pytest.approx((20 * 1 + 18 * 2) / 100)
    figures = {"accuracy": 0.72, "macro_f1": 2 * 72 / 172 / 3, "mean_absolute_error": (10 * 4 + 18) / 100}
    assert evaluation.majority == {"label": 5, "metrics": pytest.approx(figures)}
    assert evaluation.interval == pytest.approx({"metric": "accuracy", "low": 0.522, "high": 0.709}, abs=1e-3)


def test_what_a_run_stores_of_an_evaluation_has_no_rows():
    evaluation = evaluated(STARS, (3, "superb", 5))
    stored = json.loads(json.dumps(asdict(evaluation)))
    assert list(stored) == ["examples", "metrics", "loss", "unlabeled", "cut", "trained_on"]
    assert Evaluation(**stored) == evaluation


def test_codes_have_no_distance():
    assert evaluated(structs.replace(STARS, label="label"), (3, "superb", 5)).mean_absolute_error is None


def test_an_unseen_label_is_a_miss_and_is_named():
    evaluation = evaluated(STARS, (6, "superb", 5), (2, "good", 3), (1, "good", "Spam"), (1, "good", "spam "))
    assert (evaluation.examples, evaluation.metrics["accuracy"]) == (10, 0.6)
    assert evaluation.unseen_labels == {"3": 2, "Spam": 2}
    assert evaluation.macro_f1 == pytest.approx(f1_score([*"55555533SS"], [*"5555554444"], average="macro"))
    assert evaluation.mean_absolute_error == 2 / 8
    assert evaluation.loss < 0.01


def test_it_is_an_error_only_if_most_rows_have_one():
    assert evaluated(STARS, (2, "superb", 5), (2, "good", "spam")).metrics["accuracy"] == 0.5
    with pytest.raises(FlagpromptError, match=r"\(3 of 5\).*unknown label 'spam'"):
        evaluated(STARS, (2, "superb", 5), (3, "good", "spam"))


def test_an_unseen_label_among_several_is_one_that_was_missed():
    task, keywords = new_task(["bug", "billing"], is_multi=True), {"crash": (0, 9)}
    evaluation = evaluated(task, (3, "crash", "bug"), (1, "crash", "legal|bug"), keywords=keywords)
    assert evaluation.unseen_labels == {"legal": 1}
    assert evaluation.metrics == pytest.approx({"micro_f1": 8 / 9, "macro_f1": 1 / 3, "accuracy": 0.75})
    assert evaluation.interval["low"] < 8 / 9 < evaluation.interval["high"]


def test_copies_of_a_row_make_the_interval_no_narrower():
    predictor = KeywordPredictor(task=STARS, keywords=WORDS)
    rows = [Example({"text": f"superb {number}"}, 5 if number % 3 else 1) for number in range(12)]
    assert predictor.evaluate(rows * 10).interval == predictor.evaluate(rows).interval


@pytest.mark.parametrize("count", [1, 10])
def test_a_regression_is_held_against_the_median(count):
    task = Task(name="t", fields=("text",), kind="regression", range=(0, 10))
    rows = [(count, "high", 9), (count - 1, "low", 2), (count - 1, "high", 8)]
    evaluation = evaluated(task, *rows, keywords={"low": (0, 50), "high": (1, 50)})
    assert evaluation.mean_absolute_error == pytest.approx(1 if count == 1 else 46 / 28)
    assert (evaluation.macro_f1, evaluation.majority["label"]) == (None, 9 if count == 1 else 8)
    assert evaluation.interval["low"] < evaluation.metrics["pearson"] < evaluation.interval["high"]
