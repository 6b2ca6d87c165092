"""A task, and its ways of getting rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import structs

from flagprompt.errors import FlagpromptError, listing
from flagprompt.io.cells import as_text
from flagprompt.io.frames import UNNAMED, as_table
from flagprompt.io.tables import options_for, refuse_unused
from flagprompt.options import FileOptions
from flagprompt.tasks.data.reading import FileRows
from flagprompt.tasks.definition import TaskDefinition
from flagprompt.tasks.examples import Dataset, Example, Label, loose_key
from flagprompt.tasks.label_sets import split_labels
from flagprompt.tasks.metrics import check_metric

Paths = str | Path | Sequence[str | Path]


class Task(TaskDefinition, frozen=True, kw_only=True, dict=True):
    """What is classified: the fields with text, the labels, the metrics, and the PVPs that turn a row into a cloze.

    Its attributes are the keys of a task file, which docs/tasks.md lists. `load_task` reads one.

    Attributes:
        name: What runs and reports call the task.
        fields: The columns with text, as the patterns name them.
        labels: Strings, whole numbers or booleans. Predictions come back in this form.
        kind: `single-label`, `multi-label`, `regression` or `choice`.
        ordered: Whether the labels are steps on a scale, such as 1 to 5 stars. `label_values` then has their numbers.
        pvps: The pattern-verbalizer pairs. A task with none gets patterns written from its labels' names.

    Raises:
        FlagpromptError: If a value has the wrong type, or doesn't fit the others.

    Examples:
        >>> from flagprompt import PVP
        >>> pvp = PVP("{text} It was {mask}.", {"negative": "terrible", "positive": "great"})
        >>> task = Task(name="reviews", fields=("text",), labels=("negative", "positive"), pvps=(pvp,))
        >>> task.examples([{"text": "A fine film.", "label": "Positive"}])[0].label
        'positive'
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        for metric in self.metrics:
            check_metric(metric, self.kind, self.labels)

    def read(
        self,
        path: Paths,
        options: FileOptions | None = None,
        *,
        strict: bool = False,
        with_labels: bool = True,
        keep_unseen: bool = False,
    ) -> Dataset:
        """Read a file's rows into memory.

        Args:
            path: A file, a folder or `hub:SPLIT`; or a list of them, whose rows are taken together.
            options: Where the file keeps what the task needs, if not under the task's own names.
            strict: Whether a row with the wrong number of fields is an error. If not, a few are skipped and reported.
            with_labels: Whether the labels are read.
            keep_unseen: Keep a label that the task doesn't have, for `evaluate` to count as a miss. If not, it is an
                error.

        Returns:
            A list of examples.
        """
        task = self.keeping_unseen() if keep_unseen else self
        parts = [FileRows.open(task, each, own, with_labels).load(strict) for each, own in with_options(path, options)]
        return Dataset.joined(parts)

    def stream(self, path: str | Path, options: FileOptions | None = None) -> FileRows:
        """Check a file, and leave its rows on disk for `Predictor.stream`. Their labels are not read.

        Args:
            path: A file, a folder or `hub:SPLIT`.
            options: As for `read`.

        Returns:
            The examples, which are read again each time that they are gone through.
        """
        return FileRows.open(self, Path(path), options or FileOptions(), with_labels=False).check()

    def examples(
        self, data: Any, with_labels: bool = True, options: FileOptions | None = None, keep_unseen: bool = False
    ) -> Sequence[Example]:
        """Turn rows that are in memory into examples, by the same rules as a file's.

        Args:
            data: A data frame, a Hugging Face data set, or a list of dictionaries, texts or tuples of texts.
                Examples are passed through, and those with no `place` get their index as one.
            with_labels: Whether the labels are read.
            options: The columns with the text and the label, if not the task's own.
            keep_unseen: As for `read`.

        Returns:
            A list of examples.
        """
        if isinstance(data, str | Path):
            raise FlagpromptError(f"expected a list of rows, not {data!r:.60}; a file is read with task.read")
        if isinstance(data, Sequence) and all(isinstance(row, Example) for row in data):
            if isinstance(data, Dataset) or all(row.place for row in data):
                return data
            return [replace(row, place=row.place or f"the data, row {index}") for index, row in enumerate(data)]
        table, options = as_table(data, keep_nested=bool(self.reader)), options or FileOptions()
        refuse_unused(options, "a table in memory")
        if table.format == UNNAMED and table.columns:
            if len(table.columns) != len(self.fields) != 1:
                raise FlagpromptError(f"each row needs a text for each of {listing(self.fields)}")
            options = replace(options, text_column=tuple(table.columns))
        task = self.keeping_unseen() if keep_unseen else self
        return list(FileRows(task, "the data", table, options, with_labels)) if table.columns else []

    def keeping_unseen(self) -> Task:
        """This task as a reader of rows to evaluate on, which keeps a class that it doesn't have as text."""
        return _OpenTask(**structs.asdict(self)) if self.has_classes else self


class _OpenTask(Task, frozen=True, kw_only=True, dict=True):
    def parse_label(self, cell: Any) -> Label | None:
        try:
            return super().parse_label(cell)
        except FlagpromptError:
            text = " ".join(as_text(self.single_label(cell)).split())
            return self._spellings.setdefault(loose_key(text), text)

    def parse_cell(self, cell: Any) -> Label | tuple[Label, ...] | None:
        known = super().parse_cell(cell)
        if not isinstance(known, tuple):
            return known
        given = map(self.parse_label, split_labels(cell, self.has_label))
        return tuple(dict.fromkeys([*known, *(label for label in given if label is not None)]))

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """The first of each unseen label's."""
        return {}


def with_options(path: Paths, options: FileOptions | None) -> list[tuple[Path, FileOptions]]:
    """Each path, with those of the options that are meant for it."""
    paths = [Path(path)] if isinstance(path, str | Path) else list(map(Path, path))
    if not paths:
        raise FlagpromptError("there is no file to read")
    return [(each, options_for([each], options or FileOptions(), paths)) for each in paths]
