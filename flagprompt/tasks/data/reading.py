"""Turns a table's rows into a task's examples."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Self

from flagprompt.errors import FlagpromptError, listing, located, unknown
from flagprompt.io.cells import Table, as_text
from flagprompt.io.header import Expected
from flagprompt.io.tables import name_of, read_table, refuse_unused
from flagprompt.options import FileOptions
from flagprompt.tasks.benchmarks.readers import READERS, Derived
from flagprompt.tasks.data import columns as roles
from flagprompt.tasks.data.hub_data import hub_split, read_hub
from flagprompt.tasks.definition import TaskDefinition
from flagprompt.tasks.examples import Choice, Dataset, Example, Label, check_choices, label_key, misaligned
from flagprompt.tasks.label_sets import from_vector, marked_labels, vector_length
from flagprompt.utils.memory import without_collection
from flagprompt.utils.reporting import counted, log

Columns = dict[str, list[str]]  # for each name that a task reads, its column, or several that are joined


def open_table(path: Path, options: FileOptions, task: TaskDefinition | None = None) -> Table:
    """A file, or a split of the task's data set on the hub."""
    with located(name_of(path)):
        if (split := hub_split(path)) is not None:
            if task is None:
                raise FlagpromptError("a split of the hub needs --task, which says where it is")
            refuse_unused(options, "a split of the hub")
            return read_hub(task, split)
        texts, labels = [*options.text_column], [options.label_column or "label"]
        if task is not None:
            texts += [column for name in _needed(task) for way in task.ways_to_hold(name) for column in way]
            labels += [column for way in task.ways_to_hold(task.label) for column in way]
        wanted = set(map(roles.column_key, texts or ["text"]))
        known = wanted | set(map(roles.column_key, labels))
        expected = Expected(
            lambda name: len(name) < 1000 and (roles.column_key(name) in known or roles.is_usual_name(name)),
            lambda name: roles.column_key(name) in wanted or roles.is_text_name(name),
            lambda name: roles.column_key(name) in wanted,
            *((task.layout, task.quoting, bool(task.reader)) if task else ()),
        )
        return read_table(path, expected, options)


