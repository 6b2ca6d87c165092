"""Works out a task from a file, or from a list of labels, for users who have no task file."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import structs

from flagprompt.errors import FlagpromptError, listing, located
from flagprompt.io.tables import Table, name_of, read_table
from flagprompt.options import FileOptions, TaskOptions
from flagprompt.tasks.data import columns as roles
from flagprompt.tasks.data.binding import ROWS_TO_JUDGE_BY, Binding, find_columns, given_columns
from flagprompt.tasks.data.hub_data import hub_split
from flagprompt.tasks.data.label_sets import are_label_sets, is_mark, marked_labels, split_labels
from flagprompt.tasks.data.reading import FileRows
from flagprompt.tasks.examples import Dataset, Label, as_text, label_key
from flagprompt.tasks.task import PLACEHOLDERS, Task

PAIR_FIELDS = ("first", "second")


def read_labelled(
    path: str | Path, files: FileOptions | None = None, options: TaskOptions | None = None
) -> tuple[Task, Dataset]:
    """The task that a file's columns and labels imply, and its rows."""
    task, examples, why_unlabeled = read_any(Path(path), files or FileOptions(), options or TaskOptions())
    if why_unlabeled:
        raise FlagpromptError(f"{examples.source}: {why_unlabeled}")
    return task, examples


def read_any(path: Path, files: FileOptions, options: TaskOptions) -> tuple[Task, Dataset, str]:
    """The same for a file that may give no labels. Then the task's are stand-ins, and the last value says why."""
    why_unlabeled = ""
    with located(name_of(path)):
        table = _open(path, files)
        rows = [row.cells for row in table.rows() if not row.fault]
        texts, is_pair = find_texts(table, rows, files, options)
        try:
            task, labels = _labelled_task(table, rows, texts, is_pair, files, options)
        except FlagpromptError as error:
            task, labels, why_unlabeled = new_task(["a", "b"], is_pair), [], str(error)
    task = _named(with_columns(task, texts, labels), path)
    binding = Binding(task, FileOptions(text_column=tuple(texts)), with_labels=not why_unlabeled)
    return task, FileRows(binding, name_of(path), table).load(strict=False), why_unlabeled


def stream_for_labels(
    path: Path, labels: Sequence[Label], files: FileOptions, options: TaskOptions, with_labels: bool
) -> tuple[Task, FileRows]:
    """The task of sorting a file's rows into these labels, and the rows, not yet checked."""
    with located(name_of(path)):
        table = _open(path, files)
        texts, is_pair = find_texts(
            table, [row.cells for row in islice(table.rows(), ROWS_TO_JUDGE_BY)], files, options
        )
    task = _named(with_columns(new_task(labels, is_pair, bool(options.multi_label)), texts, []), path)
    task = task.described(options.descriptions)
    return task, FileRows(Binding(task, replace(files, text_column=tuple(texts)), with_labels), name_of(path), table)


def _labelled_task(
    table: Table, rows: Sequence[roles.Cells], texts: list[str], is_pair: bool, files: FileOptions, options: TaskOptions
) -> tuple[Task, list[str]]:
    """The task, and the columns with its labels."""
    if files.label_column:
        sources = given_columns([files.label_column], table, "label")
    else:
        sources = _label_columns([name for name in table.columns if name not in texts], rows, options)
    if set(sources) & set(texts):
        raise FlagpromptError(f"{sources[0]!r} can't be both the text and the label")
    if len(sources) == 1:
        cells = [row.get(sources[0]) for row in rows]
    else:
        cells = [marked_labels({name: row.get(name) for name in sources}) for row in rows]
    with located(f"column {listing(map(repr, sources))}"):
        task = task_for_labels(cells, is_pair, options.multi_label)
    if len(sources) > 1:
        task = structs.replace(task, labels=tuple(sources))
    return task.described(_spelt_out(task, table, rows, cells)).described(options.descriptions), sources


def new_task(labels: Sequence[Any], is_pair: bool = False, is_multi: bool = False, allow_empty: bool = False) -> Task:
    return Task(
        name="own",
        fields=PAIR_FIELDS if is_pair else ("text",),
        kind="multi-label" if is_multi else "single-label",
        labels=tuple(labels),
        allow_empty=allow_empty,
    )


