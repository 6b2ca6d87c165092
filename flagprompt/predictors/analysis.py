"""Error analysis: each label's figures, the confusion matrix, confident mistakes and the calibration error."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flagprompt.errors import FlagpromptError, require, unknown
from flagprompt.io.cells import as_text
from flagprompt.tasks import Example, Prediction, Task
from flagprompt.utils.plots import drawing

_BINS = 10
_PICTURES = (".png", ".svg", ".pdf")
_MOST_LABELS_IN_A_MATRIX, _MOST_DRAWN_LABELS, _MOST_NUMBERED_LABELS = 2000, 200, 30


@dataclass(frozen=True)
class Analysis:
    """What `evaluate` reports beside the task's metrics. The attributes are keys of its JSON."""

    classes: list[dict[str, Any]]  # each label's rows, precision, recall and F1
    confusion: list[list[int]] | None  # [true label, predicted label], for a single-label task
    mistakes: list[dict[str, Any]]  # the most confident first
    calibration_error: float | None
    doubts: dict[str, dict[str, float]]  # for each flag, its rows and the share of them that are right


def analyse(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction], mistakes: int = 10) -> Analysis:
    """Analyse the predictions for labelled examples. A row with no prediction is a miss, outside the matrix."""
    if task.is_regression:
        return Analysis([], None, [], None, {})
    pairs = list(zip(examples, predictions, strict=True))
    is_right = np.array([_is_right(task, *pair) for pair in pairs])
    confidences = np.array([prediction.confidence or 0 for prediction in predictions])
    is_rated = np.array([prediction.label is not None and not task.is_multi_label for prediction in predictions])
    wrong = [pairs[index] for index in np.argsort(-confidences, kind="stable") if not is_right[index]]
    flags = np.array([prediction.doubt or "" for prediction in predictions])
    cells = Counter((example.label, prediction.label) for example, prediction in pairs)
    has_matrix = task.is_single_label and len(task.labels) <= _MOST_LABELS_IN_A_MATRIX
    return Analysis(
        classes=[] if task.is_choice else _classes(task, pairs),
        confusion=[[cells[true, label] for label in task.labels] for true in task.labels] if has_matrix else None,
        mistakes=[_mistake(*pair) for pair in wrong[:mistakes]],
        calibration_error=calibration_error(confidences[is_rated], is_right[is_rated]) if is_rated.any() else None,
        doubts={
            str(flag): {"rows": int((flags == flag).sum()), "right": float(is_right[flags == flag].mean())}
            for flag in np.unique(flags[flags != ""])
        },
    )


def calibration_error(confidences: Any, is_right: Any) -> float:
    """Expected calibration error: the mean gap between confidence and accuracy, over ten bins of equal width."""
    bins = np.minimum((confidences * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, weights=confidences - is_right)).sum() / len(bins))


def _is_right(task: Task, example: Example, prediction: Prediction) -> bool:
    if prediction.label is None:
        return False
    if task.is_multi_label:
        return set(prediction.labels) == set(example.right_labels)
    return prediction.label in example.right_labels


def _classes(task: Task, pairs: Sequence[tuple[Example, Prediction]]) -> list[dict[str, Any]]:
    true = Counter(label for example, _ in pairs for label in example.right_labels)
    predicted = Counter(label for _, prediction in pairs for label in prediction.labels)
    both = Counter(label for example, prediction in pairs for label in {*prediction.labels} & {*example.right_labels})
    return [
        {
            "label": label,
            "rows": true[label],
            "precision": both[label] / predicted[label] if predicted[label] else None,
            "recall": both[label] / true[label] if true[label] else None,
            "f1": 2 * both[label] / (true[label] + predicted[label]) if true[label] + predicted[label] else None,
        }
        for label in task.labels
    ]


def _mistake(example: Example, prediction: Prediction) -> dict[str, Any]:
    return {
        "place": example.place,
        "text": " | ".join(example.fields.values())[:500],
        "label": example.label,
        "predicted": prediction.label,
        "probability": prediction.confidence,
    }


def check_picture(task: Task, path: Path) -> None:
    """Raise if the task's confusion matrix can't be drawn at this path."""
    if path.suffix.lower() not in _PICTURES:
        raise FlagpromptError(f"{path}: {unknown('picture type', path.suffix, _PICTURES)}")
    if not task.is_single_label or len(task.labels) > _MOST_DRAWN_LABELS:
        raise FlagpromptError(
            f"a confusion matrix is drawn for single-label tasks of up to {_MOST_DRAWN_LABELS} labels"
        )
    require("matplotlib", "plots")


def draw_confusion(task: Task, confusion: Sequence[Sequence[int]], path: Path) -> None:
    """Draw the confusion matrix. Each cell is shaded by its share of its true label's rows."""
    check_picture(task, path)
    counts, names = np.array(confusion), [as_text(label) for label in task.labels]
    shares, side = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1), 4 + 0.25 * len(names)
    size = 7 if len(names) > _MOST_NUMBERED_LABELS else 10
    with drawing(path, (side, side), names) as (figure, shown):
        ticks = [shown[name][:40] for name in names]
        axes = figure.add_subplot(xlabel="predicted", ylabel="true label")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(names)), ticks, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), ticks)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=size)