class FileRows:
    """A table's examples, read again each time that they are gone through, and so never all in memory."""

    def __init__(
        self, task: TaskDefinition, source: str, table: Table, options: FileOptions, with_labels: bool = True
    ) -> None:
        self.task: Any = task  # the caller's own Task, which this module can't import
        self.source, self.table, self._with_labels = source, table, with_labels
        with located(source):
            if not table.columns:
                raise FlagpromptError("the file has no rows")
            self._columns = _text_columns(task, table, options)
            self.label_columns = _label_columns(task, table, options, self._columns, with_labels)
            self._columns |= {task.label: self.label_columns} if with_labels and self.label_columns else {}
            repeated = {twin[1] for name in table.columns if (twin := re.fullmatch(r"(?s)(.*) \(\d+\)", name))}
            for column in (column for names in self._columns.values() for column in names if column in repeated):
                raise FlagpromptError(f"two columns are named {column!r}; rename one")
        self.description = f"{table.format}; {_describe(self._columns)}"
        self.cell_names: list[str] = []  # the columns that a table of predictions repeats
        self._count = 0
        self._short: dict[str, None] = {}  # the places of the rows that lack their label's cell

    @classmethod
    def open(cls, task: TaskDefinition, path: Path, options: FileOptions, with_labels: bool = True) -> Self:
        return cls(task, name_of(path), open_table(path, options, task), options, with_labels)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Example]:
        return self._examples([], with_cells=True)

    def check(self) -> Self:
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
        if self._short:
            log.info("%s: taking rows with no label cell as unlabeled: %s", self.source, listing(self._short, 5))
        for name in sorted(empty):
            log.warning("%s: %s is empty in every row", self.source, name)

    def _examples(self, skipped: list[str], with_cells: bool) -> Iterator[Example]:
        task, place, needed = self.task, self.source, _needed(self.task)
        is_plain = not (task.reader or task.choices or task.group)
        try:
            has_vectors = self._has_vectors()
            for line, cells, fault in self.table.rows():
                if fault:
                    if not self._lacks_only_label(cells):
                        skipped.append(fault)
                        continue
                    self._short[line] = None
                place = f"{self.source}, {line}"
                values = self._values(cells, needed)
                if has_vectors:
                    values[task.label] = from_vector(values.get(task.label), task.labels)
                if is_plain:
                    label = task.parse_cell(values.pop(task.label, None))
                    for name, cell in values.items():
                        if type(cell) is not str:
                            values[name] = _field_text(name, cell)
                    yield Example(values, label, (), None, None, place, cells if with_cells else {})
                else:
                    for derived in _derive(task, {**cells, **values} if task.reader else values):
                        yield self._example(derived, cells if with_cells else None, place)
                place = self.source
        except FlagpromptError as error:
            raise FlagpromptError(f"{place}: {error}") from None

    def _lacks_only_label(self, cells: Mapping[str, Any]) -> bool:
        """Not if the label stands behind the text's last sentence: then the row has lost a separator."""
        if [*cells, *self.label_columns] != self.table.columns or len(self.label_columns) != 1:
            return False
        last = re.search(r"(?:[.?!] +|[;|\t])(\S+)$", as_text([*cells.values()][-1])[-200:])
        return not (last and self.task.has_label(last[1]))

    def _has_vectors(self) -> bool:
        if not self.task.is_multi_label or len(self._columns.get(self.task.label, [])) != 1:
            return False
        cells = [row.get(self.label_columns[0]) for row in first_rows(self.table)]
        return vector_length(cells) == len(self.task.labels)

    def _values(self, cells: Mapping[str, Any], needed: Sequence[str]) -> dict[str, Any]:
        """One row's cells under the task's names."""
        values: dict[str, Any] = {}
        for name, sources in self._columns.items():
            if len(sources) == 1 and sources[0] in cells:
                values[name] = cells[sources[0]]
            elif len(sources) > 1 and name == self.task.label:
                values[name] = marked_labels({column: cells.get(column) for column in sources})
            elif present := [cells[column] for column in sources if column in cells]:
                values[name] = " ".join(filter(None, map(as_text, present)))
            elif name in needed:
                raise FlagpromptError(f"the row has no {sources[0]!r}")
        return values

    def _example(self, derived: Derived, cells: Mapping[str, Any] | None, place: str) -> Example:
        task, (texts, cell, choices, group, number) = self.task, derived
        fields = {name: _field_text(name, texts[name]) for name in task.fields}
        if cells is not None and number is not None:
            cells = {**number, **{f"{name}_text": fields[name] for name in fields}}
        if not task.is_choice:
            label = task.parse_cell(cell) if self._with_labels else None
            return Example(fields, label, choices, group, number, place, cells or {})
        check_choices(choices)
        label = _right_answers(task, cell, choices) if self._with_labels else None
        example = Example(fields, label, choices, group, number, place, cells or {})
        task.target(example)  # raises if the right answer is not on offer
        return example


def first_rows(table: Table) -> list[dict[str, Any]]:
    return [row.cells for row in islice(table.rows(), roles.ROWS_TO_JUDGE_BY)]


def _needed(task: TaskDefinition) -> tuple[str, ...]:
    return READERS[task.reader].columns if task.reader else (*task.fields, *task.choices[:2])


def _held(task: TaskDefinition, name: str, columns: Sequence[str]) -> list[str]:
    return next(filter(None, (roles.spelt_as(way, columns) for way in task.ways_to_hold(name))), [])


