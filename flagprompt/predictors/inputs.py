"""The forms in which a caller may give rows, and their weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flagprompt.errors import FlagpromptError
from flagprompt.tasks import Example, Task

# An example, a mapping of the task's fields, their texts in order, or the text of a task with one field.
Input = Example | Mapping[str, str] | Sequence[str] | str


def as_rows(task: Task, inputs: Iterable[Input], with_labels: bool = False) -> Iterable[Input]:
    """Going through a data frame or a dictionary of columns would give the columns' names, so those are read first."""
    if isinstance(inputs, str):
        raise FlagpromptError("give a list of inputs, not one text")
    is_table = isinstance(inputs, Mapping) or hasattr(inputs, "columns")
    return task.examples(inputs, with_labels) if is_table else inputs


def as_example(task: Task, item: Input) -> Example:
    """The input as an `Example` of the task."""
    if isinstance(item, Example):
        return item
    texts = [item] if isinstance(item, str) else item
    if isinstance(item, Mapping):
        texts = [item.get(name) for name in task.fields]  # type: ignore[misc]
    if isinstance(texts, Sequence) and [isinstance(text, str) for text in texts] == [True] * len(task.fields):
        return Example(dict(zip(task.fields, texts, strict=True)))
    raise FlagpromptError(f"each input needs text for the fields {', '.join(task.fields)}; got {item!r:.80}")


def checked_weights(sample_weight: Any, rows: int) -> NDArray[np.float64]:
    """[rows]: finite numbers, none below 0."""
    try:
        weights = np.array(sample_weight, dtype=float)
    except TypeError, ValueError:
        raise FlagpromptError(f"sample_weight must be a number for each row, not {sample_weight!r:.60}") from None
    if weights.shape != (rows,):
        raise FlagpromptError(f"sample_weight needs a number for each of {rows:,} rows, and has shape {weights.shape}")
    for index in np.flatnonzero(~np.isfinite(weights) | (weights < 0)):
        raise FlagpromptError(
            f"sample_weight must be finite and at least 0, and is {weights[index]:g} at index {index}"
        )
    return weights
