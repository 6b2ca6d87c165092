"""The Predictor: from label scores to predictions and metrics."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flagprompt.errors import FlagpromptError
from flagprompt.models.scoring import Scores
from flagprompt.options import ScoringOptions
from flagprompt.reporting import counted, log, progress
from flagprompt.tasks import Example, Metric, Prediction, Task, compute_metrics
from flagprompt.tasks.examples import labelled_rows, require_whole

# Enough rows to find batches of like length, and few enough to keep memory flat.
_ROWS_AT_ONCE = 4096

# An example, a mapping of the task's fields, or the text of a task with one field.
Input = Example | Mapping[str, str] | str


class Scored(NamedTuple):
    scores: Scores  # [labels], before the softmax
    cut: bool


@dataclass(frozen=True)
class Evaluation:
    examples: int
    metrics: dict[str, float]
    loss: float
    unlabeled: int = 0  # rows left out for having no label
    cut: int = 0  # rows shortened to fit
    trained_on: int = 0  # rows that were also training rows


@dataclass(kw_only=True)
class Predictor(ABC):
    task: Task
    options: ScoringOptions = field(default_factory=ScoringOptions)
    training: dict[str, Any] | None = field(default=None, repr=False)  # the settings and history of its training
    trained_rows: frozenset[int] = field(default=frozenset(), repr=False)  # their digests

    @abstractmethod
    def score(
        self, examples: Sequence[Example], options: ScoringOptions, advance: Callable[[int], None]
    ) -> list[Scored]:
        """`advance` is told of each row's pass through a model."""

    @property
    @abstractmethod
    def parts(self) -> "list[Any]":
        """The ModelPredictors that it is made of."""

    def predict(self, inputs: Sequence[Input]) -> list[Prediction]:
        return list(self.stream(inputs))

    def stream(self, inputs: Sequence[Input]) -> Iterator[Prediction]:
        """Predictions in the inputs' order, a few thousand at a time."""
        if isinstance(inputs, str):
            raise FlagpromptError("give a list of inputs, not one text")
        require_whole(inputs)
        cut = 0
        with progress("scoring", len(inputs) * len(self.parts)) as advance:
            for start in range(0, len(inputs), _ROWS_AT_ONCE):
                examples = [self._as_example(item) for item in inputs[start : start + _ROWS_AT_ONCE]]
                for example, scored in zip(examples, self.score(examples, self.options, advance), strict=True):
                    cut += scored.cut
                    yield self._prediction(example, scored)
        if cut:
            log.warning("%d of %s had to be cut to fit", cut, counted(len(inputs), "row"))

    def evaluate(self, examples: Sequence[Example], metrics: Mapping[str, Metric] | None = None) -> Evaluation:
        """The task's metrics and any of the caller's own, over the rows that have a label."""
        labelled = labelled_rows(examples)
        predictions = self.predict(labelled)
        values = compute_metrics(
            self.task.metric_names, [each.label for each in predictions], labelled, self.task.labels
        )
        values |= {name: float(metric(predictions, labelled)) for name, metric in (metrics or {}).items()}
        return Evaluation(
            examples=len(labelled),
            metrics=values,
            loss=float(np.mean([self._loss(*pair) for pair in zip(predictions, labelled, strict=True)])),
            unlabeled=len(examples) - len(labelled),
            cut=sum(prediction.cut for prediction in predictions),
            trained_on=sum(example.digest() in self.trained_rows for example in labelled) if self.trained_rows else 0,
        )

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        from flagprompt.predictors.run_folder import save_run

        save_run(self, folder, overwrite)

    def _as_example(self, item: Input) -> Example:
        if isinstance(item, Example):
            return item
        fields = self.task.fields
        if isinstance(item, str) and len(fields) == 1:
            return Example({fields[0]: item})
        if isinstance(item, Mapping) and all(isinstance(item.get(name), str) for name in fields):
            return Example(item)
        raise FlagpromptError(f"each input needs text for the fields {', '.join(fields)}; got {item!r:.80}")

    def _prediction(self, example: Example, scored: Scored) -> Prediction:
        probabilities = np.exp(log_softmax(scored.scores))
        if self.task.range is not None:
            return Prediction(float(probabilities @ self.task.range), {}, scored.cut)
        labels = self.task.outcomes_of(example)
        by_label = dict(zip(labels, probabilities.tolist(), strict=True))
        return Prediction(labels[probabilities.argmax()], by_label, scored.cut)

    def _loss(self, prediction: Prediction, example: Example) -> float:
        """Squared error for regression, else the negative log-probability of being right."""
        if self.task.kind == "regression":
            return (float(prediction.label) - float(example.right_labels[0])) ** 2
        return -math.log(max(sum(prediction.probabilities.get(label, 0) for label in example.right_labels), 1e-30))


def log_softmax(scores: Scores) -> Scores:
    return scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)
