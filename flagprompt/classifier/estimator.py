"""The estimator."""

import inspect
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from flagprompt.classifier.rows import LabelledRows
from flagprompt.classifier.targets import Targets
from flagprompt.errors import FlagpromptError, unknown
from flagprompt.options import (
    AutoOptions,
    DoubtOptions,
    FileOptions,
    MethodOptions,
    Options,
    PromptOptions,
    ScoringOptions,
    TaskOptions,
    TrainingOptions,
)
from flagprompt.predictors.base import Array, Predictor
from flagprompt.tasks import Example, Prediction, Task, load_task, sample_shots
from flagprompt.tasks.data.infer_task import task_for_labels

Group = TypeVar("Group", bound=Options)

_GROUPS = (FileOptions, TaskOptions, AutoOptions, DoubtOptions, PromptOptions, MethodOptions, TrainingOptions)
_FOR_FILES = ("sheet", "encoding", "separator", "header_row", "describe")
_DEFAULTS: dict[str, Any] = {"method": "auto", "model": None, "task": None, "descriptions": None, "shots": None}
_DEFAULTS |= {spec.name: spec.default for group in _GROUPS for spec in fields(group) if spec.name not in _FOR_FILES}
_OF_THE_RUN = "estimator"


class ClozeClassifier(ClassifierMixin, BaseEstimator):
    """A text classifier that learns from a few rows. Its parameters are the command line's options, with underscores.

    `descriptions` maps labels to what they mean. After `fit`, `predictor_` is the run, and `estimate_` is what the
    method auto expects of it.
    """

    predictor_: Predictor

    def __init__(self, **parameters: Any) -> None:
        for name in parameters.keys() - _DEFAULTS.keys():
            raise TypeError(str(unknown("parameter", name, _DEFAULTS)))
        self.__dict__.update(_DEFAULTS | parameters)

    # scikit-learn finds an estimator's parameters in this signature.
    __init__.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        + [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in _DEFAULTS.items()]
    )

    def fit(self, X: Any, y: Any = None, *, unlabeled: Any = None, dev: Any = None) -> Self:
        """A label of None marks an unlabeled row. Without `y`, the labels are a column of `X`.

        `dev` is a table with its labels, or a tuple of texts and labels.
        """
        from flagprompt.methods import fit

        files, options = self._options(FileOptions), self._options(TrainingOptions)
        given = None if self.task is None else load_task(self.task)
        data, shape, descriptions = LabelledRows(X, y, files), self._options(TaskOptions), self.descriptions or {}
        if given is not None and shape.changed():
            raise FlagpromptError("a task says whether it is a pair or multi-label; leave out pair and multi_label")
        task = _checked(given or data.infer_task(shape, descriptions)).described(descriptions)
        targets = data.targets(task)
        rows, (dev_texts, dev_labels) = data.examples(task), dev if isinstance(dev, tuple) else (dev, None)
        self.predictor_ = fit(
            task,
            rows if self.shots is None else sample_shots(task, rows, self.shots, options.seed),
            method=self.method,
            model=self.model,
            dev=None if dev is None else LabelledRows(dev_texts, dev_labels, files).examples(task),
            unlabeled=self._examples(task, unlabeled),
            prompt=self._options(PromptOptions),
            auto=self._options(AutoOptions),
            settings=self._options(MethodOptions),
            options=options,
        )
        return self._fitted(targets)

    def fit_labels(self, labels: Any, *, unlabeled: Any = None) -> Self:
        """Get ready to predict from the labels' names alone, with no examples."""
        from flagprompt.methods.auto.untrained import from_labels

        targets, shape = Targets.of(labels), self._options(TaskOptions)
        task = task_for_labels(targets.cells, bool(shape.pair), bool(shape.multi_label), exact=True)
        task, rows = task.described(self.descriptions or {}), self._examples(task, unlabeled)
        prompt, auto, options = self._options(PromptOptions), self._options(AutoOptions), self._options(ScoringOptions)
        self.predictor_ = from_labels(task, self.model, unlabeled=rows, prompt=prompt, auto=auto, options=options)
        return self._fitted(targets)

    def predict(self, X: Any) -> Array:
        """Labels in the form that `fit` got them. With `abstain`, a row in doubt gets None."""
        labels = [None if self.abstain and each.doubt else each.forced for each in self.predictions(X)]
        chosen = [label if label is None or isinstance(label, tuple) else (label,) for label in labels]
        return self._targets.as_given(self.predictor_.task, chosen)

    def predict_proba(self, X: Any) -> Array:
        """[rows, classes], in the order of `classes_`."""
        predictions, labels = self.predictions(X), self._targets.in_order(self.predictor_.task)
        shares = [[each.probabilities[label] for label in labels] for each in predictions]
        return np.array(shares).reshape(-1, len(labels))

    def predictions(self, X: Any) -> list[Prediction]:
        """All that is known of each row, such as its `doubt`: None, "not sure", "fits none" or "no text"."""
        check_is_fitted(self)
        self.predictor_.doubt = self._options(DoubtOptions)
        return self.predictor_.predict(self._examples(self.predictor_.task, X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The share of the labelled rows that get exactly their labels. One that `fit` never saw counts as missed."""
        check_is_fitted(self)
        task, right, weights = self.predictor_.task, [], []
        cells, predictions = LabelledRows(X, y, self._options(FileOptions)).targets(task).cells, self.predictions(X)
        for index, (prediction, cell) in enumerate(zip(predictions, cells, strict=True)):
            try:
                label: Any = task.parse_cell(cell)
            except FlagpromptError:
                label = cell
            if label is not None:
                right.append(prediction.forced == label)
                weights.append(1 if sample_weight is None else np.asarray(sample_weight)[index])
        return float(np.average(right, weights=weights))

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write a run folder, which the command line opens too."""
        check_is_fitted(self)
        self.predictor_.save(folder, overwrite or self.overwrite)

    @classmethod
    def load(cls, folder: str | Path, **parameters: Any) -> Self:
        """Open any run that has a fixed set of labels. `parameters` say how to run it, such as its `device`."""
        from flagprompt.predictors.runs.load import load_run

        classifier = cls(**parameters)
        predictor = classifier.predictor_ = load_run(folder, classifier._options(ScoringOptions), classifier.max_length)
        _checked(predictor.task)
        stored = (predictor.training or {}).get(_OF_THE_RUN, {})
        classifier.set_params(**{**stored.get("parameters", {}), **parameters})
        return classifier._fitted(Targets.restored(stored.get("targets"), predictor.task))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        tags.classifier_tags.multi_label = True
        return tags

    def _options(self, group: type[Group]) -> Group:
        return group.picked(self.get_params())

    def _examples(self, task: Task, X: Any) -> Sequence[Example]:
        return [] if X is None else task.examples(X, with_labels=False, options=self._options(FileOptions))

    def _fitted(self, targets: Targets) -> Self:
        predictor = self.predictor_
        self._targets = targets.summary(predictor.task)
        self.classes_ = self._targets.classes
        self.estimate_ = (predictor.training or {}).get("estimate")
        changed = {name: value for name, value in self.get_params().items() if value != _DEFAULTS[name]}
        machine = ScoringOptions.names() | {"save_dir", "overwrite", "resume", "tensorboard"}
        kept = {
            name: value
            for name, value in changed.items()
            if isinstance(value, str | int | float) and name not in machine
        }
        predictor.training = {
            **(predictor.training or {}),
            _OF_THE_RUN: {"parameters": kept, "targets": self._targets.stored()},
        }
        return self


def _checked(task: Task) -> Task:
    if task.kind not in ("single-label", "multi-label"):
        raise FlagpromptError(f"a {task.kind} task has no fixed classes; use flagprompt.fit or load_run for it")
    return task
