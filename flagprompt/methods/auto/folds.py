"""The labelled rows as arrays, split for stratified, grouped k-fold cross-validation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from flagprompt.errors import located
from flagprompt.predictors.base import Array
from flagprompt.tasks import Example, Task
from flagprompt.tasks.examples import Label
from flagprompt.tasks.kinds import Kind, OfAKind

_MOST_FOLDS = 10
_FOLDS_FOR_MANY_ROWS, _MANY_ROWS = 5, 1000
# Rows times labels. Past this only a sample is validated on, or time and memory would grow with their product.
_MOST_HELD_OUT_SCORES = 10_000_000


class Validation(NamedTuple):
    """The rows that get out-of-fold scores: all of them, unless rows and labels are both very many."""

    rows: Array  # [validated]: their indices
    targets: Array  # [validated, labels]
    weights: Array  # [validated]: class weights, under which every label counts the same, times `sample_weights`
    testable: Array  # [validated]: whether the row's label also occurs in another fold

    @property
    def is_one_shot(self) -> bool:
        """Whether most rows are the only one of their label, so that cross-validation can tell little."""
        return bool(self.testable.mean() < 0.5)


@dataclass(frozen=True)
class Folds(OfAKind):
    kind: Kind  # the task's
    targets: csr_array  # [rows, labels]
    groups: Array  # [rows]: a hash that rows share if they have the same text
    numbers: Array  # [rows]: each one's fold
    sample_weights: Array  # [rows]

    @classmethod
    def stratified(cls, task: Task, examples: Sequence[Example]) -> Self:
        """Each fold gets its share of each label, and rows with the same text share a fold."""
        targets, groups = _target_matrix(task, examples), np.array([row.folded_digest() for row in examples])
        _, first_of_group, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
        firsts = np.sort(first_of_group)
        most = targets[firsts].sum(axis=0).max() if task.is_single_label else len(firsts)
        count = int(min(max(most, 2), _MOST_FOLDS if len(firsts) < _MANY_ROWS else _FOLDS_FOR_MANY_ROWS))
        strata = targets.toarray()[:, 1] if task.is_regression else np.ravel(targets.argmax(axis=1))
        numbers = np.zeros(len(examples), dtype=int)
        numbers[firsts[np.argsort(strata[firsts], kind="stable")]] = np.arange(len(firsts)) % count
        weights = np.array([row.weight for row in examples], dtype=np.float32)
        return cls(task.kind, targets, groups, numbers[first_of_group[group_of_row]], weights / weights.mean())

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        """For each fold, two masks of what is in it: one over all the rows, and one over the validated ones."""
        for number in np.unique(self.numbers):
            in_fold = self.numbers == number
            yield in_fold, in_fold[self.validation.rows]

    @cached_property
    def counts(self) -> Array:
        """[labels]"""
        return self.targets.sum(axis=0)

    @cached_property
    def validation(self) -> Validation:
        # The lowest hashes are a random sample.
        rows = np.sort(np.argsort(self.groups, kind="stable")[: _MOST_HELD_OUT_SCORES // len(self.counts)])
        targets, numbers = self.targets[rows].toarray(), self.numbers[rows]
        weights, testable = np.ones(len(rows)), np.ones(len(rows), dtype=bool)
        if self.is_single_label:
            weights = targets @ (self.counts[self.counts > 0].mean() / np.maximum(self.counts, 1))
            for number in np.unique(numbers):
                elsewhere = self.targets[self.numbers != number].sum(axis=0)
                testable[numbers == number] = targets[numbers == number] @ elsewhere > 0
        return Validation(rows, targets, weights * self.sample_weights[rows], testable)


def _target_matrix(task: Task, examples: Sequence[Example]) -> csr_array:
    """[rows, labels]: `Task.target` of each row, which for plain labels is found without going through them all."""
    column_of: dict[Label, int] = {label: column for column, label in enumerate(task.labels)}
    cells: dict[tuple[int, int], float] = {}
    for index, row in enumerate(examples):
        if row.soft_label is None and all(label in column_of for label in row.right_labels):
            cells |= {(index, column_of[label]): 1.0 for label in row.right_labels}
        else:
            with located(row.place or "an example"):
                cells |= {(index, column): share for column, share in enumerate(task.target(row) or ())}
    places = np.array(list(cells), dtype=int).reshape(-1, 2).T
    return csr_array((list(cells.values()), tuple(places)), (len(examples), len(task.outcomes)), dtype=np.float32)
