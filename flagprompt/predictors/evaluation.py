"""A predictor's results on labelled rows, and the figures that put them in proportion."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import InitVar, asdict, dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any, NamedTuple, TypedDict, cast

from flagprompt.tasks import Example, Label, Prediction, Task, compute_metrics
from flagprompt.tasks.intervals import Group, confidence_interval
from flagprompt.tasks.metrics import commonest_label, judged_labels
from flagprompt.tasks.scales import label_numbers

# These judge several rows together, so resampling would change what they mean.
_WITHOUT_INTERVAL = ("em", "gender_parity")


class Interval(TypedDict):
    """A metric's 95% confidence interval."""

    metric: str
    low: float
    high: float


class Majority(TypedDict):
    """The figures of always giving the rows' commonest label, or in a regression their median."""

    label: Any
    metrics: dict[str, float]


class Results(NamedTuple):
    """Labelled rows with their predictions."""

    task: Task
    rows: Sequence[Example]
    predictions: Sequence[Prediction]


@dataclass(frozen=True)
class Evaluation:
    """A predictor's results on some rows.

    A run stores the attributes. The properties are worked out when they are first read, and are None where they don't
    apply to the task.

    Attributes:
        examples: How many rows have a label. The metrics are taken over them.
        metrics: The task's metrics, the main one first.
        loss: The mean negative log-probability of being right, or in a regression the mean squared error.
        unlabeled: How many rows were left out for having no label.
        cut: How many were shortened to fit.
        trained_on: How many were also training rows.

    Examples:
        >>> from flagprompt import zero_shot
        >>> predictor = zero_shot("examples/tickets/task.toml")
        >>> evaluation = predictor.evaluate(predictor.task.read("examples/tickets/test.csv"))
        >>> evaluation.majority["metrics"]["accuracy"]
        0.25
        >>> evaluation.interval["low"] <= evaluation.metrics["accuracy"] <= evaluation.interval["high"]
        True
    """

    examples: int
    metrics: dict[str, float]
    loss: float
    unlabeled: int = 0
    cut: int = 0
    trained_on: int = 0
    results: InitVar[Results | None] = None  # no field, so that `asdict` leaves the rows out

    def __post_init__(self, results: Results | None) -> None:
        object.__setattr__(self, "results", results)

    @property
    def judged(self) -> Results:
        """The task, the labelled rows and their predictions."""
        if (results := vars(self)["results"]) is None:
            raise AttributeError("this evaluation was read from a run, which stores no rows; evaluate again")
        return cast(Results, results)

    def as_json(self) -> dict[str, Any]:
        """Return the attributes and the properties, as `flagprompt evaluate --json` prints them."""
        names = ("interval", "macro_f1", "mean_absolute_error", "majority", "unseen_labels")
        return asdict(self) | {name: getattr(self, name) for name in names}

    @cached_property
    def macro_f1(self) -> float | None:
        """The mean of the labels' F1, in which a rare label counts as much as a common one."""
        task, rows, predictions = self.judged
        if not task.labels:
            return None
        return compute_metrics(task, judged_labels(task, predictions), rows, ["macro_f1"])["macro_f1"]

    @cached_property
    def mean_absolute_error(self) -> float | None:
        """For ordered labels and in a regression, how far a prediction is from the truth on average."""
        task, rows, predictions = self.judged
        return _mean_absolute_error(task, [each.forced for each in predictions], rows)

    @cached_property
    def interval(self) -> Interval:
        """The main `metric`'s 95% confidence interval, from `low` to `high`. It is wide when the rows are few."""
        task, rows, predictions = self.judged
        name = next((name for name in task.metric_names if name not in _WITHOUT_INTERVAL), "accuracy")
        groups: dict[str | int, Group] = defaultdict(list)
        for row, label in zip(rows, judged_labels(task, predictions), strict=True):
            groups[row.group or row.folded_digest()].append((label, row))
        value = compute_metrics(task, judged_labels(task, predictions), rows, [name])[name]
        shuffled = sorted(groups.values(), key=lambda group: group[0][1].folded_digest())
        low, high = confidence_interval(task, name, value, shuffled)
        return Interval(metric=name, low=low, high=high)

    @cached_property
    def majority(self) -> Majority | None:
        """The rows' commonest `label`, or in a regression their median, and the `metrics` of always giving it."""
        task, rows, _ = self.judged
        if task.is_regression:
            label, metrics = median(cast(float, row.label) for row in rows), {}
        elif task.labels:
            label = commonest_label(rows)
            metrics = compute_metrics(task, [label] * len(rows), rows, [*task.metric_names, "macro_f1"])
        else:
            return None
        error = _mean_absolute_error(task, [label] * len(rows), rows)
        return Majority(label=label, metrics=metrics | ({} if error is None else {"mean_absolute_error": error}))

    @cached_property
    def unseen_labels(self) -> dict[Label, int]:
        """The rows' labels that the predictor doesn't have, each with its number of rows. Those rows are misses."""
        task, rows, _ = self.judged
        return dict(Counter(label for row in rows for label in task.unseen_labels(row)).most_common())


def mean_loss(task: Task, rows: Sequence[Example], predictions: Sequence[Prediction]) -> float:
    """A row whose label the predictor doesn't have would make it infinite, and is left out."""
    pairs = zip(rows, predictions, strict=True)
    return fmean(_loss(task, row, prediction) for row, prediction in pairs if not task.unseen_labels(row))


def _loss(task: Task, example: Example, prediction: Prediction) -> float:
    shares, right = prediction.probabilities, example.right_labels
    if task.is_regression:
        return (cast(float, prediction.forced) - float(right[0])) ** 2
    if task.is_multi_label:
        return -sum(math.log(max(share if label in right else 1 - share, 1e-30)) for label, share in shares.items())
    return -math.log(max(sum(shares.get(label, 0) for label in right), 1e-30))


def _mean_absolute_error(task: Task, predicted: Sequence[Any], rows: Sequence[Example]) -> float | None:
    pairs = [(label, row.label) for label, row in zip(predicted, rows, strict=True)]
    if task.is_regression:
        return fmean(abs(label - true) for label, true in pairs)
    if task.label_values is None:
        return None
    values: dict[Any, float] = dict(zip(task.labels, task.label_values, strict=True))
    if label_numbers(task.labels) == task.label_values:  # then 3 stars has its place, though no training row had it
        unseen = {label for row in rows for label in task.unseen_labels(row)}
        values |= {label: number[0] for label in unseen if (number := label_numbers([label]))}
    errors = [abs(values[label] - values[true]) for label, true in pairs if label in values and true in values]
    return fmean(errors) if errors else None
