"""Turns a table's rows into a task's examples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flagprompt.errors import FlagpromptError, listing, located, unknown
from flagprompt.io.tables import Table, name_of, read_table
from flagprompt.tasks.benchmarks.readers import READERS, Derived
from flagprompt.tasks.data.binding import Binding, describe
from flagprompt.tasks.data.hub_data import hub_split, read_hub
from flagprompt.tasks.data.label_sets import marked_labels
from flagprompt.tasks.examples import Choice, Dataset, Example, Label, as_text, check_choices, label_key, misaligned
from flagprompt.utils.memory import without_collection
from flagprompt.utils.reporting import counted, log

if TYPE_CHECKING:
    from flagprompt.tasks.task import Task


class FileRows:
    """A file's examples, read again each time that they are gone through, and so never all in memory."""

    def __init__(self, binding: Binding, source: str, table: Table) -> None:
        self.task, self.source, self._required, self._table = binding.task, source, binding.required, table
        self._with_labels = binding.with_labels
        with located(source):
            if not self._table.columns:
                raise FlagpromptError("the file has no rows")
            self._columns = binding.columns(self._table)
        self.description = f"{self._table.format}; {describe(self._columns)}"
        self.cell_names: list[str] = []  # the columns that a table of predictions repeats
        self._count = 0

    @classmethod
    def open(cls, binding: Binding, path: Path) -> FileRows:
        with located(name_of(path)):
            if (split := hub_split(path)) is not None:
                table = read_hub(binding.task, split)
            else:
                table = read_table(path, binding.is_header, binding.task.layout, binding.options.sheet)
        return cls(binding, name_of(path), table)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Example]:
        return self._examples([], with_cells=True)

    def check(self) -> FileRows:
        """Go through the file once, so that any fault in it shows before a model is loaded."""
        names: dict[str, Any] = {}
        for example in self._checked([], strict=True, with_cells=True):
            names |= example.cells
        self.cell_names = list(names)
        return self

    def load(self, strict: bool) -> Dataset:
        skipped: list[str] = []
        with without_collection():
            examples = list(self._checked(skipped, strict, with_cells=False))
        return Dataset(examples, self.source, self.description, skipped)

    def _checked(self, skipped: list[str], strict: bool, with_cells: bool) -> Iterator[Example]:
        empty, count = set(self.task.fields), 0
        for example in self._examples(skipped, with_cells):
            count += 1
            empty = empty and {name for name in empty if not example.fields[name].strip()}
            yield example
        self._count = count
        if len(skipped) > max(min(3, count), count // 50):
            raise FlagpromptError(f"{self.source}: too many rows don't match the header: {listing(skipped, 5)}")
        if not count:
            raise FlagpromptError(f"{self.source}: the file has no rows")
        if skipped and strict:
            raise misaligned(self.source, skipped)
        if skipped:
            log.warning("%s: skipped %s: %s", self.source, counted(len(skipped), "row"), listing(skipped, 10))
        for name in sorted(empty):
            log.warning("%s: %s is empty in every row", self.source, name)

    def _examples(self, skipped: list[str], with_cells: bool) -> Iterator[Example]:
        task, place = self.task, self.source
        try:
            for line, cells, fault in self._table.rows():
                if fault:
                    skipped.append(fault)
                    continue
                place = f"{self.source}, {line}"
                values = self._values(cells)
                for derived in _derive(task, {**cells, **values} if task.reader else values):
                    yield self._example(derived, cells if with_cells else None, place)
                place = self.source
        except FlagpromptError as error:
            raise FlagpromptError(f"{place}: {error}") from None

    def _values(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        """One row's cells under the task's names."""
        values: dict[str, Any] = {}
        for name, sources in self._columns.items():
            if len(sources) == 1 and sources[0] in cells:
                values[name] = cells[sources[0]]
            elif len(sources) > 1 and name == self.task.label:
                values[name] = marked_labels({column: cells.get(column) for column in sources})
            elif present := [cells[column] for column in sources if column in cells]:
                values[name] = " ".join(filter(None, map(as_text, present)))
            elif name in self._required:
                raise FlagpromptError(f"the row has no {sources[0]!r}")
        return values

    def _example(self, derived: Derived, cells: Mapping[str, Any] | None, place: str) -> Example:
        task, (texts, cell, choices, group, number) = self.task, derived
        fields = {name: _field_text(name, texts[name]) for name in task.fields}
        if cells is not None and number is not None:
            cells = {**number, **{f"{name}_text": fields[name] for name in fields}}
        if task.kind != "choice":
            label = task.parse_cell(cell) if self._with_labels else None
            return Example(fields, label, choices, group, number, place, cells or {})
        check_choices(choices)
        label = _right_answers(task, cell, choices) if self._with_labels else None
        example = Example(fields, label, choices, group, number, place, cells or {})
        task.target(example)  # raises if the right answer is not on offer
        return example


def _derive(task: Task, values: dict[str, Any]) -> list[Derived]:
    if task.reader is not None:
        try:
            return list(READERS[task.reader].derive({**values, "label": values.get(task.label)}))
        except KeyError as error:
            raise FlagpromptError(f"the row has no {error}, which the {task.reader} format needs") from None
        except (TypeError, AttributeError, IndexError) as error:
            raise FlagpromptError(f"the row is not in the {task.reader} format ({error})") from None
    group = as_text(values.get(task.group)) or None if task.group else None
    return [Derived(values, values.get(task.label), _choices(task, values) if task.choices else (), group)]


def _choices(task: Task, values: dict[str, Any]) -> tuple[Choice, ...]:
    cells = [values.get(name) for name in task.choices]
    if len(cells) == 1 and isinstance(cells[0], list):
        cells = cells[0]
    texts = [as_text(cell).strip() for cell in cells]
    return tuple(Choice(text, label) for text, label in zip(texts, task.labels or texts, strict=False) if text)


def _field_text(name: str, cell: Any) -> str:
    if type(cell) is str:
        return cell
    if isinstance(cell, list | dict):
        raise FlagpromptError(f"{name} holds a JSON {'list' if isinstance(cell, list) else 'object'}, not text")
    return as_text(cell)


def _right_answers(task: Task, cell: Any, choices: Sequence[Choice]) -> Label | tuple[Label, ...] | None:
    several = isinstance(cell, list)
    parsed = (_right_answer(task, item, choices) for item in (cell if several else [cell]))
    labels = tuple(dict.fromkeys(label for label in parsed if label is not None))
    return None if not labels else labels if several else labels[0]


def _right_answer(task: Task, cell: Any, choices: Sequence[Choice]) -> Label | None:
    if task.labels:
        return task.parse_label(cell)
    texts = [choice.text for choice in choices]
    if as_text(cell).strip() in texts:
        return as_text(cell).strip()
    by_key = {label_key(text): text for text in texts}
    if label_key(cell) not in {*by_key, "", "-1"}:
        raise unknown("answer", cell, texts)
    return by_key.get(label_key(cell))
