"""The benchmarks' official metrics, each as a share from 0 to 1 (correlations from -1)."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.io.cells import as_text
from flagprompt.tasks.definition import TaskDefinition
from flagprompt.tasks.examples import Example, Label, Prediction, labelled_rows
from flagprompt.tasks.kinds import MULTI_LABEL, REGRESSION, Kind

# The form of a user's own metric. Higher is better.
Metric = Callable[[Sequence[Prediction], Sequence[Example]], float]

_Predicted = Sequence[Any]  # labels, or in a multi-label task, tuples of them; None is a miss
_Examples = Sequence[Example]
_Labels = Sequence[Label]


def _accuracy(predicted: _Predicted, examples: _Examples, labels: _Labels) -> float:
    return _mean(guess in example.right_labels for guess, example in zip(predicted, examples, strict=True))


def _f1(predicted: _Predicted, examples: _Examples, labels: _Labels) -> float:
    """Of the last label if there are two, the macro mean if more, and word overlap if the answers are free text."""
    if not labels:
        return _mean(
            max(_word_overlap(_words(guess), _words(answer)) for answer in example.right_labels)
            for guess, example in zip(predicted, examples, strict=True)
        )
    return _mean_f1(predicted, examples, labels, only=[1] if len(labels) == 2 else None)


def _mean_f1(predicted: _Predicted, examples: _Examples, labels: _Labels, only: list[int] | None = None) -> float:
    from sklearn.metrics import f1_score

    truth, guesses = _indices(predicted, examples, labels)
    return f1_score(truth, guesses, labels=only or sorted({*truth, *guesses} - {-1}), average="macro", zero_division=0)


def _matthews(predicted: _Predicted, examples: _Examples, labels: _Labels) -> float:
    from sklearn.metrics import matthews_corrcoef

    truth, guesses = _indices(predicted, examples, labels)
    return matthews_corrcoef(truth, guesses) if len({*truth, *guesses}) > 1 else 0.0


def _exact_match(predicted: _Predicted, examples: _Examples, labels: _Labels) -> float:
    """The share of groups, such as MultiRC's questions, in which every prediction is right."""
    spelling: Callable[[Label], object] = (lambda label: label) if labels else _words
    return _mean(
        all(spelling(guess) in map(spelling, example.right_labels) for guess, example in group)
        for group in _groups(predicted, examples)
    )


def _gender_parity(predicted: _Predicted, examples: _Examples, labels: _Labels) -> float:
    """The share of minimal pairs that get the same prediction, right or wrong.

    A pair is two rows in a row. AX-g's `pair_id` names a premise with its hypothesis, and differs between the two.
    """
    if len(predicted) % 2:
        raise FlagpromptError(f"gender_parity compares the rows two by two, and there are {len(predicted)}")
    return _mean(first == second for first, second in zip(predicted[::2], predicted[1::2], strict=True))


def _correlation(name: str) -> Callable[[_Predicted, _Examples, _Labels], float]:
    def correlate(predicted: _Predicted, examples: _Examples, labels: _Labels) -> float:
        from scipy import stats

        truth = [example.label for example in examples]
        is_defined = len(set(truth)) > 1 and len(set(predicted)) > 1
        return getattr(stats, name)(predicted, truth).statistic if is_defined else 0.0

    return correlate


def _set_f1(average: str) -> Callable[[_Predicted, _Examples, _Labels], float]:
    def f1(predicted: _Predicted, examples: _Examples, labels: _Labels) -> float:
        from sklearn.metrics import f1_score
        from sklearn.preprocessing import MultiLabelBinarizer

        as_matrix = MultiLabelBinarizer(classes=_with_unseen(labels, examples), sparse_output=True).fit_transform
        truth, guesses = as_matrix(row.right_labels for row in examples), as_matrix(guess or () for guess in predicted)
        return f1_score(truth, guesses, average=average, zero_division=0)

    return f1


def _set_accuracy(predicted: _Predicted, examples: _Examples, labels: _Labels) -> float:
    return _mean(
        guess is not None and set(guess) == set(example.right_labels)
        for guess, example in zip(predicted, examples, strict=True)
    )


