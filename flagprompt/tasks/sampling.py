"""Few-shot samples."""

import heapq
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from flagprompt.errors import FlagpromptError
from flagprompt.io.cells import as_text
from flagprompt.tasks.examples import Example
from flagprompt.tasks.task import Task
from flagprompt.utils.reporting import counted, log


def sample_shots(task: Task, examples: Sequence[Example], shots: int, seed: int = 0) -> list[Example]:
    """Draw a few-shot sample, stratified by label.

    Regression rows count as two labels, split at their median, and a multi-label row counts as its first label.

    Args:
        task: The rows' task.
        examples: The rows to draw from. Those with no label are never drawn.
        shots: How many rows of each label to draw. A choice task gets that many in all.
        seed: The seed of the draw.

    Returns:
        The drawn rows, in their given order.

    Examples:
        >>> from flagprompt import read_labelled
        >>> task, rows = read_labelled("examples/tickets/train.csv")
        >>> len(sample_shots(task, rows, shots=2)) == 2 * len(task.labels)
        True
    """
    if shots < 1:
        raise FlagpromptError(f"shots must be at least 1, not {shots}")
    labelled = {index: example for index, example in enumerate(examples) if example.right_labels}
    strata: dict[str, list[int]] = defaultdict(list)
    for index, name in zip(labelled, strata_of(task, list(labelled.values())), strict=True):
        strata[name].append(index)

    generator = random.Random(seed)
    drawn: list[int] = []
    for name, indices in sorted(strata.items()):
        if len(indices) < shots:
            log.warning("the label %r has only %s, fewer than %d", name, counted(len(indices), "row"), shots)
        drawn += generator.sample(indices, min(shots, len(indices)))
    return [examples[index] for index in sorted(drawn)]


def with_only_shots(task: Task, examples: Sequence[Example], shots: int | None, seed: int) -> Sequence[Example]:
    """What the option `shots` leaves of the training rows. Unlabeled ones stay, as some methods learn from them."""
    if shots is None:
        return examples
    return sample_shots(task, examples, shots, seed) + [row for row in examples if row.label is None]


def strata_of(task: Task, rows: Sequence[Example]) -> list[str]:
    """The name of each labelled row's stratum, as `sample_shots` describes them."""
    if task.is_regression and rows:
        middle = median(values := [float(row.right_labels[0]) for row in rows])
        return ["high" if value > middle else "low" for value in values]
    return ["any" if task.is_choice else "".join(map(as_text, row.right_labels[:1])) for row in rows]


def sample_rows(examples: Iterable[Example], most: int, seed: int = 0) -> list[Example]:
    """Up to `most` rows, at random. The rows' order changes nothing, and only those drawn are held in memory."""
    return heapq.nsmallest(most, examples, key=lambda example: hash((example.digest(), seed)))
