"""From an estimator's `X` and `y` to a task and its examples, by the same rules as a file's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from flagprompt.classifier.targets import Targets
from flagprompt.errors import FlagpromptError
from flagprompt.io.cells import Row, as_text
from flagprompt.io.frames import UNNAMED, as_table
from flagprompt.options import FileOptions, TaskOptions
from flagprompt.tasks import Example, Task
from flagprompt.tasks.data.columns import is_numbered
from flagprompt.tasks.data.infer_task import HeldTable, infer_task
from flagprompt.tasks.data.reading import FileRows


class LabelledRows:
    """`X` as a table, with `y` as one more column. Without `y`, the labels are in it already."""

    def __init__(self, X: Any, y: Any, files: FileOptions) -> None:
        self._table, self._files = as_table(X), files
        self._features = features if isinstance(features := getattr(X, "features", None), dict) else {}
        self._rows, self._given = list(self._table.rows()), None if y is None else Targets.of(y)
        if not self._rows:
            raise FlagpromptError("there are no rows")
        if self._given is not None:
            self._add_column(getattr(y, "name", None), self._given.cells)
        elif self._table.format == UNNAMED:
            raise FlagpromptError("this classifier requires y to be passed, but the target y is None")
        for row, name in ((row, name) for name in self._features if self._class_names(name) for row in self._rows):
            row.cells[name] = None if row.cells[name] == -1 else row.cells[name]  # Hugging Face's missing label

    def infer_task(self, shape: TaskOptions, descriptions: Mapping[Any, str]) -> Task:
        if self._table.format == UNNAMED and shape.pair is None:
            shape = replace(shape, pair=len(self._files.text_column) == 2)
        table, names = HeldTable("X", self._table, self._files, shape), self._given.columns if self._given else ()
        # scikit-learn's scorers count the classes of y, so its spellings are not merged.
        task, [labels] = infer_task([table], shape.multi_label, {}, [*descriptions, *names], self._given is not None)
        named = {label: name for label, name in self._class_names(labels[0]).items() if label in task.labels}
        columns = {name: ways for name, ways in task.columns.items() if not is_numbered(ways[0][0])}
        self._files = replace(self._files, text_column=tuple(table.texts))
        return structs.replace(task, labels=names or task.labels, columns=columns).described(named)

    def examples(self, task: Task) -> list[Example]:
        return list(self._bound(task, with_labels=True))

    def targets(self, task: Task) -> Targets:
        if self._given is not None:
            return self._given
        if not (columns := self._bound(task, with_labels=False).label_columns):
            raise FlagpromptError("no column looks like the label; name it with label_column, or give y")
        if len(columns) > 1:
            return Targets.of([[row.cells.get(name) for name in columns] for row in self._rows], columns)
        return Targets.of([row.cells.get(columns[0]) for row in self._rows])

    def _bound(self, task: Task, with_labels: bool) -> FileRows:
        return FileRows(task, "X", self._table, self._files, with_labels)

    def _add_column(self, name: Any, cells: list[Any]) -> None:
        if len(cells) != len(self._rows):
            raise FlagpromptError(f"there are {len(self._rows)} rows and {len(cells)} labels")
        # A column of X that is y itself would give the labels away.
        texts, columns = list(map(as_text, cells)), self._table.columns
        columns = [one for one in columns if [as_text(row.cells.get(one)) for row in self._rows] != texts] or columns
        is_own_name = isinstance(name, str) and name.strip() and name not in columns
        name = name if is_own_name else f"column {len(self._table.columns) + 1}"
        if self._table.format == UNNAMED or (len(columns) == 1 and not self._files.text_column):
            self._files = replace(self._files, text_column=tuple(columns))
        self._rows = [Row(row.place, row.cells | {name: cell}) for row, cell in zip(self._rows, cells, strict=True)]
        self._files = replace(self._files, label_column=name)
        self._table = replace(self._table, columns=[*columns, name], rows=self._rows.__iter__)

    def _class_names(self, column: str) -> dict[int, str]:
        """A Hugging Face data set numbers its labels, and keeps their names apart."""
        feature = self._features.get(column)
        return dict(enumerate(getattr(getattr(feature, "feature", feature), "names", [])))
