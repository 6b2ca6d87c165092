"""Finds a table's header among a file's first lines."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from flagprompt.errors import FlagpromptError
from flagprompt.io.delimited import Line
from flagprompt.tasks.data.columns import column_key, is_usual_name, word_count
from flagprompt.tasks.examples import as_text, label_key

IsHeader = Callable[[Sequence[str]], bool]


class Header(NamedTuple):
    reading: str  # the separator or the sheet that has the table
    start: int  # how many lines come before its rows
    columns: list[str]
    is_made_up: bool = False  # the file has no header, and its columns are numbered


def find_header(tops: dict[str, list[Line]], is_header: IsHeader, layout: Sequence[str]) -> Header:
    """The first row that `is_header` accepts; else `layout`, if that fits; else what the rows' shapes suggest."""
    rows = {
        reading: [Header(reading, number, list(map(as_text, cells))) for number, cells in lines]
        for reading, lines in tops.items()
        if lines
    }
    if not rows:
        raise FlagpromptError("the file is empty")
    accepted = [row for top in rows.values() for row in top if is_header(row.columns)]
    if accepted:
        # A title that is just a column's name, such as "Text", loses to the wider header below it.
        return max(accepted, key=lambda row: (_filled(row) > 1, -row.start))
    for reading, top in rows.items():
        fitting = [row.start for row in top if len(row.columns) == len(layout)]
        if len(fitting) * 2 > len(top):
            return Header(reading, fitting[0] - 1, list(layout))
    return _by_shape(max(rows.values(), key=_regularity))


def _filled(row: Header) -> int:
    return sum(bool(cell.strip()) for cell in row.columns)


def _regularity(top: list[Header]) -> tuple[bool, int]:
    """The right separator gives a header with the usual names, or else the most rows of one width."""
    widths = Counter(len(row.columns) for row in top if _filled(row) > 1)
    return any(_has_usual_name(row) and _filled(row) > 1 for row in top[:10]), max(widths.values(), default=0)


def _has_usual_name(row: Header) -> bool:
    return any(map(is_usual_name, row.columns)) and all(len(cell) < 200 for cell in row.columns)


def _by_shape(top: list[Header]) -> Header:
    wide = [row for row in top if _filled(row) > 1]
    if not wide:
        return _single_column(top)
    width = Counter(len(row.columns) for row in wide).most_common(1)[0][0]
    full = [row for row in wide if len(row.columns) == width]
    # A title leaves most cells empty. A header fills those that its rows do, except perhaps an index's.
    usual = median(map(_filled, full))
    first = next(row for row in full if _filled(row) >= usual - (not row.columns[0].strip()))
    if _has_usual_name(wide[0]) and _filled(wide[0]) > width / 2 and _names_columns(wide[0], full):
        return wide[0]  # rows of several lines, or with the separator in their text, have hidden the true width
    # Prose has commas here and there, and a table has its separator in nearly every row.
    if len(full) < 0.8 * sum(row.start >= first.start for row in top) and not _has_usual_name(first):
        return _single_column(top)
    if _names_columns(first, full):
        return first
    return Header(first.reading, first.start - 1, [f"column {number + 1}" for number in range(width)], True)


def _names_columns(row: Header, rows: list[Header]) -> bool:
    """A header has no number or whole sentence in it, and none of its names comes again in its own column."""
    below = [other for other in rows if other.start > row.start and other.columns != row.columns]
    for index, name in enumerate(row.columns):
        cells = {label_key(other.columns[index]) for other in below if index < len(other.columns)}
        if name.strip() and label_key(name) in cells:
            return False
    is_data = any(re.fullmatch(r"\W*+\d[\W\d]*+", name) for name in row.columns)
    is_data |= any(word_count(name) > 3 and not name.rstrip().endswith(("?", ":", ")")) for name in row.columns)
    return not is_data or sum(map(is_usual_name, row.columns)) > (_filled(row) == 2)


def _single_column(top: list[Header]) -> Header:
    texts = [" ".join(row.columns).strip() for row in top]
    for row, text in zip(top[:5], texts, strict=False):
        if is_usual_name(text) or (row is top[0] and _is_lone_name(text, texts[1:])):
            return row
    width = len(top[0].columns) if all(_filled(row) == 1 and len(row.columns) > 1 for row in top) else 1
    return Header(top[0].reading, 0, [f"column {number + 1}" for number in range(width)], True)


def _is_lone_name(text: str, others: list[str]) -> bool:
    """One word, with no mark after it, above sentences."""
    return column_key(text).isalnum() and word_count(text) == 1 and median(map(word_count, others or [""])) > 3
