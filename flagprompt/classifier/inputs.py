"""Turns lists, arrays, data frames and Hugging Face data sets into texts and label cells."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from flagprompt.errors import FlagpromptError, listing
from flagprompt.io.tables import Row, Table
from flagprompt.options import FileOptions, TaskOptions
from flagprompt.tasks import Example, Task
from flagprompt.tasks.data.binding import Binding
from flagprompt.tasks.data.infer_task import find_texts
from flagprompt.tasks.data.reading import FileRows


class Frame(NamedTuple):
    """Named columns. Those that came without names are numbered, and all hold text."""

    columns: dict[str, list[Any]]
    is_named: bool

    @property
    def row_count(self) -> int:
        return max(map(len, self.columns.values()), default=0)

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, cells, strict=True)) for cells in zip(*self.columns.values(), strict=True)]

    @property
    def table(self) -> Table:
        rows = [Row(f"row {number}", cells) for number, cells in enumerate(self.rows)]
        return Table("in memory", list(self.columns), lambda: iter(rows))


def as_list(values: Any) -> list[Any]:
    """Python's own types, with None for whatever stands for a missing value."""
    if (
        isinstance(values, str | bytes)
        or issparse(values)
        or not (hasattr(values, "__iter__") or hasattr(values, "__array__"))
    ):
        raise FlagpromptError(
            f"expected a list of rows, not {'a sparse matrix' if issparse(values) else repr(values)[:60]}"
        )
    if hasattr(values, "isna"):  # pandas
        values = values.astype(object).where(values.notna(), None)
    items = np.asarray(values).tolist() if hasattr(values, "__array__") else values
    plain = (item.tolist() if isinstance(item, np.generic | np.ndarray) else item for item in items)
    return [None if isinstance(item, float) and np.isnan(item) else item for item in plain]


def as_frame(data: Any) -> Frame:
    if isinstance(data, Frame):
        return data
    if isinstance(data, Mapping):
        return Frame({str(name): as_list(cells) for name, cells in data.items()}, True)
    names = list(getattr(data, "column_names", getattr(data, "columns", [])))
    if names and all(isinstance(name, str) for name in names):
        return Frame({name: as_list(data[name]) for name in names}, True)
    rows = as_list(data)
    if rows and all(isinstance(row, Mapping) for row in rows):
        return Frame(
            {name: [row.get(name) for row in rows] for name in dict.fromkeys(n for row in rows for n in row)}, True
        )
    rows = [row if isinstance(row, list | tuple) else [row] for row in rows]
    if len(widths := set(map(len, rows))) > 1 or widths == {0}:
        raise FlagpromptError(f"every row needs the same number of texts, and they have {listing(sorted(widths))}")
    for cell in (cell for row in rows for cell in row):
        if not isinstance(cell, str | None):
            raise FlagpromptError(f"the rows must be text, and one holds {cell!r:.60}")
    return Frame({f"column {number + 1}": list(cells) for number, cells in enumerate(zip(*rows, strict=True))}, False)


def text_columns(frame: Frame, files: FileOptions, shape: TaskOptions, has_labels: bool) -> tuple[list[str], bool]:
    """The columns with the text, and whether they are a pair. Two texts with no names are a pair by default."""
    if frame.is_named and (has_labels or files.text_column or len(frame.columns) > 1):
        return find_texts(frame.table, frame.rows, files, shape)
    if shape.pair and len(frame.columns) != 2:
        raise FlagpromptError(f"a pair is two texts, and these rows have {len(frame.columns)}")
    return list(frame.columns), len(frame.columns) == 2 and shape.pair is not False


def examples_of(task: Task, frame: Frame, text_column: Sequence[str] = ()) -> list[Example]:
    """The rows' texts, with no labels."""
    if not frame.row_count:
        return []
    if not frame.is_named:
        if len(task.fields) > 1 and len(frame.columns) != len(task.fields):
            raise FlagpromptError(f"each row needs a text for each of {listing(task.fields)}")
        text_column = list(frame.columns)
    binding = Binding(task, FileOptions(text_column=tuple(text_column)), with_labels=False)
    return list(FileRows(binding, "X", frame.table))


def class_names(data: Any, column: str) -> dict[int, str]:
    """A Hugging Face data set numbers its labels, and keeps their names apart."""
    feature = getattr(data, "features", {}).get(column)
    return dict(enumerate(getattr(getattr(feature, "feature", feature), "names", [])))
