"""The labelled rows as arrays, dealt into folds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from flagprompt.predictors.base import Array
from flagprompt.tasks import Example, Task
from flagprompt.tasks.examples import as_text

_MOST_FOLDS = 10
_FOLDS_FOR_MANY_ROWS, _MANY_ROWS = 5, 1000


def in_turns(task: Task, examples: Sequence[Example]) -> list[Example]:
    """The distinct rows, with the labels taking turns, so that the first few hundred are a sample of every label.

    A repeated row would be its own witness in cross-validation. The order that the rows came in changes nothing.
    """
    distinct = {(row.digest(), as_text(row.label)): row for row in examples}
    seen: Counter[str] = Counter()
    turns = {}
    for key in sorted(distinct):
        label = "" if task.kind == "regression" else key[1]
        seen[label] += 1
        turns[key] = (seen[label], label)
    return [distinct[key] for key in sorted(distinct, key=turns.__getitem__)]


@dataclass(frozen=True)
class Folds:
    kind: str  # the task's
    targets: Array  # [rows, labels]
    numbers: Array  # [rows]: each one's fold

    @classmethod
    def stratified(cls, task: Task, examples: Sequence[Example]) -> Self:
        """Each fold gets its share of each label, so that leaving one out doesn't tilt the others."""
        targets = np.array([task.target(example) for example in examples], dtype=np.float32)
        most = targets.sum(axis=0).max() if task.kind == "single-label" else len(examples)
        count = int(min(max(most, 2), _MOST_FOLDS if len(examples) < _MANY_ROWS else _FOLDS_FOR_MANY_ROWS))
        order = np.argsort(targets[:, 1] if task.kind == "regression" else targets.argmax(axis=1), kind="stable")
        return cls(task.kind, targets, np.argsort(order) % count)

    def __iter__(self) -> Iterator[Array]:
        """For each fold, [rows]: whether a row is in it."""
        return (self.numbers == number for number in np.unique(self.numbers))

    @cached_property
    def counts(self) -> Array:
        """[labels]"""
        return self.targets.sum(axis=0)

    @cached_property
    def balance(self) -> Array:
        """[rows]: weights under which every label has the same say."""
        if self.kind != "single-label":
            return np.ones(len(self.targets))
        return self.targets @ (self.counts[self.counts > 0].mean() / np.maximum(self.counts, 1))

    @cached_property
    def testable(self) -> Array:
        """[rows]: whether a row's label is still known when the row is left out."""
        if self.kind != "single-label":
            return np.ones(len(self.targets), dtype=bool)
        return self.targets @ self.counts > 1
