"""The ways in which files spell several labels for one row."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from flagprompt.errors import FlagpromptError
from flagprompt.io.cells import as_text
from flagprompt.tasks.examples import DECIMAL, label_key

_SEPARATORS, _RARE_SEPARATORS = "|;#,\n", "/+"
_BRACKETS = re.compile(r"\[(.*)\]|c?\((.*)\)|\{(.*)\}", re.DOTALL)  # also Python's tuples, R's vectors and sets
_ITEM = re.compile(r"""'[^']*'|"[^"]*"|[^,\s][^,]*""")
_MARKS = dict.fromkeys(["1", "true", "yes", "y", "x"], True) | dict.fromkeys(["0", "false", "no", "n", ""], False)


def listed(cell: Any) -> list[Any] | None:
    """The items of a list, of one as pandas prints it, or of one under a single JSON key, as Label Studio has it."""
    if isinstance(cell, str) and cell.startswith('{"'):
        with suppress(ValueError, RecursionError):
            [value] = json.loads(cell).values()
            return value if isinstance(value, list) else None
    if isinstance(cell, str) and (match := _BRACKETS.fullmatch(cell.strip())):
        inside = match[match.lastindex or 0]
        is_numpys = not re.search(r"[^\d.\s]", inside)  # it prints no commas
        return [part.strip(" '\"") for part in re.findall(r"\S+" if is_numpys else _ITEM, inside)]
    return list(cell) if isinstance(cell, list | tuple | set | frozenset) else None


def split_labels(cell: Any, is_label: Callable[[str], bool] = lambda part: False) -> list[Any]:
    """A list, or names with one kind of separator. A known label is never split."""
    if isinstance(cell, str) and is_label(cell):
        return [cell]
    if (items := listed(cell)) is not None or not isinstance(cell, str):
        return [cell] if items is None else items
    splits = {mark: _parts(cell, mark) for mark in _SEPARATORS + _RARE_SEPARATORS if mark in cell.strip()}
    known = (parts for parts in splits.values() if all(map(is_label, parts)))
    return next(known, None) or next((splits[mark] for mark in _SEPARATORS if mark in splits), [cell])


def _parts(cell: str, mark: str) -> list[str]:
    # The marks in `C#` and `Issue #2` separate nothing.
    return [
        part for part in re.split(r"(?<=\w)#(?=\w)" if mark == "#" else re.escape(mark) + "#?", cell) if part.strip()
    ]


def label_sets(cells: Sequence[Any], is_multi: bool | None) -> list[list[Any]] | None:
    """Each row's labels, or None if a row has only one. `is_multi` is what the user said of that."""
    if is_multi is False:
        return None
    texts = {cell for cell in cells if isinstance(cell, str) and cell.strip()}
    marks = _SEPARATORS + _RARE_SEPARATORS
    alone = {
        label_key(text) for text in texts if listed(text) is None and all(len(_parts(text, mark)) < 2 for mark in marks)
    }
    split = {text: split_labels(text, lambda part: label_key(part) in alone) for text in texts}
    if is_multi or any(isinstance(cell, list | tuple | set | frozenset) for cell in cells) or _are_sets(split, alone):
        return [split[cell] if isinstance(cell, str) and cell in split else split_labels(cell) for cell in cells]
    return None


def _are_sets(split: Mapping[str, list[str]], alone: Collection[str]) -> bool:
    """`bug|billing` is two labels if most such parts also occur alone. `Shipping, returns` is just a name."""
    joined = {text: set(map(label_key, parts)) for text, parts in split.items() if len(parts) > 1}
    if any(listed(text) is not None and len(parts) != 1 for text, parts in split.items()):
        return True
    if not joined or all(re.fullmatch(r"-?\d+,(0+|50?|[27]5)", text.strip()) for text in joined):
        return False
    parts = Counter(part for each in joined.values() for part in each)
    are_numbers = all(DECIMAL.fullmatch(text.strip()) for text in joined)
    has_marks = {mark for text in joined for mark in _SEPARATORS if mark in text}
    if sum(part in alone for part in parts) * 2 > len(parts):
        if has_marks and not are_numbers:
            return True
    else:  # `Yes, often` and `Yes, once` share only their start, as names do
        is_shared = any(parts[label_key(part)] > 1 for text in joined for part in split[text][1:])
        if are_numbers or not (is_shared or has_marks & set("|;#")):
            return False
    raise FlagpromptError(
        f"{min(joined)!r:.80} could be one label or several; give --multi-label or --no-multi-label (multi_label=)"
    )


def vector_length(cells: Collection[Any]) -> int:
    """If every labelled row is a list of zeros and ones, with a place for each label: how many. Else 0."""
    lengths = set()
    for cell in cells:
        if (items := listed(cell)) is None:
            if as_text(cell).strip():
                return 0
        elif not all(label_key(item) in ("0", "1", "true", "false", "") for item in items):
            return 0
        elif items:
            lengths.add(len(items))
    return length if len(lengths) == 1 and (length := lengths.pop()) > 1 else 0


def from_vector(cell: Any, labels: Sequence[Any]) -> list[Any] | None:
    if (items := listed(cell) or [None] * len(labels)) and len(items) != len(labels):
        raise FlagpromptError(f"the row has {len(items)} marks for {len(labels)} labels")
    return marked_labels(dict(zip(labels, items, strict=True)))


def is_mark(cell: Any) -> bool:
    return label_key(cell) in _MARKS


def marked_labels(cells: Mapping[Any, Any]) -> list[Any] | None:
    """Where each label has a column of its own: those that are ticked, or None if all are blank."""
    for name, cell in cells.items():
        if not is_mark(cell):
            raise FlagpromptError(f"the column {name!r} marks a label, so it needs 1 or 0, not {as_text(cell)!r}")
    is_blank = not any(map(label_key, cells.values()))
    return None if is_blank else [name for name, cell in cells.items() if _MARKS[label_key(cell)]]
