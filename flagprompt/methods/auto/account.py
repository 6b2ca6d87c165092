"""What auto says of its work: what it chose, and how well that is likely to do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri

from flagprompt.methods.auto.folds import Folds
from flagprompt.methods.auto.stacking import LearnersByModel, Stack, choose
from flagprompt.predictors.base import Scored, decide
from flagprompt.tasks import Example, Prediction, Task, compute_metrics

_CONFIDENCE = 0.95
_RESAMPLES, _MOST_RESAMPLED_ROWS = 200, 2000


def choices(stack: Stack, by_model: LearnersByModel) -> list[dict[str, Any]]:
    """Each model that was kept, with its learners' shares of the spread of the scores."""
    centred = {learner: learner.held_out - learner.held_out.mean(axis=1, keepdims=True) for learner in stack.weights}
    says = {learner: weight * float(centred[learner].std()) for learner, weight in stack.weights.items()}
    return [
        {
            "model": candidate.model_name,
            "pattern": candidate.view[0].strategy.pvp.pattern if candidate.is_cloze else None,
            "shares": {
                learner.title: round(says[learner] / (sum(says.values()) or 1), 3) for learner in by_model[candidate]
            },
        }
        for candidate in stack.candidates
    ]


def cross_validate(
    task: Task, rows: Sequence[Example], by_model: LearnersByModel, folds: Folds
) -> dict[str, Any] | None:
    """The choice of models and weights is made again without each fold, so that it can't flatter the estimate."""
    if folds.testable.sum() < len(rows) / 2:
        return None
    scores = np.zeros(folds.targets.shape)
    for fold in folds:
        scores[fold] = choose(by_model, folds, ~fold).held_out()[fold]
    return estimate(task, rows, [decide(task, row, Scored(own, False)) for row, own in zip(rows, scores, strict=True)])


def estimate(task: Task, rows: Sequence[Example], predictions: Sequence[Prediction]) -> dict[str, Any]:
    """From predictions that were made without the rows' labels."""
    if task.kind in ("multi-label", "regression"):
        name = task.metric_names[0]
        value, low, high = _bootstrap(task, name, rows, predictions)
    else:
        name = "accuracy"
        value = float(np.mean([each.label in row.right_labels for each, row in zip(predictions, rows, strict=True)]))
        low, high = _wilson(value, len(rows))
    return {"metric": name, "value": value, "low": low, "high": high, "rows": len(rows)}


def _wilson(share: float, count: int) -> tuple[float, float]:
    square = float(ndtri((1 + _CONFIDENCE) / 2)) ** 2 / count
    middle, reach = share + square / 2, (square * (share * (1 - share) + square / 4)) ** 0.5
    return max(0, (middle - reach) / (1 + square)), min(1, (middle + reach) / (1 + square))


def _bootstrap(
    task: Task, name: str, rows: Sequence[Example], predictions: Sequence[Prediction]
) -> tuple[float, float, float]:
    def metric(indices: Any) -> float:
        return compute_metrics(task, [predictions[i].label for i in indices], [rows[i] for i in indices], [name])[name]

    size, value = min(len(rows), _MOST_RESAMPLED_ROWS), metric(range(len(rows)))
    draws = np.random.default_rng(0).integers(len(rows), size=(_RESAMPLES, size))
    ends = np.quantile([metric(draw) for draw in draws], [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2])
    low, high = (value + (ends - value) * (size / len(rows)) ** 0.5).tolist()
    return value, low, high
