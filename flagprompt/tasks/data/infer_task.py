"""Works out a task from tables, or from a list of labels, for users who have no task file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from flagprompt.errors import FlagpromptError, listing, located
from flagprompt.io.cells import Cells, Table, as_text
from flagprompt.io.tables import name_of
from flagprompt.options import FileOptions, TaskOptions
from flagprompt.tasks.data import columns as roles
from flagprompt.tasks.data.infer_labels import distinct_labels
from flagprompt.tasks.data.reading import FileRows, first_rows, open_table
from flagprompt.tasks.examples import Dataset, Label, label_key
from flagprompt.tasks.kinds import MULTI_LABEL, SINGLE_LABEL
from flagprompt.tasks.label_sets import from_vector, is_mark, label_sets, marked_labels, vector_length
from flagprompt.tasks.task import Paths, Task, with_options
from flagprompt.utils.memory import without_collection

PAIR_FIELDS = ("first", "second")


class HeldTable:
    """A table that is held in memory, with its text's columns found."""

    def __init__(self, source: str, table: Table, files: FileOptions, options: TaskOptions) -> None:
        with located(source), without_collection():
            held = list(table.rows())
            self.source, self.held = source, replace(table, rows=held.__iter__)
            self.rows = [row.cells for row in held if not row.fault or len(row.cells) == len(table.columns) - 1]
            self.texts, self.is_pair = _find_texts(table.columns, self.rows, files, options)
        self._given, self._is_multi = files.label_column, options.multi_label

    def labels(self) -> tuple[list[str], list[Any]]:
        """The columns with the label, and each row's label cell."""
        rows, free = self.rows, [name for name in self.held.columns if name not in self.texts]
        if self._given:
            [column] = roles.given_columns([self._given], self.held.columns, "label")
            if column in self.texts:
                raise FlagpromptError(f"{column!r} can't be both the text and the label")
            return [column], [row.get(column) for row in rows]
        if self._is_multi and not roles.named_label_columns(free):
            marks = [name for name in free if all(is_mark(row.get(name)) for row in rows)]
            if len(marks := [name for name in marks if any(label_key(row.get(name)) for row in rows)]) > 1:
                return marks, [marked_labels({name: row.get(name) for name in marks}) for row in rows]
        column = roles.label_column(free, rows)
        return [column], [row.get(column) for row in rows]

    def read(self, task: Task, labels: list[str]) -> Dataset:
        task = with_columns(structs.replace(task, columns={}), self.texts, labels)
        files = FileOptions(text_column=tuple(self.texts))
        return FileRows(task, self.source, self.held, files, with_labels=bool(labels)).load(strict=False)


def read_labelled(
    path: Paths, files: FileOptions | None = None, options: TaskOptions | None = None
) -> tuple[Task, Dataset]:
    """Read labelled rows that come with no task, and work the task out from their columns and labels.

    Args:
        path: A file or a folder, or a list of them whose rows are taken together.
        files: Where the text and the label are, if that isn't obvious.
        options: Whether rows are pairs or have several labels, and what the labels mean.

    Returns:
        The task, and its rows.

    Raises:
        FlagpromptError: If a file can't be read, or could be read in two ways.

    Examples:
        >>> task, rows = read_labelled("examples/tickets/train.csv")
        >>> task.labels, len(rows)
        (('billing', 'bug', 'delivery', 'praise'), 32)
    """
    options, paths = options or TaskOptions(), with_options(path, files)
    tables = [HeldTable(name_of(each), open_table(each, own), own, options) for each, own in paths]
    task, labels = infer_task(tables, options.multi_label, options.descriptions)
    task = _named(task, paths[0][0])
    return task, Dataset.joined([table.read(task, columns) for table, columns in zip(tables, labels, strict=True)])


def read_any(path: Path, files: FileOptions, options: TaskOptions) -> tuple[Task, Dataset, str]:
    """The same for a file that may give no labels. Then the task's are stand-ins, and the last value says why."""
    table, why_unlabeled = HeldTable(name_of(path), open_table(path, files), files, options), ""
    try:
        task, [labels] = infer_task([table], options.multi_label, options.descriptions)
    except FlagpromptError as error:
        task, labels = new_task(["a", "b"], table.is_pair), []
        why_unlabeled = str(error).removeprefix(f"{table.source}: ")
    return _named(task, path), table.read(task, labels), why_unlabeled


def stream_for_labels(
    path: Path, labels: Sequence[Label], files: FileOptions, options: TaskOptions, with_labels: bool
) -> tuple[Task, FileRows]:
    """The task of sorting a file's rows into these labels, and the rows, not yet checked."""
    table = open_table(path, files)
    with located(name_of(path)):
        texts, is_pair = _find_texts(table.columns, first_rows(table), files, options)
    task = _named(with_columns(new_task(labels, is_pair, bool(options.multi_label)), texts, []), path)
    task = task.described(options.descriptions)
    return task, FileRows(task, name_of(path), table, replace(files, text_column=tuple(texts)), with_labels)


