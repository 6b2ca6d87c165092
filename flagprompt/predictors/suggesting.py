"""Which rows are most worth labelling next."""

from collections import Counter
from collections.abc import Hashable, Iterable

from flagprompt.errors import FlagpromptError
from flagprompt.predictors.base import Input, Predictor, as_example
from flagprompt.tasks import Example, Prediction
from flagprompt.tasks.examples import FITS_NONE
from flagprompt.tasks.sampling import sample_rows

# What each earlier pick of the same kind adds to a row's margin, which runs from 0 to 1.
_REPEAT_PENALTY = 0.1


def rows_to_label(
    predictor: Predictor, inputs: Iterable[Input], count: int = 20, sample: int = 2000, seed: int = 0
) -> list[tuple[Example, Prediction]]:
    """The closest calls in a sample of the unlabeled rows, spread over the pairs of labels that they lie between."""
    if predictor.task.is_regression:
        raise FlagpromptError("a regression run gives no probabilities by which to rank rows")
    examples = (as_example(predictor.task, item) for item in inputs)
    fresh = (row for row in examples if row.label is None and not predictor.was_trained_on(row))
    pool = {row.folded_digest(): row for row in sample_rows(fresh, sample, seed) if not row.is_blank}
    if not pool:
        raise FlagpromptError("every row has a label already, or was trained on")
    seen: Counter[Hashable] = Counter()
    ranked: list[tuple[float, int, Example, Prediction]] = []
    for example, prediction in sorted(predictor.stream(pool.values()), key=lambda result: _margin(result[1])):
        kind = FITS_NONE if prediction.doubt == FITS_NONE else frozenset(_top_two(prediction))
        ranked.append((_margin(prediction) + _REPEAT_PENALTY * seen[kind], len(ranked), example, prediction))
        seen[kind] += 1
    return [(example, prediction) for _, _, example, prediction in sorted(ranked)[:count]]


def _top_two(prediction: Prediction) -> list[Hashable]:
    return [*sorted(prediction.probabilities, key=lambda label: -prediction.probabilities[label])[:2]]


def _margin(prediction: Prediction) -> float:
    if isinstance(prediction.label, tuple):
        return abs(2 * (prediction.confidence or 0) - 1)
    first, second, *_ = sorted([*prediction.probabilities.values(), 0], reverse=True)
    return first - second
