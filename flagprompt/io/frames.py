"""Takes lists, arrays, data frames and Hugging Face data sets as tables."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from flagprompt.errors import FlagpromptError, listing
from flagprompt.io.cells import Row, Table, numbered_names, unique_names
from flagprompt.io.json_rows import flattened

UNNAMED = "rows with no names"


def as_list(values: Any) -> list[Any]:
    """Python's own types, with None for whatever stands for a missing value."""
    if hasattr(values, "toarray"):
        raise FlagpromptError("expected a list of rows, not a sparse matrix")
    if hasattr(values, "to_numpy") and len(getattr(values, "shape", ())) == 2:
        values = values.to_numpy()
    elif convert := next(
        filter(None, (getattr(values, name, None) for name in ("to_list", "to_pylist", "tolist"))), None
    ):
        values = convert()
    elif hasattr(values, "__array__") and not isinstance(values, Iterable):
        values = values.__array__()
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise FlagpromptError(f"expected a list of rows, not {values!r:.60}")
    return list(map(_plain, values))


def _plain(cell: Any) -> Any:
    if type(cell) is str:
        return cell
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, bytes):
        raise FlagpromptError(f"expected text, not the bytes {cell!r:.60}; decode them first")
    if isinstance(cell, list | tuple | set | frozenset):
        return list(map(_plain, cell))
    is_missing = type(cell).__name__ in ("NAType", "NaTType") or (isinstance(cell, float) and cell != cell)
    return None if is_missing else cell


def as_table(data: Any, keep_nested: bool = False) -> Table:
    """Columns that came with no names are numbered, and must all hold text."""
    names = list(data if isinstance(data, Mapping) else getattr(data, "column_names", getattr(data, "columns", [])))
    if names and (isinstance(data, Mapping) or any(isinstance(name, str) for name in names)):
        columns = [
            as_list(data.iloc[:, index] if hasattr(data, "iloc") else data[name]) for index, name in enumerate(names)
        ]
        if len(lengths := set(map(len, columns))) > 1:
            raise FlagpromptError(f"the columns differ in length: {listing(sorted(lengths))}")
        header = unique_names(names)
        items = [dict(zip(header, cells, strict=True)) for cells in zip(*columns, strict=True)]
    else:
        items = as_list(data)
    if is_named := bool(items) and all(isinstance(item, Mapping) for item in items):
        found = [{str(name): _plain(cell) for name, cell in item.items()} for item in items]
        found = found if keep_nested else list(map(flattened, found))
    else:
        found = _numbered([item if isinstance(item, list) else [item] for item in items])
    rows = [Row(f"row {number}", cells) for number, cells in enumerate(found)]
    return Table.of("in memory" if is_named else UNNAMED, rows.__iter__)


def _numbered(rows: list[list[Any]]) -> list[dict[str, Any]]:
    if len(widths := set(map(len, rows))) > 1 or widths == {0}:
        raise FlagpromptError(f"every row needs the same number of texts, and they have {listing(sorted(widths))}")
    for cell in (cell for row in rows for cell in row if not isinstance(cell, str | None)):
        raise FlagpromptError(f"the rows must be text, and one holds {cell!r:.60}")
    names = numbered_names(max(widths, default=0))
    return [dict(zip(names, row, strict=True)) for row in rows]
