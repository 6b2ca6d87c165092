"""Corrects a model's liking for some label words, whatever the input."""

import random
from collections.abc import Sequence

import numpy as np

from flagprompt.errors import FlagpromptError
from flagprompt.predictors.base import Predictor, log_softmax
from flagprompt.reporting import progress
from flagprompt.tasks import Example, Task

# Inputs that say nothing (Zhao et al., 2021).
_CONTENT_FREE = ("N/A", "", "[MASK]")
_MOST_ROWS = 256


def check_calibratable(task: Task) -> None:
    if task.kind != "single-label":
        raise FlagpromptError(f"a {task.kind} task has no label prior to calibrate")


def calibrate(predictor: Predictor, rows: Sequence[Example] = ()) -> None:
    """Shift each label's score so that, on average over `rows`, no label is preferred. Their labels are not read.

    With no rows, content-free inputs stand in.
    """
    task = predictor.task
    check_calibratable(task)
    rows = rows or [Example(dict.fromkeys(task.fields, text)) for text in _CONTENT_FREE]
    if len(rows) > _MOST_ROWS:
        rows = random.Random(0).sample(sorted(rows, key=Example.digest), _MOST_ROWS)
    with progress("calibrating", len(rows) * len(predictor.parts)) as advance:
        for part in predictor.parts:
            part.calibration = None
            scores = np.stack([scored.scores for scored in part.score(rows, predictor.options, advance)])
            part.calibration = (-log_softmax(scores).mean(axis=0)).tolist()