def task_for_labels(cells: Collection[Any], is_pair: bool, is_multi: bool | None) -> Task:
    """The task whose labels are those in these cells. Blank cells are unlabeled rows."""
    is_multi = are_label_sets(cells) if is_multi is None else is_multi
    by_row = [split_labels(cell) if is_multi else [cell] for cell in cells]
    labels = _distinct(item for items in by_row for item in items)
    if not labels:
        raise FlagpromptError("no row has a label")
    if len(labels) == 1:
        raise FlagpromptError(f"every row has the label {as_text(labels[0])!r}, one class; training needs at least two")
    if sum(_is_fraction(label) for label in labels) > 10:
        raise FlagpromptError('the labels are continuous numbers; write a task file with kind = "regression"')
    return new_task(labels, is_pair, is_multi, allow_empty=[] in by_row)


def _distinct(cells: Iterable[Any]) -> list[Label]:
    """Each label in its commonest spelling, in an order that the rows' order doesn't change."""
    spellings: dict[str, Counter[Any]] = defaultdict(Counter)
    for cell in cells:
        if isinstance(cell, list | dict):
            raise FlagpromptError(f"{as_text(cell):.40} is not one label")
        is_whole = isinstance(cell, int) or (isinstance(cell, float) and cell.is_integer())
        label = (cell if isinstance(cell, int) else int(cell)) if is_whole else " ".join(as_text(cell).split())
        spellings[label_key(cell)][label] += 1
    keys = spellings.keys() - PLACEHOLDERS
    # Beside other numbers, -1 is a class, as in -1, 0, 1. Beside words it marks a missing label.
    if "-1" in spellings and keys and all(key.lstrip("+-").isdigit() for key in keys):
        keys.add("-1")
    ordered = sorted(keys, key=lambda key: (0, float(key), key) if key.removeprefix("-").isdecimal() else (1, 0, key))
    return [
        min(spellings[key], key=lambda label: (-spellings[key][label], as_text(label).swapcase())) for key in ordered
    ]


def _is_fraction(label: Label) -> bool:
    whole, mark, rest = as_text(label).removeprefix("-").replace(",", ".").partition(".")
    return bool(mark) and whole.isdigit() and rest.isdigit()


def _open(path: Path, files: FileOptions) -> Table:
    if hub_split(path) is not None:
        raise FlagpromptError("a split of the hub needs --task, which says where it is")
    named = [*files.text_column, *filter(None, [files.label_column])]
    return read_table(path, lambda row: bool(named and find_columns({"": [named]}, row)), (), files.sheet)


def find_texts(
    table: Table, rows: Sequence[roles.Cells], files: FileOptions, options: TaskOptions
) -> tuple[list[str], bool]:
    """The columns with the text, and whether they are a pair."""
    if not rows:
        raise FlagpromptError("the file has no rows" + " that match its header" * bool(table.columns))
    taken = [files.label_column] if files.label_column else roles.named_label_column(table.columns)
    usual_pair = roles.pair_columns(table.columns)
    if files.text_column:
        texts = given_columns(files.text_column, table, "text")
    else:
        texts = usual_pair or roles.text_columns(table.columns, rows, taken)
    if not texts:
        has = listing(repr(name[:40]) for name in table.columns)
        raise FlagpromptError(f"none of its columns ({has}) looks like the text; name it with --text-column")
    is_pair = sorted(texts) == sorted(usual_pair) if options.pair is None else options.pair
    if is_pair and len(texts) != 2:
        raise FlagpromptError("a pair is two columns; give --text-column twice")
    return texts, is_pair


def _label_columns(free: Sequence[str], rows: Sequence[roles.Cells], options: TaskOptions) -> list[str]:
    if options.multi_label and not roles.named_label_column(free):
        marks = [name for name in free if {is_mark(row.get(name)) for row in rows} == {True}]
        if len(marks := [name for name in marks if any(label_key(row.get(name)) for row in rows)]) > 1:
            return marks
    return [roles.label_column(free, rows)]


def _spelt_out(task: Task, table: Table, rows: Sequence[roles.Cells], cells: Sequence[Any]) -> dict[Any, str]:
    column = roles.label_name_column(table.columns)
    if column is None or task.kind != "single-label":
        return {}
    names = {(task.parse_label(cell), as_text(row.get(column))) for cell, row in zip(cells, rows, strict=True)}
    names = {(label, name) for label, name in names if label is not None and name.strip()}
    is_one_to_one = len(names) == len(dict(names)) == len({name for _, name in names})
    return dict(sorted(names, key=str)) if is_one_to_one else {}


def with_columns(task: Task, texts: list[str], labels: list[str]) -> Task:
    """The task remembers its columns, so that later files are read in the same way."""
    sources = zip(task.fields, [[name] for name in texts] if task.is_pair else [texts], strict=False)
    return structs.replace(task, columns={name: [way] for name, way in [*sources, (task.label, labels)] if way})


def _named(task: Task, path: Path) -> Task:
    return structs.replace(task, name=Path(name_of(path)).stem)
