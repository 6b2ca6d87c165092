"""Contextual calibration: removes a model's prior preference among the label words, which holds whatever the input."""

from collections.abc import Sequence

import numpy as np

from flagprompt.errors import FlagpromptError
from flagprompt.predictors.base import Predictor, log_softmax
from flagprompt.predictors.cascade import stages_of
from flagprompt.tasks import Example, Task
from flagprompt.tasks.sampling import sample_rows
from flagprompt.utils.reporting import progress

# The content-free inputs of Zhao et al. (2021).
_CONTENT_FREE = ("N/A", "", "[MASK]")
_MOST_ROWS = 256


def check_calibratable(task: Task) -> None:
    if not task.is_single_label:
        raise FlagpromptError(f"a {task.kind} task has no label prior to calibrate")


def calibration_rows(task: Task, rows: Sequence[Example]) -> list[Example]:
    """What the prior is measured on: a sample of the rows, or if there are none, content-free inputs."""
    return sample_rows(rows, _MOST_ROWS) or [Example(dict.fromkeys(task.fields, text)) for text in _CONTENT_FREE]


def calibrate(predictor: Predictor, rows: Sequence[Example] = ()) -> None:
    """Shift each label's score so that, on average over `rows`, no label is preferred. Their labels are not read.

    With no rows, content-free inputs stand in.
    """
    task = predictor.task
    check_calibratable(task)
    uncalibrate(predictor)
    rows = calibration_rows(task, rows)
    with progress("calibrating", len(rows) * len(predictor.parts)) as advance:
        for scorer in predictor.parts:
            scores = np.stack(
                [scored.scores for scored in scorer.score([scorer.strategy(rows)], predictor.options, advance)]
            )
            scorer.calibration = (-log_softmax(scores).mean(axis=0)).tolist()


def uncalibrate(predictor: Predictor) -> None:
    """Go back to the raw scores."""
    if stages_of(predictor):
        raise FlagpromptError("an auto run's calibration is settled when it is trained, and can't be changed here")
    for scorer in predictor.parts:
        scorer.calibration = None
