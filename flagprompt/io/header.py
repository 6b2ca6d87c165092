"""Finds the header among a table's first rows, by the rules in docs/files.md."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flagprompt.errors import FlagpromptError
from flagprompt.io.cells import Line, as_text, numbered_names, repeats, word_count

TOP_ROWS = 100


@dataclass(frozen=True)
class Expected:
    """What the caller knows of a table before it is read."""

    is_known_name: Callable[[str], bool] = lambda name: False  # whether a cell is a name that a column might have
    layout: Sequence[str] = ()  # the columns, if there is no header
    quoting: str | None = None  # of tab-separated text: "bare" or "doubled"
    keep_nested: bool = False  # whether JSON's inner objects stay whole


class Header(NamedTuple):
    line: int  # where the table starts
    names: list[str]
    known: int = 0  # how many of the names are known ones
    is_in_file: bool = True  # if not, the names are made up, and the table starts with a row


class Grid:
    """The first rows of a sheet, or of a text under one separator."""

    def __init__(self, lines: Sequence[Line], expected: Expected) -> None:
        self.expected = expected
        self.rows = {number: [as_text(cell).strip() for cell in cells] for number, cells in lines}
        self._distinct = set(map(tuple, self.rows.values()))  # a repeated row is no new evidence
        self._counts = Counter(cell for row in self._distinct for cell in enumerate(row) if cell[1])
        self.wide = [number for number, row in self.rows.items() if _filled(row) > 1]
        widths = Counter(len(self.rows[number]) for number in self.wide)
        self.width = max(widths, key=lambda width: (widths[width], width), default=1)
        fitting = {number: row for number in self.wide or self.rows if len(row := self.rows[number]) == self.width}
        # A space after each separator marks a sentence, such as a title, that was cut at its commas.
        spaced = {n for n, cells in lines if n in self.wide and all(as_text(cell)[:1] == " " for cell in cells[1:])}
        self.is_spaced = len(spaced) * 2 > len(self.wide)
        usual = sorted(map(_filled, fitting.values()))[(len(fitting) - 1) // 2] if fitting else 0
        self.full = [  # the rows that can't be titles
            number
            for number, row in fitting.items()
            if self._recurs(row) or (_filled(row) >= usual and (self.is_spaced or number not in spaced))
        ]

    def header(self, given_row: int | None) -> Header:
        if given_row == 0:
            return self._made_up(min(self.rows))
        if given_row is not None:
            if given_row not in self.rows:
                raise FlagpromptError(f"--header-row is {given_row}, and no row starts there")
            return Header(given_row, self.rows[given_row], self._known(given_row))
        if named := self.named():
            return named
        first, has_layout = (self.full or list(self.rows))[0], len(self.expected.layout) == self.width
        is_header = False if has_layout else self._heads(first)
        if is_header:
            return Header(first, self.rows[first])
        above = [n for n, row in self.rows.items() if n < first and (len(row) == self.width or not has_layout)]
        if is_header is None or above:
            raise FlagpromptError(
                f"row {[*above, first][0]} could be {'a title' if above else 'the header'} or the first of the rows; "
                "give the header's number as --header-row, or 0 if the file has neither title nor header"
            )
        return self._made_up(first)

    def named(self) -> Header | None:
        """The row with the most known names, of those that could be the header."""
        found = [
            Header(number, self.rows[number], known)
            for number in self.wide or list(self.rows)[:5]
            if (known := self._known(number)) and self._could_head(number, known)
        ]
        return max(found, key=lambda one: (one.known, one.line in self.full, self._is_names(one.names)), default=None)

    def is_typed(self, index: int) -> bool:
        """Whether a column holds labels or numbers, as prose that is cut at its commas would not."""
        rows = dict.fromkeys(tuple(self.rows[number]) for number in self.full[1:])
        cells = [row[index] for row in rows if row[index]]
        return len(cells) > 1 and (repeats(cells) or all(map(_is_number, cells)))

    def _could_head(self, number: int, known: int) -> bool:
        if not self.full or number == self.full[0]:
            return True
        if number < self.full[0]:
            return known > 1 or not self._heads(self.full[0])
        is_among_rows = any(self._recurs(self.rows[other]) for other in self.full if other <= number)
        return self._is_names(self.rows[number]) and (known > 1 or not is_among_rows)

    def _heads(self, number: int) -> bool | None:
        """Whether a row differs from those below it as a header does. None if that can't be told."""
        row, below = self.rows[number], [self.rows[other] for other in self.full if other > number]
        if self.width > 1 and [name for name in row if name] == [str(n) for n in range(len(row) - (not row[0]))]:
            return True  # pandas numbers the columns that have no names
        if not below or self._recurs(row):
            return False
        columns = [(name, [*filter(None, cells)]) for name, *cells in zip(row, *below, strict=True) if name]
        prose = [(name, cells) for name, cells in columns if sum(map(_is_name, cells)) * 2 < len(cells)]
        if self.width == 1:
            return bool(prose and re.fullmatch(r"\w+", row[0])) and word_count(row[0]) == 1
        numbers = {_is_number(name) for name, cells in columns if cells and all(map(_is_number, cells))}
        if len(numbers) == 1:
            return not numbers.pop()
        is_over_labels = any(cells and 1 not in Counter(cells).values() for _, cells in columns)
        if is_over_labels and all(_is_name(name) or name.endswith(("?", ":")) for name in row if name):
            return True
        if self._is_names(row) and any(not any(map(_is_name, cells)) for _, cells in prose):
            return True
        return None if any(_is_name(name) or name.endswith(("?", ":")) for name in row) else False

    def _made_up(self, line: int) -> Header:
        layout = list(self.expected.layout)
        return Header(line, layout if len(layout) == self.width else numbered_names(self.width), is_in_file=False)

    def _known(self, number: int) -> int:
        """A label such as `question` is no name, and shows that by coming again in its column."""
        return sum(
            self._counts[cell] == 1 and self.expected.is_known_name(cell[1]) for cell in enumerate(self.rows[number])
        )

    def _recurs(self, row: list[str]) -> bool:
        return any(self._counts[cell] > 1 for cell in enumerate(row))

    def _is_names(self, row: list[str]) -> bool:
        return all(_is_name(cell) or self.expected.is_known_name(cell) for cell in row if cell)


def _filled(row: Sequence[str]) -> int:
    """A blank first cell counts, since an index has no name."""
    return len(row) - row.count("") + (len(row) > 1 and not row[0] and bool(row[1]))


def _is_name(cell: str) -> bool:
    return 0 < word_count(cell) <= 3 and len(cell) < 50 and not cell.endswith((".", "!", "?", "。"))


def _is_number(cell: str) -> bool:
    """Or a date, a time or an id: it has more digits than letters."""
    return sum(map(str.isdigit, cell)) > sum(map(str.isalpha, cell))
