"""Confidence intervals for a task's metrics."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from flagprompt.tasks.definition import TaskDefinition
from flagprompt.tasks.examples import Example
from flagprompt.tasks.metrics import compute_metrics

# Rows that are one observation, such as copies of a text, each with the label predicted for it.
Group = list[tuple[Any, Example]]

_RESAMPLES, _MOST_RESAMPLED = 200, 2000


def confidence_interval(task: TaskDefinition, name: str, value: float, groups: Sequence[Group]) -> tuple[float, float]:
    """The 95% interval around a metric's `value`: Wilson's for accuracy, and else from a bootstrap of whole groups.

    The groups must come in a random order, since only the first are resampled.
    """
    from scipy.stats import binomtest, bootstrap  # takes a quarter of a second, which predicting need not pay

    if name == "accuracy":
        low, high = binomtest(round(value * len(groups)), len(groups)).proportion_ci(method="wilson")
        return float(low), float(high)

    def metric(indices: Iterable[int]) -> float:
        predicted, rows = zip(*(pair for index in indices for pair in groups[index]), strict=True)
        return compute_metrics(task, predicted, rows, [name])[name]

    lowest = -1.0 if task.is_regression or name == "mcc" else 0.0
    if len(sample := np.arange(min(len(groups), _MOST_RESAMPLED))) < 2:
        return lowest, 1.0
    found = bootstrap([sample], metric, n_resamples=_RESAMPLES, method="percentile", random_state=0)
    # A sample's interval is wider than that of all the rows, by the square root of the ratio of their sizes.
    low, high = value + (np.array(found.confidence_interval) - metric(sample)) * (len(sample) / len(groups)) ** 0.5
    return max(float(low), lowest), min(float(high), 1.0)
