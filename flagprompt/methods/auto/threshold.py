"""Sets a cascade's threshold on rows that its first stage has not seen."""

import math
from typing import NamedTuple

import numpy as np

from flagprompt.predictors.base import Array, probabilities
from flagprompt.predictors.cascade import margins
from flagprompt.tasks import Task

_TOLERANCE = 0.005  # the accuracy, or micro-F1, that a cascade may give up
# Teaching is only repaid if few rows are passed on, so `for_speed` gives up more to get down to this share.
_STUDENTS_SHARE, _STUDENTS_TOLERANCE = 0.1, 0.03
# Fewer rows can't show a loss that small. The first stage must then be 93% sure by its own calibration as well.
_ROWS_TO_TRUST, _CAUTIOUS_MARGIN = 100, 0.86


class Threshold(NamedTuple):
    value: float
    passed_on: float  # the share of the rows
    loss: float  # the accuracy that the other rows are expected to lose by it


def regrets(task: Task, own: Array, teacher: Array) -> Array:
    """[rows]: the accuracy that is lost by going by the `own` scores, if the teacher's probabilities are right.

    So it needs no labels, and to differ from a teacher that is unsure costs little.
    """
    shares = probabilities(task, teacher)
    if task.is_multi_label:
        # One more wrong decision costs micro-F1 about this much.
        return (np.abs(2 * shares - 1) * ((own > 0) != (teacher > 0))).sum(axis=1) / (2 * shares.sum(axis=1).mean())
    return shares.max(axis=1) - shares[np.arange(len(shares)), own.argmax(axis=1)]


def pick_threshold(task: Task, own: Array, teacher: Array, must_pass: Array, for_speed: bool = False) -> Threshold:
    """The lowest threshold that keeps the loss within the tolerance. The scores are [held-out rows, labels]."""
    sureness = np.where(must_pass, 0, margins(task, own))
    losses, order = np.where(must_pass, 0, regrets(task, own, teacher)) / len(own), np.argsort(-sureness, kind="stable")
    kept, most_kept = np.searchsorted(np.cumsum(losses[order]), [_TOLERANCE, _STUDENTS_TOLERANCE], side="right")
    if for_speed:
        kept = np.clip(math.ceil((1 - _STUDENTS_SHARE) * len(own)), kept, most_kept)
    # Halfway between the last row that can be kept and the first that can't.
    edges = np.concatenate([[1], sureness[order], [0]])
    threshold = max(edges[kept : kept + 2].mean(), _CAUTIOUS_MARGIN if len(own) < _ROWS_TO_TRUST else 0)
    is_passed = must_pass | (sureness < threshold)
    return Threshold(float(threshold), float(is_passed.mean()), float(losses[~is_passed].sum()))