def infer_task(
    tables: Sequence[HeldTable],
    is_multi: bool | None,
    descriptions: Mapping[Any, str],
    declared: Collection[Any] = (),
    exact: bool = False,
) -> tuple[Task, list[list[str]]]:
    """The task, and each table's columns with the label. `declared` and `exact` are as in `distinct_labels`."""
    found = []
    for table in tables:
        with located(table.source):
            found.append(table.labels())
            if table.is_pair != tables[0].is_pair:
                raise FlagpromptError(f"of it and {tables[0].source}, only one has pairs of texts")
    columns = [names for names, _ in found]
    with located(f"{listing(table.source for table in tables)}: column {listing(map(repr, columns[0]))}"):
        task = task_for_labels(
            [cell for _, own in found for cell in own], tables[0].is_pair, is_multi, [*descriptions, *declared], exact
        )
    if len(columns[0]) > 1:
        task = structs.replace(task, labels=tuple(dict.fromkeys(name for names in columns for name in names)))
    for table, (names, cells) in zip(tables, found, strict=True):
        task = with_columns(task, table.texts, names).described(_spelt_out(task, table, cells))
    return task.described(descriptions), columns


def new_task(labels: Sequence[Any], is_pair: bool = False, is_multi: bool = False, allow_empty: bool = False) -> Task:
    return Task(
        name="own",
        fields=PAIR_FIELDS if is_pair else ("text",),
        kind=MULTI_LABEL if is_multi else SINGLE_LABEL,
        labels=tuple(labels),
        allow_empty=allow_empty,
    )


def task_for_labels(
    cells: Sequence[Any], is_pair: bool, is_multi: bool | None, declared: Collection[Any] = (), exact: bool = False
) -> Task:
    """The task whose labels are those in these cells. Blank cells are unlabeled rows."""
    if is_multi is not False and (length := vector_length(cells)):
        return new_task(range(length), is_pair, True, any(from_vector(cell, range(length)) == [] for cell in cells))
    sets = label_sets(cells, is_multi)
    items = map(Task.single_label, cells) if sets is None else (item for each in sets for item in each)
    labels = distinct_labels(items, declared, exact)
    if not labels:
        raise FlagpromptError("no row has a label")
    if len(labels) == 1:
        raise FlagpromptError(f"every row has the label {as_text(labels[0])!r}, one class; training needs at least two")
    return new_task(labels, is_pair, sets is not None, allow_empty=[] in (sets or ()))


def with_columns(task: Task, texts: list[str], labels: list[str]) -> Task:
    """The task remembers its columns, so that later files are read in the same way."""
    sources = zip(task.fields, [[name] for name in texts] if task.is_pair else [texts], strict=False)
    columns = {name: list(ways) for name, ways in task.columns.items()}
    for name, way in [*sources, (task.label, labels)]:
        if way and way not in columns.get(name, []):
            columns.setdefault(name, []).append(way)
    return structs.replace(task, columns=columns)


def _find_texts(
    columns: Sequence[str], rows: Sequence[Cells], files: FileOptions, options: TaskOptions
) -> tuple[list[str], bool]:
    """The columns with the text, and whether they are a pair."""
    if not rows:
        raise FlagpromptError("the file has no rows" + " that match its header" * bool(columns))
    labels = roles.spelt_as([files.label_column], columns) if files.label_column else roles.named_label_columns(columns)
    usual_pair = roles.pair_columns(columns)
    if files.text_column:
        texts = roles.given_columns(files.text_column, columns, "text")
    elif not (texts := usual_pair or roles.text_columns(columns, rows, labels)):
        has = listing(repr(name[:40]) for name in columns)
        raise FlagpromptError(f"none of its columns ({has}) looks like the text; name it with --text-column")
    is_pair = sorted(texts) == sorted(usual_pair) if options.pair is None else options.pair
    if is_pair and len(texts) != 2:
        raise FlagpromptError("a pair is two columns; give --text-column twice")
    return texts, is_pair


def _spelt_out(task: Task, table: HeldTable, cells: Sequence[Any]) -> dict[Any, str]:
    column = roles.label_name_column(table.held.columns)
    if column is None or not task.is_single_label:
        return {}
    names = {(task.parse_cell(cell), as_text(row.get(column))) for cell, row in zip(cells, table.rows, strict=True)}
    names = {(label, name) for label, name in names if label is not None and name.strip()}
    is_one_to_one = len(names) == len(dict(names)) == len({name for _, name in names})
    return dict(sorted(names, key=str)) if is_one_to_one else {}


def _named(task: Task, path: Path) -> Task:
    return structs.replace(task, name=Path(name_of(path)).stem)
