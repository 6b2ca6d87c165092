"""Matches the names that a task reads with a table's columns."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from flagprompt.errors import FlagpromptError, listing
from flagprompt.io.tables import Table
from flagprompt.options import FileOptions
from flagprompt.tasks.benchmarks.readers import READERS
from flagprompt.tasks.data.columns import column_key, is_numbered, named_label_column, pair_columns, text_columns
from flagprompt.tasks.examples import as_text
from flagprompt.utils.reporting import log

if TYPE_CHECKING:
    from flagprompt.tasks.task import Task

# For each name that the task reads, the ways in which a file may hold it: one column, or several to be joined.
Sources = dict[str, list[list[str]]]
Columns = dict[str, list[str]]

ROWS_TO_JUDGE_BY = 1000


@dataclass(frozen=True)
class Binding:
    task: Task
    options: FileOptions
    with_labels: bool = True

    @cached_property
    def required(self) -> Sources:
        task, given = self.task, self.options.text_column
        needed = READERS[task.reader].columns if task.reader else (*task.fields, *task.choices[:2])
        if len(task.fields) == 1 and given and not task.choices:
            return {task.fields[0]: [list(given)]}
        if len(given) == len(needed):
            return {name: [[column]] for name, column in zip(needed, given, strict=True)}
        if given:
            raise FlagpromptError(f"the task {task.name} reads {listing(needed)}; give --text-column once for each")
        return {name: task.ways_to_hold(name) for name in needed}

    def is_header(self, row: Sequence[str]) -> bool:
        return find_columns(self.required, row).keys() == self.required.keys()

    def columns(self, table: Table) -> Columns:
        """The table's own spelling of the columns of each name that it has."""
        task, required = self.task, self.required
        optional = {
            name: task.ways_to_hold(name) for name in [*task.choices[2:], *([task.group] if task.group else [])]
        }
        columns = find_columns(required | optional, table.columns)
        if missing := [name for name in required if name not in columns]:
            if not (obvious := self._obvious_texts(table)):
                raise no_column(required[missing[0]], table, "text")
            columns |= obvious
        elif all(map(is_numbered, columns.get(task.fields[0], [""]))):
            columns |= self._obvious_texts(table)  # another file with no header may have its columns in another order
        if self.with_labels:
            columns |= self._labels(table, {column for names in columns.values() for column in names})
        repeated = {twin[1] for name in table.columns if (twin := re.fullmatch(r"(.*) \(\d+\)", name, re.DOTALL))}
        for column in (column for names in columns.values() for column in names if column in repeated):
            raise FlagpromptError(f"two columns are named {column!r}; rename one")
        return columns

    def _labels(self, table: Table, taken: set[str]) -> Columns:
        task, given = self.task, self.options.label_column
        if given:
            return {task.label: given_columns([given], table, "label")}
        ways = [*task.ways_to_hold(task.label), ["label"]]
        if task.kind == "multi-label":
            ways.append([as_text(label) for label in task.labels])
        usual = named_label_column(name for name in table.columns if name not in taken)
        if len(usual) == 1 and task.labels and task.reader is None:
            ways.append(usual)
        return find_columns({task.label: ways}, table.columns)

    def _obvious_texts(self, table: Table) -> Columns:
        task = self.task
        if self.options.text_column or task.reader or task.choices:
            return {}
        if len(task.fields) == 1:
            rows = [row.cells for row in islice(table.rows(), ROWS_TO_JUDGE_BY)]
            labels = [self.options.label_column or task.label, *(way[0] for way in task.ways_to_hold(task.label))]
            labels = [name for name in labels if name == self.options.label_column or not is_numbered(name)]
            texts = [] if pair_columns(table.columns) else text_columns(table.columns, rows, labels)
            found = {task.fields[0]: texts} if texts else {}
        else:
            pair = pair_columns(table.columns) if len(task.fields) == 2 else []
            found = {name: [column] for name, column in zip(task.fields, pair, strict=False)}
        if found:
            log.info("reading %s", describe(found))
        return found


def given_columns(names: Sequence[str], table: Table, role: str) -> list[str]:
    """The table's own spelling of columns that the user named."""
    if not (found := find_columns({role: [list(names)]}, table.columns)):
        raise no_column([list(names)], table, role)
    return found[role]


def no_column(ways: list[list[str]], table: Table, role: str) -> FlagpromptError:
    wanted = " or ".join(dict.fromkeys(" + ".join(map(repr, way)) for way in ways))
    has = listing(repr(name[:40]) for name in table.columns)
    return FlagpromptError(f"no column {wanted}; the file has {has}. Name the {role}'s with --{role}-column")


def find_columns(sources: Sources, header: Sequence[str]) -> Columns:
    spellings: dict[str, str] = {}
    for name in header:
        spellings.setdefault(column_key(name), name)
    found = {}
    for name, ways in sources.items():
        for way in ways:
            if all(column_key(column) in spellings for column in way):
                found[name] = [column if column in header else spellings[column_key(column)] for column in way]
                break
    return found


def describe(columns: Columns) -> str:
    return "; ".join(f"{name} from {' + '.join(map(repr, names))}" for name, names in columns.items())
