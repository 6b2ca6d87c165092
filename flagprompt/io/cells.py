"""Cells, rows and tables."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flagprompt.utils import limits

Cells = Mapping[str, Any]  # a row's, by column
Line = tuple[int, list[Any]]  # the number of the line or sheet row on which a row starts, and its cells

_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\s\u3040-\u30ff\u3400-\u9fff]*[^\W\d_]\S*")


class Row(NamedTuple):
    place: str  # such as "line 7"
    cells: dict[str, Any]
    fault: str = ""  # why it doesn't match the header


@dataclass(frozen=True)
class Table:
    format: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]  # goes through the source again each time, so that no file need fit in memory
    number_formats: Callable[[], dict[tuple[str, str], str]] = dict  # a workbook's, by a row's place and the column
    copy: Any = None  # the temporary file with what came through a pipe; it is deleted with the table

    @classmethod
    def of(cls, format: str, rows: Callable[[], Iterator[Row]]) -> Table:
        """A table of rows that each name their own cells."""
        names: dict[str, Any] = {}
        for row in rows():
            names |= row.cells
            limits.COLUMNS.check(len(names), "the file")
        return cls(format, list(names), rows)

    @classmethod
    def under(cls, header: Sequence[Any], format: str, lines: Callable[[], Iterator[Line]], unit: str) -> Table:
        """A table of the lines under a header."""
        columns, header = unique_names(header), list(header)
        width = max((index + 1 for index, name in enumerate(header) if as_text(name).strip()), default=0)

        def rows() -> Iterator[Row]:
            for number, cells in lines():
                # Files joined end to end repeat the header, perhaps behind a byte-order mark.
                if width == 1 or cells[-1] != header[-1] or cells[1:] != header[1:] or _first(cells) != _first(header):
                    fits = width <= len(cells) and (len(cells) <= len(header) or is_blank(cells[len(header) :]))
                    fault = "" if fits else f"{unit} {number} has {len(cells)} of {width} fields"
                    yield Row(f"{unit} {number}", dict(zip(columns, cells, strict=False)), fault)

        return cls(format, columns, rows)


@dataclass(frozen=True)
class ErrorValue:
    """A spreadsheet's error, such as #N/A. It reads as a blank, and is written back as it was."""

    code: str

    def __str__(self) -> str:
        return ""


def _first(cells: Sequence[Any]) -> str:
    return as_text(cells[0]).strip('\ufeff"')


def unique_names(header: Sequence[Any]) -> list[str]:
    """Unnamed and repeated columns get their number in brackets, so that no cell is lost."""
    limits.COLUMNS.check(len(header), "the file")
    names: dict[str, None] = {}
    for number, name in enumerate((as_text(cell).strip() for cell in header), 1):
        names[name if name and name not in names else f"{name or 'column'} ({number})"] = None
    return list(names)


def numbered_names(count: int) -> list[str]:
    """The names of columns that have no header."""
    return [f"column {number + 1}" for number in range(count)]


def as_text(value: Any) -> str:
    """A cell or a label as a file would spell it."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is how pandas writes a blank
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, tuple):  # a multi-label row's labels
        return "|".join(map(as_text, value))
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)


def is_blank(cells: Collection[Any]) -> bool:
    return not any(map(str.strip, map(as_text, cells)))


def word_count(text: str) -> int:
    """Scripts with no spaces count a word for every two characters."""
    return len(_WORD.findall(text[:400]))


def repeats(values: Collection[Any]) -> bool:
    """Whether a column draws on a short list of values, as labels do."""
    return 0 < len(set(values)) <= 0.6 * len(values)
