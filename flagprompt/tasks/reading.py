"""Turns a table's rows into a task's examples."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flagprompt.errors import FlagpromptError, listing, located, unknown
from flagprompt.reporting import counted, log
from flagprompt.tasks.binding import Binding, describe
from flagprompt.tasks.examples import Choice, Dataset, Example, Label, as_text, label_key, misaligned
from flagprompt.tasks.hub_data import hub_split, read_hub
from flagprompt.tasks.label_sets import marked_labels
from flagprompt.tasks.readers import READERS, Derived
from flagprompt.tasks.tables import Table, name_of, read_table

if TYPE_CHECKING:
    from flagprompt.tasks.task import Task

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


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
        return self._examples([])

    def check(self) -> FileRows:
        """Go through the file once, so that any fault in it shows before a model is loaded."""
        for _ in self._checked([], strict=True):
            pass
        return self

    def load(self, strict: bool) -> Dataset:
        skipped: list[str] = []
        return Dataset(list(self._checked(skipped, strict)), self.source, self.description, skipped)

    def _checked(self, skipped: list[str], strict: bool) -> Iterator[Example]:
        names: dict[str, Any] = {}
        empty, count = set(self.task.fields), 0
        for example in self._examples(skipped):
            count += 1
            names |= example.cells
            empty = empty and {name for name in empty if not example.fields[name].strip()}
            yield example
        self._count, self.cell_names = count, list(names)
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

    def _examples(self, skipped: list[str]) -> Iterator[Example]:
        place = self.source
        try:
            for row in self._table.rows():
                if row.fault:
                    skipped.append(row.fault)
                    continue
                place = f"{self.source}, {row.place}"
                yield from _examples(self.task, self._values(row.cells), row.cells, place, self._with_labels)
                place = self.source
        except FlagpromptError as error:
            raise FlagpromptError(f"{place}: {error}") from None

    def _values(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        """One row's cells under the task's names."""
        values: dict[str, Any] = {}
        for name, sources in self._columns.items():
            present = [cells[column] for column in sources if column in cells]
            if not present and name in self._required:
                raise FlagpromptError(f"the row has no {sources[0]!r}")
            if len(sources) > 1 and name == self.task.label:
                values[name] = marked_labels({column: cells.get(column) for column in sources})
            elif present:
                values[name] = present[0] if len(sources) == 1 else " ".join(filter(None, map(as_text, present)))
        return values


def _examples(
    task: Task, values: dict[str, Any], cells: Mapping[str, Any], place: str, with_labels: bool
) -> Iterator[Example]:
    for derived in _derive(task, {**cells, **values} if task.reader else values):
        if task.kind == "choice" and not derived.choices:
            raise FlagpromptError("the row has no answers to choose from")
        fields = {name: _field_text(name, derived.fields[name]) for name in task.fields}
        label = _parse_labels(task, derived.label, derived.choices) if with_labels else None
        shown = cells if derived.id is None else {**derived.id, **{f"{name}_text": fields[name] for name in fields}}
        example = Example(fields, label, derived.choices, derived.group, derived.id, place, shown)
        if task.kind == "choice":
            task.target(example)  # raises if the right answer is not on offer
        yield example


def _derive(task: Task, values: dict[str, Any]) -> list[Derived]:
    if task.reader is not None:
        try:
            return list(READERS[task.reader].derive({**values, "label": values.get(task.label)}))
        except KeyError as error:
            raise FlagpromptError(f"the row has no {error}, which the {task.reader} format needs") from None
        except (TypeError, AttributeError, IndexError) as error:
            raise FlagpromptError(f"the row is not in the {task.reader} format ({error})") from None
    cells = [values.get(name) for name in task.choices]
    if len(cells) == 1 and isinstance(cells[0], list):
        cells = cells[0]
    texts = [as_text(cell).strip() for cell in cells]
    choices = tuple(Choice(text, label) for text, label in zip(texts, task.labels or texts, strict=False) if text)
    return [Derived(values, values.get(task.label), choices, as_text(values.get(task.group or "")) or None)]


def _field_text(name: str, cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise FlagpromptError(f"{name} holds a JSON {'list' if isinstance(cell, list) else 'object'}, not text")
    text = as_text(cell)
    # JSON can spell half of an emoji, which no tokenizer accepts.
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)


def _parse_labels(task: Task, cell: Any, choices: Sequence[Choice]) -> Label | tuple[Label, ...] | None:
    if task.kind == "multi-label":
        return task.parse_label_set(cell)
    several = task.kind == "choice" and isinstance(cell, list)
    parsed = (_parse_label(task, item, choices) for item in (cell if several else [cell]))
    labels = tuple(dict.fromkeys(label for label in parsed if label is not None))
    return None if not labels else labels if several else labels[0]


def _parse_label(task: Task, cell: Any, choices: Sequence[Choice]) -> Label | None:
    if task.kind != "choice" or task.labels:
        return task.parse_label(cell)
    texts = [choice.text for choice in choices]
    if as_text(cell).strip() in texts:
        return as_text(cell).strip()
    by_key = {label_key(text): text for text in texts}
    if label_key(cell) not in {*by_key, "", "-1"}:
        raise unknown("answer", cell, texts)
    return by_key.get(label_key(cell))
