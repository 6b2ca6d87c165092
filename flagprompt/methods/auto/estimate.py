"""How well a run is likely to do on new rows: a cross-validated metric, with a confidence interval."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from flagprompt.methods.auto.folds import Folds
from flagprompt.methods.auto.stacking import LearnersByModel, select_stack, with_order
from flagprompt.predictors.base import Scored, decide
from flagprompt.predictors.training_record import Estimate
from flagprompt.tasks import Example, Prediction, Task, compute_metrics
from flagprompt.tasks.intervals import Group, confidence_interval


def cross_validate(task: Task, rows: Sequence[Example], by_model: LearnersByModel, folds: Folds) -> Estimate | None:
    """The estimate from out-of-fold scores, or None if most rows' labels occur in no other fold.

    The models are selected and weighted again without each fold, so that the selection can't flatter the estimate.
    """
    validation = folds.validation
    if validation.is_one_shot:
        return None
    scores = np.zeros(validation.targets.shape)
    for _, in_fold in folds:
        stack = with_order(select_stack(by_model, folds, ~in_fold), task.label_values, folds, ~in_fold)
        scores[in_fold] = stack.held_out()[in_fold]
    rows = [rows[index] for index in validation.rows]
    return estimate(task, rows, (decide(task, row, Scored(own, False)) for row, own in zip(rows, scores, strict=True)))


def estimate(task: Task, rows: Sequence[Example], predictions: Iterable[Prediction]) -> Estimate:
    """A metric and its 95% interval, from predictions that were made without the rows' labels.

    Rows with the same text are one observation.
    """
    by_text: dict[int, Group] = defaultdict(list)
    for row, prediction in zip(rows, predictions, strict=True):
        by_text[row.folded_digest()].append((prediction.label, row))
    groups = [by_text[digest] for digest in sorted(by_text)]
    if task.is_multi_label or task.is_regression:
        name = task.metric_names[0]
        predicted, ordered = zip(*(pair for group in groups for pair in group), strict=True)
        value = compute_metrics(task, predicted, ordered, [name])[name]
    else:
        name = "accuracy"
        right = sum(sum(label in row.right_labels for label, row in group) / len(group) for group in groups)
        value = right / len(groups)
    low, high = confidence_interval(task, name, value, groups)
    return {"metric": name, "value": value, "low": low, "high": high, "rows": len(groups)}
