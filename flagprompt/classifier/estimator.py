"""The estimator."""

import inspect
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from msgspec import structs
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from flagprompt.classifier.inputs import as_frame, class_names, examples_of, text_columns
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
from flagprompt.tasks.binding import given_columns
from flagprompt.tasks.columns import label_column
from flagprompt.tasks.inference import task_for_labels, with_columns

Group = TypeVar("Group", bound=Options)

_GROUPS = (FileOptions, TaskOptions, AutoOptions, DoubtOptions, PromptOptions, MethodOptions, TrainingOptions)
_DEFAULTS: dict[str, Any] = {"method": "auto", "model": None, "task": None, "descriptions": None, "shots": None}
_DEFAULTS |= {
    spec.name: spec.default for group in _GROUPS for spec in fields(group) if spec.name not in ("sheet", "describe")
}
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

        task, rows, targets = self._read(X, y, None if self.task is None else load_task(self.task))
        task = task.described(self.descriptions or {})
        options, columns = self._options(TrainingOptions), self._options(FileOptions).text_column
        dev_texts, dev_labels = dev if isinstance(dev, tuple) else (dev, None)
        dev_rows = None if dev is None else self._read(dev_texts, dev_labels, task)[1]
        self.predictor_ = fit(
            task,
            rows if self.shots is None else sample_shots(task, rows, self.shots, options.seed),
            method=self.method,
            model=self.model,
            dev=dev_rows,
            unlabeled=() if unlabeled is None else examples_of(task, as_frame(unlabeled), columns),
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
        task = task_for_labels(targets.cells, bool(shape.pair), bool(shape.multi_label)).described(
            self.descriptions or {}
        )
        rows = (
            [] if unlabeled is None else examples_of(task, as_frame(unlabeled), self._options(FileOptions).text_column)
        )
        prompt, auto, options = self._options(PromptOptions), self._options(AutoOptions), self._options(ScoringOptions)
        self.predictor_ = from_labels(task, self.model, unlabeled=rows, prompt=prompt, auto=auto, options=options)
        return self._fitted(targets)

    def predict(self, X: Any) -> Array:
        """Labels in the form that `fit` got them. With `abstain`, a row in doubt gets None."""
        predictions = self.predictions(X)
        chosen = [None if self.abstain and each.doubt else each.labels for each in predictions]
        return self._targets.as_given(self.predictor_.task, chosen)

    def predict_proba(self, X: Any) -> Array:
        """[rows, classes], in the order of `classes_`."""
        predictions = self.predictions(X)
        labels = self._targets.in_order(self.predictor_.task)
        return np.array([[each.probabilities[label] for label in labels] for each in predictions]).reshape(
            -1, len(labels)
        )

    def predictions(self, X: Any) -> list[Prediction]:
        """All that is known of each row, such as its `doubt`: None, "not sure" or "fits none"."""
        check_is_fitted(self)
        self.predictor_.doubt = self._options(DoubtOptions)
        columns = self._options(FileOptions).text_column
        return self.predictor_.predict(examples_of(self.predictor_.task, as_frame(X), columns))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The share of the labelled rows that get exactly their labels."""
        check_is_fitted(self)
        rows = self._read(X, y, self.predictor_.task)[1]
        known = [index for index, row in enumerate(rows) if row.label is not None]
        predictions = self.predictor_.predict([rows[index] for index in known])
        right = [
            set(each.labels) == set(rows[index].right_labels) for index, each in zip(known, predictions, strict=True)
        ]
        return float(np.average(right, weights=None if sample_weight is None else np.asarray(sample_weight)[known]))

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write a run folder, which the command line opens too."""
        check_is_fitted(self)
        self.predictor_.save(folder, overwrite or self.overwrite)

    @classmethod
    def load(cls, folder: str | Path, **parameters: Any) -> Self:
        """Open any run that has a fixed set of labels. `parameters` say how to run it, such as its `device`."""
        from flagprompt.predictors.loading import load_run

        classifier = cls(**parameters)
        predictor = classifier.predictor_ = load_run(folder, classifier._options(ScoringOptions), classifier.max_length)
        _check_kind(predictor.task)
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

    def _read(self, X: Any, y: Any, task: Task | None) -> tuple[Task, list[Example], Targets]:
        frame, files, shape = as_frame(X), self._options(FileOptions), self._options(TaskOptions)
        if not frame.rows:
            raise FlagpromptError("there are no rows")
        has_labels, column = y is None, getattr(y, "name", None)
        if has_labels and not frame.is_named:
            raise FlagpromptError("this classifier requires y to be passed, but the target y is None")
        texts, is_pair = text_columns(frame, files, shape, has_labels) if task is None else ([], task.is_pair)
        if has_labels:
            named = files.label_column or (task and next(iter(task.columns.get(task.label, [])), None))
            wanted = [named] if isinstance(named, str) else named
            others = [name for name in frame.columns if name not in texts]
            column = given_columns(wanted, frame.table, "label")[0] if wanted else label_column(others, frame.rows)
            y = frame.columns[column]
        targets = Targets.of(y)
        if len(targets.cells) != len(frame.rows):
            raise FlagpromptError(f"there are {len(frame.rows)} rows and {len(targets.cells)} labels")
        if task is None:
            names = class_names(X, column) if has_labels and column else {}
            # Hugging Face marks a missing label with -1.
            targets = (
                replace(targets, cells=[None if cell == -1 else cell for cell in targets.cells]) if names else targets
            )
            task = task_for_labels(targets.cells, is_pair, shape.multi_label)
            task = structs.replace(task, labels=targets.columns or task.labels)
            task = task.described({label: name for label, name in names.items() if label in task.labels})
            task = with_columns(task, texts if frame.is_named else [], [column] if isinstance(column, str) else [])
        _check_kind(task)
        parse = task.parse_label_set if task.kind == "multi-label" else task.parse_label
        rows = zip(examples_of(task, frame, files.text_column), targets.cells, strict=True)
        return task, [replace(row, label=parse(cell)) for row, cell in rows], targets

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


def _check_kind(task: Task) -> None:
    if task.kind not in ("single-label", "multi-label"):
        raise FlagpromptError(f"a {task.kind} task has no fixed classes; use flagprompt.fit or load_run for it")
