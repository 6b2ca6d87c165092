"""How well a run is likely to do on new rows: a cross-validated metric, with a confidence interval."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flagprompt.methods.auto.folds import Folds
from flagprompt.methods.auto.stacking import LearnersByModel, select_stack, with_order
from flagprompt.predictors.base import Scored, decide
from flagprompt.predictors.training_record import Estimate
from flagprompt.tasks import Example, Prediction, Task, compute_metrics

# The rows that have one text, each with the label predicted for it. There are several where their own labels differ.
_Group = list[tuple[Any, Example]]

_RESAMPLES, _MOST_RESAMPLED = 200, 2000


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
    from scipy.stats import binomtest  # takes a quarter of a second, which scoring by the labels' names need not pay

    by_text: dict[int, _Group] = defaultdict(list)
    for row, prediction in zip(rows, predictions, strict=True):
        by_text[row.folded_digest()].append((prediction.label, row))
    groups = [by_text[digest] for digest in sorted(by_text)]
    if task.is_multi_label or task.is_regression:
        name = task.metric_names[0]
        value, low, high = _bootstrapped(task, name, groups)
    else:
        name = "accuracy"
        right = sum(sum(label in row.right_labels for label, row in group) / len(group) for group in groups)
        value = right / len(groups)
        low, high = binomtest(round(right), len(groups)).proportion_ci(method="wilson")
    return {"metric": name, "value": value, "low": float(low), "high": float(high), "rows": len(groups)}


def _bootstrapped(task: Task, name: str, groups: Sequence[_Group]) -> tuple[float, float, float]:
    """A metric and its percentile interval, from a bootstrap of whole groups, which come in a random order."""
    from scipy.stats import bootstrap

    def metric(indices: Iterable[int]) -> float:
        predicted, rows = zip(*(pair for index in indices for pair in groups[index]), strict=True)
        return compute_metrics(task, predicted, rows, [name])[name]

    value, sample = metric(range(len(groups))), np.arange(min(len(groups), _MOST_RESAMPLED))
    found = bootstrap([sample], metric, n_resamples=_RESAMPLES, method="percentile", random_state=0)
    # A sample's interval is wider than that of all the rows, by the square root of the ratio of their sizes.
    low, high = value + (np.array(found.confidence_interval) - metric(sample)) * (len(sample) / len(groups)) ** 0.5
    return value, low, min(high, 1.0)
