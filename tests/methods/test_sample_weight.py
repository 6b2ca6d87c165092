"""`sample_weight`, in `fit` and in `ClozeClassifier`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec import structs

from flagprompt import ClozeClassifier, ClozeModel, Example, FlagpromptError, LabelLoss, collate_strategy, fit
from flagprompt.tasks.data.infer_task import new_task
from samples import TOPICS, choice_rows, choice_task, reviews, sentiment, topical

pytestmark = pytest.mark.usefixtures("tiny_defaults")
TASK = new_task(list(TOPICS))


def test_auto_believes_the_heavier_of_two_sources_that_disagree():
    names = list(TOPICS)
    right, test = topical(24), topical(30, seed=2)
    wrong = [Example(row.fields, names[names.index(row.label) - 1]) for row in topical(24, seed=1)]
    texts, labels = [row.fields["text"] for row in right + wrong], [row.label for row in right + wrong]
    trusting, misled = (
        ClozeClassifier(fast=True).fit(texts, labels, np.repeat(weights, 24)).predictor_.evaluate(test).metrics
        for weights in ([20, 1], [1, 20])
    )
    assert trusting["accuracy"] > 0.8 > 0.2 > misled["accuracy"]


def test_equal_weights_are_none_and_a_row_of_no_weight_is_no_row():
    rows, test = topical(18), topical(6, seed=1)
    weighted = fit(TASK, rows, fast=True, sample_weight=[0.1] * 12 + [0] * 6)
    assert weighted.predict(test) == fit(TASK, rows[:12], fast=True).predict(test)
    assert not weighted.was_trained_on(rows[-1])


def as_multi_label(rows):
    return [replace(row, label=(row.label,)) for row in rows]


@pytest.mark.parametrize(
    ("task", "rows"),
    [
        (sentiment(), reviews(2)),
        (structs.replace(sentiment(), kind="multi-label"), as_multi_label(reviews(2))),
        (choice_task(), choice_rows()[:2]),
    ],
    ids=["single-label", "multi-label", "choice"],
)
@pytest.mark.parametrize("loss", ["usual", "hinge"])
def test_in_the_loss_a_row_of_weight_three_is_three_rows(tiny, task, rows, loss):
    pvp = structs.replace(task.pvps[0], loss="hinge") if loss == "hinge" and not task.is_multi_label else 0
    strategy = collate_strategy(task, ClozeModel.from_pretrained(tiny("roberta")).tokenizer, pvp)
    weighted, repeated = strategy([replace(rows[0], weight=3.0), rows[1]]), strategy([*[rows[0]] * 3, rows[1]])
    scores = torch.rand(2, max(len(each.answers) for each in weighted.records), generator=torch.manual_seed(0))
    objective = LabelLoss()
    assert objective.of_scores(scores, weighted) == pytest.approx(objective.of_scores(scores[[0, 0, 0, 1]], repeated))


def test_fine_tuning_leans_to_the_heavier_rows_and_resumes_only_with_the_same_weights(tiny, tmp_path):
    rows, settings = reviews(8), {"method": "finetune", "model": tiny("roberta"), "steps": 4, "lr": 3e-3}
    weights = np.array([50.0 if row.label == "positive" else 1.0 for row in rows])
    up = fit(sentiment(), rows, sample_weight=weights, save_dir=tmp_path, **settings)
    down = fit(sentiment(), rows, sample_weight=1 / weights, **settings)
    leaning = [np.mean([each.probabilities["positive"] for each in run.predict(rows)]) for run in (up, down)]
    assert leaning[0] > 0.6 > 0.4 > leaning[1]
    with pytest.raises(FlagpromptError, match=r"training.rows"):
        fit(sentiment(), rows, sample_weight=1 / weights, save_dir=tmp_path, resume=True, **settings)


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("weights", "method", "message"),
    [
        ([1, 2], "auto", "each of 3 rows"),
        ([1, -1, 1], "auto", "is -1 at index 1"),
        ([1, 1, None], "auto", "is nan at index 2"),
        ("weight", "auto", "a number for each row"),
        ([0, 0, 0], "auto", "above zero"),
        ([1, 2, 3], "zero-shot", "no use for sample_weight"),
        ([1, 2, 3], "adapet", "no use for sample_weight"),
    ],
)
def test_weights_that_cannot_be_honoured_are_refused(weights, method, message):
    with pytest.raises(FlagpromptError, match=message):
        fit(TASK, topical(3), method=method, sample_weight=weights)
