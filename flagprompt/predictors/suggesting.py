"""Active learning: which rows are most worth labelling next."""

from collections import Counter
from collections.abc import Hashable, Iterable

from flagprompt.errors import FlagpromptError
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.inputs import Input, as_example, as_rows
from flagprompt.tasks import Example, Prediction
from flagprompt.tasks.examples import FITS_NONE, OTHER_LANGUAGE
from flagprompt.tasks.sampling import sample_rows

# What each earlier pick of the same kind adds to a row's margin, which runs from 0 to 1.
_REPEAT_PENALTY = 0.1


def rows_to_label(
    predictor: Predictor, inputs: Iterable[Input], count: int = 20, sample: int = 2000, seed: int = 0
) -> list[tuple[Example, Prediction]]:
    """Pick the unlabeled rows that are most worth labelling next.

    This is margin sampling: the rows whose two likeliest labels are closest come first. For variety, a row is put back
    a little for each earlier one that lies between the same two labels.

    Args:
        predictor: The classifier so far.
        inputs: As for `Predictor.predict`. Rows that are labelled, blank, repeated or trained on are passed over.
        count: The most rows to return.
        sample: How many of the inputs to score, drawn at random.
        seed: The seed of that sample.

    Returns:
        Each picked row with its prediction, the most useful first.

    Raises:
        FlagpromptError: If the task is a regression, or no row is left to pick.

    Examples:
        >>> from flagprompt import rows_to_label, zero_shot
        >>> texts = ["I was charged twice.", "The parcel never came.", "Thank you!"]
        >>> picked = rows_to_label(zero_shot("examples/tickets/task.toml"), texts, count=2)
        >>> [example.fields["text"] in texts for example, prediction in picked]
        [True, True]
    """
    if predictor.task.is_regression:
        raise FlagpromptError("a regression run gives no probabilities by which to rank rows")
    examples = (as_example(predictor.task, item) for item in as_rows(predictor.task, inputs, with_labels=True))
    fresh = (row for row in examples if row.label is None and not predictor.was_trained_on(row))
    pool = {row.folded_digest(): row for row in sample_rows(fresh, sample, seed) if not row.is_blank}
    if not pool:
        raise FlagpromptError("every row has a label already, or was trained on")
    seen: Counter[Hashable] = Counter()
    ranked: list[tuple[float, int, Example, Prediction]] = []
    for example, prediction in sorted(predictor.stream(pool.values()), key=lambda result: _margin(result[1])):
        is_apart = prediction.doubt in (FITS_NONE, OTHER_LANGUAGE)
        kind = prediction.doubt if is_apart else frozenset(_top_two(prediction))
        ranked.append((_margin(prediction) + _REPEAT_PENALTY * seen[kind], len(ranked), example, prediction))
        seen[kind] += 1
    return [(example, prediction) for _, _, example, prediction in sorted(ranked)[:count]]


def _top_two(prediction: Prediction) -> list[Hashable]:
    return [*sorted(prediction.probabilities, key=lambda label: -prediction.probabilities[label])[:2]]


def _margin(prediction: Prediction) -> float:
    """The gap between the two likeliest labels, or in a multi-label task, between the least sure yes and no."""
    if prediction.label is None:  # the run can't read its language, and could once it had such rows
        return 0
    if isinstance(prediction.label, tuple):
        return abs(2 * (prediction.confidence or 0) - 1)
    first, second, *_ = sorted([*prediction.probabilities.values(), 0], reverse=True)
    return first - second
