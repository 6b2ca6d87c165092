"""Labels as the caller gave them, so that predictions come back in the same form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.utils.validation import column_or_1d

from flagprompt.io.frames import as_list
from flagprompt.predictors.base import Array
from flagprompt.tasks import Label, Task
from flagprompt.tasks.examples import label_key
from flagprompt.tasks.label_sets import from_vector, split_labels, vector_length


@dataclass(frozen=True)
class Targets:
    cells: list[Any]  # for each row, a label, a list of them, or None
    columns: tuple[Any, ...] = ()  # set if they came as a matrix of ones and zeros
    classes: Array = field(default_factory=lambda: np.zeros(0))

    @classmethod
    def of(cls, y: Any, names: Sequence[Any] = ()) -> Self:
        y = y.toarray() if issparse(y) else y
        if len(getattr(y, "shape", ())) == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        cells = as_list(y)
        if not (length := len(names) or (any(isinstance(cell, list) for cell in cells) and vector_length(cells))):
            return cls(cells)
        columns = tuple(names or getattr(y, "columns", range(length)))
        return cls([from_vector(cell, columns) for cell in cells], columns)

    def summary(self, task: Task) -> Self:
        """With `classes` in scikit-learn's order, and without the rows."""
        items = [item for cell in self.cells for item in (split_labels(cell) if task.is_multi_label else [cell])]
        # The task has 1 where the caller had 1.0, and text where it had 0.5.
        floats = {label_key(item): item for item in items if isinstance(item, float)}
        labels = [floats.get(label_key(label), label) for label in task.labels]
        if len({isinstance(label, str) for label in labels}) > 1:
            return replace(self, cells=[], classes=np.array(labels, dtype=object))
        return replace(self, cells=[], classes=np.array(self.columns or sorted(labels)))

    def stored(self) -> dict[str, Any]:
        return {"classes": self.classes.tolist(), "is_matrix": bool(self.columns)}

    @classmethod
    def restored(cls, stored: dict[str, Any] | None, task: Task) -> Self:
        classes = list(task.labels) if stored is None else stored["classes"]
        return cls(classes, tuple(classes) if stored and stored["is_matrix"] else ())

    def in_order(self, task: Task) -> list[Any]:
        """The task's own label for each of `classes`."""
        return [task.parse_label(label) for label in self.classes.tolist()]

    def as_given(self, task: Task, chosen: Sequence[tuple[Label, ...] | None]) -> Array:
        """`chosen` has each row's labels, or None where it gets none."""
        order = self.in_order(task)
        if self.columns:
            return np.array([[label in (row or ()) for label in order] for row in chosen], dtype=int).reshape(
                -1, len(order)
            )
        given = dict(zip(order, self.classes.tolist(), strict=True))
        if not task.is_multi_label and None not in chosen:
            return np.array([given[row[0]] for row in chosen if row], dtype=self.classes.dtype)
        rows = [None if row is None else [given[label] for label in row] for row in chosen]
        return np.fromiter(rows if task.is_multi_label else (row and row[0] for row in rows), dtype=object)
