"""The estimator."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from flagprompt.classifier.rows import LabelledRows
from flagprompt.classifier.targets import Targets
from flagprompt.errors import FlagpromptError
from flagprompt.keywords import EstimatorParameters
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
from flagprompt.predictors.explaining.explanation import Explanation
from flagprompt.predictors.inputs import checked_weights
from flagprompt.predictors.sharing.upload import Pushable
from flagprompt.tasks import Example, Prediction, Task, load_task
from flagprompt.tasks.data.infer_task import task_for_labels
from flagprompt.tasks.sampling import with_only_shots


@dataclass(kw_only=True, repr=False, eq=False)
class ClozeClassifier(Pushable, ClassifierMixin, BaseEstimator, EstimatorParameters):
    """A scikit-learn text classifier that learns from a few rows, or from the labels' names alone.

    Beside the parameters below, it takes the keywords of `fit`, and the options on finding columns and on doubts.

    Args:
        method: `auto`, `finetune`, `soft-verbalizer`, `t-few`, `supervised`, `adapet`, `pet`, `ipet` or `zero-shot`.
        model: A hub name or a folder. By default, the method's own choice.
        task: A task, a built-in task's name or a task file. By default, it is worked out from `X` and `y`.
        descriptions: What some of the labels mean, in words.
        shots: Train on a seeded sample of this many rows a label.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        predictor_: The fitted run.
        estimate_: The accuracy that the method auto expects, with its interval. None for other methods.

    Examples:
        >>> texts = ["I was charged twice.", "Refund me, please.", "The app crashes.", "I get a blank page."]
        >>> classifier = ClozeClassifier(fast=True).fit(texts, ["billing", "billing", "bug", "bug"])
        >>> classifier.classes_.tolist(), classifier.predict_proba(["My invoice is wrong."]).shape
        (['billing', 'bug'], (1, 2))
    """

    method: str = "auto"
    model: str | Path | None = None
    task: Task | str | Path | None = None
    descriptions: Mapping[Any, str] | None = None
    shots: int | None = None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, unlabeled: Any = None, dev: Any = None) -> Self:
        """Learn from labelled rows.

        Args:
            X: Texts, pairs of texts, or a table whose columns are found as a file's are.
            y: Each row's label, or its labels as a list or as ones and zeros. None marks an unlabeled row.
                Without `y`, the labels are a column of `X`.
            sample_weight: How much each row counts. Only the ratios matter, and a row of weight 0 is left out.
            unlabeled: More rows, in the form of `X`.
            dev: Rows to measure the run on: a table with its labels, or a tuple of texts and labels.

        Returns:
            The classifier.
        """
        from flagprompt.methods import fit
        from flagprompt.methods.weights import with_weights

        files, options = self._options(FileOptions), self._options(TrainingOptions)
        given = None if self.task is None else load_task(self.task)
        data, shape, descriptions = LabelledRows(X, y, files), self._options(TaskOptions), self.descriptions or {}
        if given is not None and shape.changed():
            raise FlagpromptError("a task says whether it is a pair or multi-label; leave out pair and multi_label")
        task = _checked(given or data.infer_task(shape, descriptions)).described(descriptions)
        targets = data.targets(task)
        rows = with_weights(data.examples(task), sample_weight)
        dev_texts, dev_labels = dev if isinstance(dev, tuple) else (dev, None)
        self.predictor_: Predictor = fit(
            task,
            with_only_shots(task, rows, self.shots, options.seed),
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
        """Get ready to predict from the labels' names alone, with no examples.

        Args:
            labels: The labels. Their names should say what they mean, or else their `descriptions`. The models are
                picked for their language.
            unlabeled: Texts to calibrate on. They also show which other languages to expect.

        Returns:
            The classifier.
        """
        from flagprompt.methods.auto.untrained import from_labels

        targets, shape = (
            Targets.of(sorted(labels) if isinstance(labels, Set | Mapping) else labels),
            self._options(TaskOptions),
        )
        task = task_for_labels(targets.cells, bool(shape.pair), bool(shape.multi_label), exact=True)
        task, rows = task.described(self.descriptions or {}), self._examples(task, unlabeled)
        prompt, auto, options = self._options(PromptOptions), self._options(AutoOptions), self._options(ScoringOptions)
        self.predictor_ = from_labels(task, self.model, unlabeled=rows, prompt=prompt, auto=auto, options=options)
        return self._fitted(targets)

    def predict(self, X: Any) -> Array:
        """Give each row a class.

        Args:
            X: Rows in any form that `fit` takes.

        Returns:
            Labels in the form that `fit` got them. Even a blank row gets one, as does a row in a language that the
            models can't read: `predictions` tells them apart. With `abstain`, a row in doubt gets None.
        """
        labels = [None if self.abstain and each.doubt else each.forced for each in self.predictions(X)]
        chosen = [label if label is None or isinstance(label, tuple) else (label,) for label in labels]
        return self._targets.as_given(self.predictor_.task, chosen)

    def predict_proba(self, X: Any) -> Array:
        """Give each row's probabilities.

        Args:
            X: Rows in any form that `fit` takes.

        Returns:
            An array of shape [rows, classes], in the order of `classes_`.
        """
        predictions, labels = self.predictions(X), self._targets.in_order(self.predictor_.task)
        shares = [[each.probabilities[label] for label in labels] for each in predictions]
        return np.array(shares).reshape(-1, len(labels))

    def predictions(self, X: Any) -> list[Prediction]:
        """Give all that is known of each row, such as whether it is in doubt.

        Args:
            X: Rows in any form that `fit` takes.

        Returns:
            A prediction for each row.
        """
        return self._predictor().predict(self._examples(self.predictor_.task, X))

    def explain(self, X: Any) -> list[Explanation]:
        """Say why each row gets its label.

        Args:
            X: Rows in any form that `fit` takes.

        Returns:
            For each row, the words that mattered most, the runner-up, what each model said, and the nearest rows.
        """
        return self._predictor().explain(self._examples(self.predictor_.task, X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Measure the accuracy. A label that `fit` never saw counts as a miss.

        Args:
            X: Rows in any form that `fit` takes.
            y: Their labels, unless they are a column of `X`.
            sample_weight: A weight for each row.

        Returns:
            The share of the labelled rows that get exactly their labels.
        """
        check_is_fitted(self)
        task, right = self.predictor_.task, {}
        cells, predictions = LabelledRows(X, y, self._options(FileOptions)).targets(task).cells, self.predictions(X)
        for index, (prediction, cell) in enumerate(zip(predictions, cells, strict=True)):
            try:
                label: Any = task.parse_cell(cell)
            except FlagpromptError:
                label = cell
            if label is not None:
                right[index] = prediction.forced == label
        weights = np.ones(len(cells)) if sample_weight is None else checked_weights(sample_weight, len(cells))
        if not weights[list(right)].any():
            raise FlagpromptError("no row has a label" + " and a sample_weight above zero" * bool(right))
        return float(np.average(list(right.values()), weights=weights[list(right)]))

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write a run folder, which the command line opens too.

        Args:
            folder: Where to write it.
            overwrite: Whether a run that is there may be replaced.
        """
        check_is_fitted(self)
        self.predictor_.save(folder, overwrite or self.overwrite)

    @classmethod
    def load(cls, folder: str | Path, **parameters: Any) -> Self:
        """Open any run that has a fixed set of labels.

        Args:
            folder: A run folder, an export, or a run's OWNER/NAME on the hub.
            **parameters: How to run it, such as its `device`.

        Returns:
            A fitted classifier.
        """
        from flagprompt.predictors.runs.load import load_run

        classifier = cls(**parameters)
        predictor = load_run(folder, classifier._options(ScoringOptions), classifier.max_length)
        classifier.predictor_ = predictor
        _checked(predictor.task)
        stored = (predictor.training or {}).get("estimator", {})
        classifier.set_params(**{**stored.get("parameters", {}), **parameters})
        return classifier._fitted(Targets.restored(stored.get("targets"), predictor.task))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        tags.classifier_tags.multi_label = True
        return tags

    def _predictor(self) -> Predictor:
        check_is_fitted(self)
        self.predictor_.doubt = self._options(DoubtOptions)
        return self.predictor_

    def _options[Group: Options](self, group: type[Group]) -> Group:
        return group.picked(self.get_params())

    def _examples(self, task: Task, X: Any) -> Sequence[Example]:
        return [] if X is None else task.examples(X, with_labels=False, options=self._options(FileOptions))

    def _fitted(self, targets: Targets) -> Self:
        predictor = self.predictor_
        self._targets = targets.summary(predictor.task)
        self.classes_ = self._targets.classes
        self.estimate_ = (predictor.training or {}).get("estimate")
        defaults = {spec.name: spec.default for spec in fields(self)}
        changed = {name: value for name, value in self.get_params().items() if value != defaults[name]}
        machine = ScoringOptions.names() | {"save_dir", "overwrite", "resume", "tensorboard", "report_to"}
        kept = {
            name: value
            for name, value in changed.items()
            if isinstance(value, str | int | float) and name not in machine
        }
        predictor.training = {
            **(predictor.training or {}),
            "estimator": {"parameters": kept, "targets": self._targets.stored()},
        }
        return self


def _checked(task: Task) -> Task:
    if not task.has_classes:
        raise FlagpromptError(f"a {task.kind} task has no fixed classes; use flagprompt.fit or load_run for it")
    return task