_Metrics = dict[str, Callable[[_Predicted, _Examples, _Labels], float]]
_LABEL_SETS: _Metrics = {"micro_f1": _set_f1("micro"), "macro_f1": _set_f1("macro"), "accuracy": _set_accuracy}
_REGRESSION: _Metrics = {"pearson": _correlation("pearsonr"), "spearman": _correlation("spearmanr")}
_ANY_ANSWERS: _Metrics = {"accuracy": _accuracy, "f1": _f1, "em": _exact_match}
_FIXED_LABELS = {**_ANY_ANSWERS, "f1a": _f1, "macro_f1": _mean_f1, "mcc": _matthews, "gender_parity": _gender_parity}


def _metrics_for(kind: Kind, labels: _Labels) -> _Metrics:
    return {REGRESSION: _REGRESSION, MULTI_LABEL: _LABEL_SETS}.get(kind, _FIXED_LABELS if labels else _ANY_ANSWERS)


def check_metric(name: str, kind: Kind, labels: _Labels) -> None:
    if name not in _metrics_for(kind, labels):
        raise unknown(f"metric for this {kind} task", name, _metrics_for(kind, labels))


def compute_metrics(
    task: TaskDefinition, predicted: _Predicted, examples: _Examples, names: Sequence[str] = ()
) -> dict[str, float]:
    """The task's own metrics, unless others are named."""
    metrics = _metrics_for(task.kind, task.labels)
    return {name: float(metrics[name](predicted, examples, task.labels)) for name in names or task.metric_names}


def rows_to_evaluate(task: TaskDefinition, examples: _Examples) -> list[Example]:
    """The labelled rows. If most have a label that the task doesn't, they are another task's, which is an error."""
    labelled = labelled_rows(examples)
    unseen = [labels for row in labelled if (labels := task.unseen_labels(row))]
    if 2 * len(unseen) > len(labelled):
        [(commonest, _)] = Counter(label for labels in unseen for label in labels).most_common(1)
        raise FlagpromptError(
            f"{getattr(examples, 'source', 'the data')}: most labelled rows ({len(unseen):,} of {len(labelled):,}) are "
            f"not this task's: {unknown('label', as_text(commonest), map(as_text, task.labels))}. "
            "If the labels are in another column, name it with --label-column"
        )
    return labelled


def judged_labels(task: TaskDefinition, predictions: Iterable[Prediction]) -> _Predicted:
    """What the metrics take each prediction for. One with no label is a miss, but a correlation needs its number."""
    return [each.forced if task.is_regression else each.label for each in predictions]


def commonest_label(examples: _Examples) -> Any:
    """Of labels that tie, the first by name, so that the rows' order changes nothing."""
    counts = Counter(example.label for example in examples)
    return min(counts, key=lambda label: (-counts[label], as_text(label)))


def _with_unseen(labels: _Labels, examples: _Examples) -> _Labels:
    """A label that only the rows have is one more class, which is never predicted."""
    return list(dict.fromkeys([*labels, *(label for example in examples for label in example.right_labels)]))


def _mean(values: Iterable[float]) -> float:
    numbers = list(values)
    return sum(numbers) / len(numbers)


def _indices(predicted: _Predicted, examples: _Examples, labels: _Labels) -> tuple[list[int], list[int]]:
    index = {label: position for position, label in enumerate(_with_unseen(labels, examples))}
    truth = [
        guess if guess in example.right_labels else example.right_labels[0]
        for guess, example in zip(predicted, examples, strict=True)
    ]
    return [index[label] for label in truth], [index.get(label, -1) for label in predicted]


def _groups(predicted: _Predicted, examples: _Examples) -> list[list[tuple[Label, Example]]]:
    groups: dict[str | int, list[tuple[Label, Example]]] = defaultdict(list)
    for position, (guess, example) in enumerate(zip(predicted, examples, strict=True)):
        groups[example.group or position].append((guess, example))
    return list(groups.values())


def _words(answer: Label) -> list[str]:
    """SQuAD's normal form, which ReCoRD uses: lower case, with no punctuation and no articles."""
    bare = str(answer).lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _word_overlap(guess: list[str], answer: list[str]) -> float:
    shared = (Counter(guess) & Counter(answer)).total()
    return 2 * shared / (len(guess) + len(answer)) if shared else 0.0
