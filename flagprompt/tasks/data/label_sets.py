"""The ways in which files spell several labels for one row."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from flagprompt.errors import FlagpromptError
from flagprompt.tasks.examples import as_text, label_key

_SEPARATORS = "|;,\n"
_BRACKETS = re.compile(r"\s*\[(.*)\]\s*", re.DOTALL)
_MARKS = dict.fromkeys(["1", "true", "yes", "y", "x"], True) | dict.fromkeys(["0", "false", "no", "n", ""], False)


def split_labels(cell: Any, is_label: Callable[[str], bool] = lambda part: False) -> list[Any]:
    """A list, a list as pandas prints it, or names with one kind of separator. A known label is never split."""
    if isinstance(cell, list | tuple | set | frozenset):
        return list(cell)
    if not isinstance(cell, str) or is_label(cell):
        return [cell]
    if inside := _BRACKETS.fullmatch(cell):
        return [part.strip(" '\"") for part in re.findall(r"""'[^']*'|"[^"]*"|[^,\s][^,]*""", inside[1])]
    separator = next((mark for mark in _SEPARATORS if mark in cell.strip()), None)
    return [cell] if separator is None else [part for part in cell.split(separator) if part.strip()]


def are_label_sets(cells: Collection[Any]) -> bool:
    """`bug|billing` is two labels if such parts also occur alone. `Shipping, returns` is else just a name."""
    if any(isinstance(cell, list | tuple | set | frozenset) for cell in cells):
        return True
    texts = {cell for cell in cells if isinstance(cell, str) and cell.strip()}
    if texts and all(map(_BRACKETS.fullmatch, texts)):
        return any(len(split_labels(text)) != 1 for text in texts)
    sets = [[label_key(part) for part in split_labels(text)] for text in texts]
    alone = {parts[0] for parts in sets if len(parts) == 1}
    joined = {part for parts in sets if len(parts) > 1 for part in parts}
    return len(joined & alone) * 2 > len(joined)


def is_mark(cell: Any) -> bool:
    return label_key(cell) in _MARKS


def marked_labels(cells: Mapping[str, Any]) -> list[str] | None:
    """Where each label has a column of its own: those that are ticked, or None if all are blank."""
    for name, cell in cells.items():
        if not is_mark(cell):
            raise FlagpromptError(f"the column {name!r} marks a label, so it needs 1 or 0, not {as_text(cell)!r}")
    is_blank = not any(map(label_key, cells.values()))
    return None if is_blank else [name for name, cell in cells.items() if _MARKS[label_key(cell)]]
