"""What cross-validation says of the labelling: which rows may be mislabelled, and whether more labels still help."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any, cast

import numpy as np

from flagprompt.methods.auto.features import FeaturesByModel, of_rows
from flagprompt.methods.auto.folds import Folds
from flagprompt.methods.auto.stacking import LearnersByModel, Stack, fit_stack
from flagprompt.predictors.base import Array, Scored, decide
from flagprompt.predictors.explaining.heads import short_places
from flagprompt.predictors.training_record import LearningCurve, Suspect, TrainingRecord
from flagprompt.tasks import Example, Prediction, Task

CrossFit = Callable[[FeaturesByModel, Folds], LearnersByModel]

_MOST_SUSPECTS = 10
# A row is suspect if the other rows make its label this unlikely, or put its value this share of the range away.
_MOST_PROBABILITY, _LEAST_DISTANCE = 0.1, 1 / 3
# With few rows, which of them share a half matters, so several splits are averaged.
_SPLITS, _ROWS_FOR_ONE_SPLIT = 3, 300
_SMALL_GAIN = 0.02
_Z = NormalDist().inv_cdf(0.95)


def labelling_advice(
    task: Task, rows: Sequence[Example], folds: Folds, stack: Stack, features: FeaturesByModel, cross_fit: CrossFit
) -> TrainingRecord:
    """`stack` is on the learners that `cross_fit` makes of these features."""
    if folds.validation.is_one_shot:
        return {}
    whole, kept = _out_of_fold(task, rows, folds, stack), {each: features[each] for each in stack.candidates}

    def on_part(indices: Array) -> dict[int, Prediction]:
        own = [rows[index] for index in indices]
        own_folds = Folds.stratified(task, own)
        if own_folds.validation.is_one_shot:
            return {}
        found = _out_of_fold(task, own, own_folds, fit_stack(cross_fit(of_rows(kept, indices), own_folds), own_folds))
        return {int(indices[index]): prediction for index, prediction in found.items()}

    splits = range(_SPLITS if len(rows) < _ROWS_FOR_ONE_SPLIT else 1)
    halves = [on_part(half) for split in splits for half in _halves(folds, split)]
    return {"mislabelled": _suspects(task, rows, whole), "learning_curve": _learning_curve(task, rows, whole, halves)}


def _out_of_fold(task: Task, rows: Sequence[Example], folds: Folds, stack: Stack) -> dict[int, Prediction]:
    """By each row's index, for those whose label also occurs in another fold."""
    testable = folds.validation.testable
    pairs = zip(folds.validation.rows[testable].tolist(), stack.held_out()[testable], strict=True)
    return {index: decide(task, rows[index], Scored(scores, cut=False)) for index, scores in pairs}


def _halves(folds: Folds, seed: int) -> list[Array]:
    """Two stratified halves of the rows, as indices. Rows with the same text stay together."""
    _, firsts, group_of_row = np.unique(folds.groups, return_index=True, return_inverse=True)
    if len(firsts) < 8:
        return []
    strata = np.ravel(folds.targets[firsts].argmax(axis=1))
    order = np.lexsort((np.random.default_rng(seed).random(len(firsts)), strata))
    sides = np.argsort(order)[group_of_row] % 2
    return [np.flatnonzero(sides == side) for side in (0, 1)]


def _suspects(task: Task, rows: Sequence[Example], predictions: dict[int, Prediction]) -> list[Suspect]:
    """The rows that the others contradict most."""
    doubted = {}
    for index, prediction in predictions.items():
        row, shares = rows[index], prediction.probabilities
        if task.is_regression:
            doubted[index] = _LEAST_DISTANCE - _error(task, row, prediction)
        elif _error(task, row, prediction):
            yes = [shares[label] for label in row.right_labels]
            no = [1 - share for label, share in shares.items() if task.is_multi_label and label not in row.right_labels]
            # Among very many labels, the right one may be unlikely with no other being likely.
            is_contradicted = task.is_multi_label or cast(float, prediction.confidence) > 0.5
            doubted[index] = min(yes + no) - _MOST_PROBABILITY if is_contradicted else 0
    worst = sorted((index for index in doubted if doubted[index] < 0), key=doubted.__getitem__)[:_MOST_SUSPECTS]
    places = short_places(rows)
    return [
        Suspect(
            place=places[index],
            label=_plain(rows[index].label),
            predicted=_plain(predictions[index].label),
            probability=predictions[index].confidence,
        )
        for index in worst
    ]


def _learning_curve(
    task: Task, rows: Sequence[Example], whole: dict[int, Prediction], halves: Sequence[dict[int, Prediction]]
) -> LearningCurve | None:
    """Each row's error when the heads learn from half of the rows, less that when they learn from all."""
    gains = [
        np.mean([_error(task, rows[index], each) for each in fewer]) - _error(task, rows[index], prediction)
        for index, prediction in whole.items()
        if (fewer := [half[index] for half in halves if index in half])
    ]
    if 2 * len(gains) < len(whole):
        return None
    # As in Agresti and Caffo's interval, a made-up gain and loss keep a few rows that all agree from looking certain.
    step = float(np.std([_error(task, rows[index], whole[index]) for index in whole])) if task.is_regression else 1
    gain, margin = float(np.mean(gains)), float(_Z * np.std([*gains, step, -step]) / len(gains) ** 0.5)
    unit = 1 if task.range is None else task.range[1] - task.range[0]
    return LearningCurve(
        rows=len(rows),
        measure="mean absolute error" if task.is_regression else "F1 of a row" if task.is_multi_label else "accuracy",
        gain=gain * unit,
        low=(gain - margin) * unit,
        high=(gain + margin) * unit,
        is_rising=True if gain > margin else False if gain + margin < _SMALL_GAIN else None,
    )


def _error(task: Task, row: Example, prediction: Prediction) -> float:
    """From 0 to 1: the distance as a share of the range, or one less the F1 of the row's labels."""
    if task.range is not None:
        return abs(cast(float, prediction.label) - cast(float, row.label)) / (task.range[1] - task.range[0])
    given, predicted = set(row.right_labels), set(prediction.labels)
    return len(given ^ predicted) / max(len(given) + len(predicted), 1)


def _plain(label: Any) -> Any:
    """As it would be read back from JSON."""
    return list(label) if isinstance(label, tuple) else label
