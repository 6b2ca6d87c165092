"""From an estimator's `X` and `y` to a task and its examples."""

from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from flagprompt.classifier.inputs import Frame, as_frame, class_names, examples_of, text_columns
from flagprompt.classifier.targets import Targets
from flagprompt.errors import FlagpromptError
from flagprompt.options import FileOptions, TaskOptions
from flagprompt.tasks import Example, Task
from flagprompt.tasks.data.binding import given_columns
from flagprompt.tasks.data.columns import label_column
from flagprompt.tasks.data.infer_task import task_for_labels, with_columns


@dataclass(frozen=True)
class LabelledRows:
    frame: Frame
    targets: Targets
    files: FileOptions
    column: str | None  # the labels' own name
    class_names: dict[int, str]
    has_labels_inside: bool

    @classmethod
    def of(cls, X: Any, y: Any, files: FileOptions, task: Task | None = None) -> "LabelledRows":
        """Without `y`, the labels are a column of `X`."""
        frame, column, names, is_inside = as_frame(X), getattr(y, "name", None), {}, y is None
        if not frame.row_count:
            raise FlagpromptError("there are no rows")
        if is_inside:
            if not frame.is_named:
                raise FlagpromptError("this classifier requires y to be passed, but the target y is None")
            column = _label_column(frame, files, task)
            names = class_names(X, column)
            # Hugging Face marks a missing label with -1.
            y = [None if names and cell == -1 else cell for cell in frame.columns[column]]
        targets = Targets.of(y)
        if len(targets.cells) != frame.row_count:
            raise FlagpromptError(f"there are {frame.row_count} rows and {len(targets.cells)} labels")
        return cls(frame, targets, files, column if isinstance(column, str) else None, names, is_inside)

    def task(self, shape: TaskOptions) -> Task:
        files = replace(self.files, label_column=self.column) if self.has_labels_inside else self.files
        texts, is_pair = text_columns(self.frame, files, shape, self.has_labels_inside)
        task = task_for_labels(self.targets.cells, is_pair, shape.multi_label)
        task = structs.replace(task, labels=self.targets.columns or task.labels)
        task = task.described({label: name for label, name in self.class_names.items() if label in task.labels})
        return with_columns(task, texts if self.frame.is_named else [], [self.column] if self.column else [])

    def examples(self, task: Task) -> list[Example]:
        rows = zip(examples_of(task, self.frame, self.files.text_column), self.targets.cells, strict=True)
        return [replace(row, label=task.parse_cell(cell)) for row, cell in rows]


def _label_column(frame: Frame, files: FileOptions, task: Task | None) -> str:
    if files.label_column:
        return given_columns([files.label_column], frame.table, "label")[0]
    ways = [] if task is None else task.ways_to_hold(task.label)
    for name in (name for way in ways for name in way if name in frame.columns):
        return name
    return label_column([name for name in frame.columns if name not in files.text_column], frame.rows)