def _text_columns(task: TaskDefinition, table: Table, options: FileOptions) -> Columns:
    """The columns that the user names; else those that the task does; else the obvious ones."""
    needed, given = _needed(task), options.text_column
    names = [*needed, *task.choices[2:], *filter(None, [task.group])]
    found = {name: held for name in names if (held := _held(task, name, table.columns))}
    if given:
        if len(given) != len(needed) != 1:
            raise FlagpromptError(f"the task {task.name} reads {listing(needed)}; give --text-column once for each")
        spelt = roles.given_columns(given, table.columns, "text")
        return found | dict(zip(needed, [spelt] if len(needed) == 1 else [[name] for name in spelt], strict=True))
    missing = [name for name in needed if name not in found]
    # Another file with no header may have its columns in another order.
    if (missing or roles.is_numbered(found[needed[0]][0])) and not (task.reader or task.choices):
        pair = roles.pair_columns(table.columns)
        obvious = [[name] for name in pair]
        if len(needed) == 1 and not pair:
            labels = [name for name in _label_columns(task, table, options, {}, False) if not roles.is_numbered(name)]
            obvious = [*filter(None, [roles.text_columns(table.columns, first_rows(table), labels)])]
        if len(obvious) == len(needed):
            log.info("reading %s", _describe(guessed := dict(zip(needed, obvious, strict=True))))
            return found | guessed
    if missing:
        raise roles.no_column(task.ways_to_hold(missing[0]), table.columns, "text")
    return found


def _label_columns(
    task: TaskDefinition, table: Table, options: FileOptions, texts: Columns, are_read: bool
) -> list[str]:
    if options.label_column:
        given = [options.label_column]
        return roles.given_columns(given, table.columns, "label") if are_read else roles.spelt_as(given, table.columns)
    free = [name for name in table.columns if not any(name in columns for columns in texts.values())]
    marks = roles.spelt_as(map(as_text, task.labels), free) if task.is_multi_label else []
    usual = roles.named_label_columns(free) if task.labels and task.reader is None else []
    return _held(task, task.label, free) or roles.spelt_as(["label"], free) or marks or usual * (len(usual) == 1)


def _describe(columns: Columns) -> str:
    return "; ".join(f"{name} from {' + '.join(map(repr, names))}" for name, names in columns.items())


def _derive(task: TaskDefinition, values: dict[str, Any]) -> list[Derived]:
    if task.reader is not None:
        try:
            return list(READERS[task.reader].derive({**values, "label": values.get(task.label)}))
        except KeyError as error:
            raise FlagpromptError(f"the row has no {error}, which the {task.reader} format needs") from None
        except (TypeError, AttributeError, IndexError) as error:
            raise FlagpromptError(f"the row is not in the {task.reader} format ({error})") from None
    group = as_text(values.get(task.group)) or None if task.group else None
    return [Derived(values, values.get(task.label), _choices(task, values) if task.choices else (), group)]


def _choices(task: TaskDefinition, values: dict[str, Any]) -> tuple[Choice, ...]:
    cells = [values.get(name) for name in task.choices]
    if len(cells) == 1 and isinstance(cells[0], list):
        cells = cells[0]
    texts = [as_text(cell).strip() for cell in cells]
    return tuple(Choice(text, label) for text, label in zip(texts, task.labels or texts, strict=False) if text)


def _field_text(name: str, cell: Any) -> str:
    if isinstance(cell, list | dict):
        raise FlagpromptError(f"{name} holds a JSON {'list' if isinstance(cell, list) else 'object'}, not text")
    return as_text(cell)


def _right_answers(task: TaskDefinition, cell: Any, choices: Sequence[Choice]) -> Label | tuple[Label, ...] | None:
    several = isinstance(cell, list)
    parsed = (_right_answer(task, item, choices) for item in (cell if several else [cell]))
    labels = tuple(dict.fromkeys(label for label in parsed if label is not None))
    return None if not labels else labels if several else labels[0]


def _right_answer(task: TaskDefinition, cell: Any, choices: Sequence[Choice]) -> Label | None:
    if task.labels:
        return task.parse_label(cell)
    texts = [choice.text for choice in choices]
    if as_text(cell).strip() in texts:
        return as_text(cell).strip()
    by_key = {label_key(text): text for text in texts}
    if label_key(cell) not in {*by_key, "", "-1"}:
        raise unknown("answer", cell, texts)
    return by_key.get(label_key(cell))
