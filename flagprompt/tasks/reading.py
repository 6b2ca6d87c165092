"""Turns a table's rows into a task's examples."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flagprompt.errors import FlagpromptError, listing, located, unknown
from flagprompt.options import FileOptions
from flagprompt.reporting import counted, log
from flagprompt.tasks.examples import Choice, Dataset, Example, Label, as_text, label_key, require_whole
from flagprompt.tasks.readers import READERS, Derived
from flagprompt.tasks.tables import Table, column_key, read_table

if TYPE_CHECKING:
    from flagprompt.tasks.task import Task

# For each name that the task reads, the ways in which a file may hold it: one column, or several to be joined.
Sources = dict[str, list[list[str]]]

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def read_dataset(task: Task, path: Path, options: FileOptions, strict: bool) -> Dataset:
    required, optional = _sources(task, options)
    with located(path):
        table = read_table(
            path, lambda header: _find_columns(required, header).keys() == required.keys(), task.layout, options.sheet
        )
        columns = _find_columns(required | optional, table.columns)
        _check_table(table, required, columns, options)
    examples: list[Example] = []
    for place, cells in table.rows:
        with located(f"{path}, {place}"):
            examples += _examples(task, _values(cells, columns, required), cells, f"{path}, {place}")

    for name in task.fields:
        if not any(example.fields[name].strip() for example in examples):
            log.warning("%s: %s is empty in every row", path, name)
    found = "; ".join(f"{name} from {' + '.join(map(repr, names))}" for name, names in columns.items())
    dataset = Dataset(examples, str(path), f"{table.format}; {found}", table.malformed)
    if strict:
        require_whole(dataset)
    if table.malformed:
        log.warning("%s: skipped %s: %s", path, counted(len(table.malformed), "row"), listing(table.malformed, 10))
    return dataset


def _sources(task: Task, options: FileOptions) -> tuple[Sources, Sources]:
    def ways(name: str) -> list[list[str]]:
        return [[way] if isinstance(way, str) else way for way in [name, *task.columns.get(name, [])]]

    needed = READERS[task.reader].columns if task.reader else (*task.fields, *task.choices[:2])
    required = {name: ways(name) for name in needed}
    if len(task.fields) == 1 and options.text_column:
        required[task.fields[0]] = [list(options.text_column)]
    elif len(options.text_column) == len(needed):
        required = {name: [[column]] for name, column in zip(needed, options.text_column, strict=True)}
    elif options.text_column:
        raise FlagpromptError(f"the task {task.name} reads {listing(needed)}; give --text-column once for each")

    optional = {name: ways(name) for name in [*task.choices[2:], *([task.group] if task.group else [])]}
    optional[task.label] = [[options.label_column]] if options.label_column else [*ways(task.label), ["label"]]
    return required, optional


def _find_columns(sources: Sources, header: Sequence[str]) -> dict[str, list[str]]:
    """The file's own spelling of the columns of each name that it has."""
    spellings: dict[str, list[str]] = {}
    for name in header:
        spellings.setdefault(column_key(name), []).append(name)
    found = {}
    for name, ways in sources.items():
        for way in ways:
            if all(column_key(column) in spellings for column in way):
                found[name] = [column if column in header else spellings[column_key(column)][0] for column in way]
                break
    return found


def _check_table(table: Table, required: Sources, columns: dict[str, list[str]], options: FileOptions) -> None:
    has = listing(repr(name[:40]) for name in table.columns)
    for name, ways in required.items():
        if name not in columns and table.columns:
            wanted = " or ".join(" + ".join(map(repr, way)) for way in ways)
            raise FlagpromptError(f"no column {wanted}; the file has {has}. Name the text's with --text-column")
    if options.label_column and column_key(options.label_column) not in map(column_key, table.columns):
        raise FlagpromptError(f"no column {options.label_column!r}; the file has {has}")
    for column in (column for names in columns.values() for column in names):
        if any(re.fullmatch(rf"{re.escape(column)} \(\d+\)", other) for other in table.columns):
            raise FlagpromptError(f"two columns are named {column!r}; rename one")
    if len(table.malformed) > max(min(3, len(table.rows)), len(table.rows) // 50):
        raise FlagpromptError(f"too many rows don't match the header: {listing(table.malformed, 5)}")
    if not table.rows:
        raise FlagpromptError("the file has no rows")


def _values(cells: Mapping[str, Any], columns: dict[str, list[str]], required: Sources) -> dict[str, Any]:
    """One row's cells under the task's names."""
    values = {}
    for name, sources in columns.items():
        present = [cells[column] for column in sources if column in cells]
        if not present and name in required:
            raise FlagpromptError(f"the row has no {sources[0]!r}")
        if present:
            values[name] = present[0] if len(sources) == 1 else " ".join(filter(None, map(as_text, present)))
    return values


def _examples(task: Task, values: dict[str, Any], cells: Mapping[str, Any], place: str) -> Iterator[Example]:
    for derived in _derive(task, {**cells, **values} if task.reader else values):
        if task.kind == "choice" and not derived.choices:
            raise FlagpromptError("the row has no answers to choose from")
        fields = {name: _field_text(name, derived.fields[name]) for name in task.fields}
        label = _parse_labels(task, derived.label, derived.choices)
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
