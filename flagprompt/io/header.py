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

    is_known_name: Callable[[str], bool] = lambda name: False  # whether a column might be called so
    is_text_name: Callable[[str], bool] = lambda name: False  # whether the column with the text might
    is_wanted: Callable[[str], bool] = lambda name: False  # whether it is the very name that the text is asked for by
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
        self.wide = [number for number, row in self.rows.items() if _filled(row) > 1]
        lengths = set(map(len, self.rows.values()))
        if len(lengths) == 1 and len(self.wide) * 2 < len(self.rows) - 5 and min(self.rows) not in self.wide:
            self.wide = []  # one column, with a few notes beside it
        self._distinct = {tuple(self.rows[number]) for number in self.wide or self.rows}  # a copy is no new evidence
        self._counts = Counter(cell for row in self._distinct for cell in enumerate(row) if cell[1])
        widths = Counter(len(self.rows[number]) for number in self.wide)
        self.width = max(widths, key=lambda width: (widths[width], width), default=min(lengths))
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
                raise FlagpromptError(
                    f"--header-row is {given_row}, and none of the first {TOP_ROWS} rows starts there"
                )
            return Header(given_row, self.rows[given_row], self._known(given_row))
        if found := self.named():
            # Notes such as `Title,Tickets` may stand above an empty line and a header of unknown names.
            line, is_weak = found[0].line, found[0].known == 1 and self.wide and not self._heads(found[0].line)
            later = [n for n in self.full[:6] if is_weak and n > line and n - 1 not in self.rows and self._heads(n)]
            return _only([*found, *(Header(number, self.rows[number]) for number in later)])
        first, has_layout = (self.full or list(self.rows))[0], len(self.expected.layout) == self.width
        is_header = False if has_layout else self._heads(first)
        later = [number for number in self.full[1:4] if self.wide and not has_layout and self._heads(number)]
        if is_header or later:
            return _only([Header(number, self.rows[number]) for number in [first, *later]])
        above = [n for n, row in self.rows.items() if n < first and (len(row) == self.width or not has_layout)]
        if is_header is None or above:
            raise FlagpromptError(
                f"row {[*above, first][0]} could be {'a title' if above else 'the header'} or the first of the rows; "
                "give the header's number as --header-row, or 0 if the file has neither title nor header"
            )
        return self._made_up(first)

    def named(self) -> list[Header]:
        """Of the rows that could be the header, those with the most known names and then the best shape."""
        numbers = [number for number in self.wide or list(self.rows)[:5] if self._known(number)]
        ranks = {number: self._rank(number) for number in numbers if self._could_head(number)}
        best = {tuple(self.rows[number]): number for number in reversed(ranks) if ranks[number] == max(ranks.values())}
        return [Header(number, self.rows[number], ranks[number][0]) for number in sorted(best.values())]

    @property
    def sentences(self) -> int:
        """How many rows have running text."""
        return sum(any(word_count(cell) > 3 for cell in row) for row in self.rows.values())

    @property
    def has_header_shape(self) -> bool:
        return bool(self.full and self._heads(self.full[0]))

    def is_typed(self, index: int) -> bool:
        """Whether a column holds labels or numbers, as prose that is cut at its commas would not."""
        rows = dict.fromkeys(tuple(self.rows[number]) for number in self.full[1:])
        cells = [row[index] for row in rows if row[index]]
        return len(cells) > 1 and (repeats(cells) or sum(map(_is_number, cells)) > 0.7 * len(cells))

    def _rank(self, number: int) -> tuple[int, ...]:
        row, known = self.rows[number], self._known(number)
        if not self.wide:
            return known, self.expected.is_wanted(row[0])
        is_all_known = known == len(row) - row.count("")
        shape = (True, -number) if is_all_known else (False, self._is_names(row), bool(self._heads(number)))
        return known, number in self.full, *shape

    def _could_head(self, number: int) -> bool:
        above = [other for other in self.full if other < number]
        if not above:
            return self._known(number) > 1 or number in self.full or not self.has_header_shape
        if not self.wide:  # only a title, alone or above the very name that is wanted, may be a sentence
            may_be_long = len(above) == 1 or (
                self.expected.is_wanted(self.rows[number][0]) and not any(map(self._known, above))
            )
            return may_be_long or all(_is_name(self.rows[other][0]) for other in above)
        like_rows = sum(self._recurs(self.rows[other]) for other in [*above, number])
        is_clear = not like_rows or (like_rows == 1 and (self._known(number) > 1 or bool(self._heads(number))))
        return is_clear and self._is_names(self.rows[number])

    def _heads(self, number: int) -> bool | None:
        """Whether a row differs from those below it as a header does. None if that can't be told."""
        row = self.rows[number]
        below = [self.rows[other] for other in self.full if other > number and self.rows[other] != row]
        if self.wide and [name for name in row if name] == [str(n) for n in range(len(row) - (not row[0]))]:
            return True  # pandas numbers the columns that have no names
        if not below or len(row) != self.width or self._recurs(row):
            return False
        columns = [(name, [*filter(None, cells)]) for name, *cells in zip(row, *below, strict=True) if name]
        prose = [(name, cells) for name, cells in columns if sum(map(_is_name, cells)) * 2 < len(cells)]
        if not self.wide:
            questions = sum(other[0].endswith("?") for other in below)
            is_question = row[0].endswith(("?", ":")) and questions < 0.8 * len(below)
            is_word = re.fullmatch(r"\w+", row[0]) and word_count(row[0]) == 1 and word_count(below[0][0]) > 3 and prose
            has_prose = not all(_is_name(other[0]) for other in below)
            return has_prose and (is_question or _is_name(row[0]) or _is_number(row[0])) and (bool(is_word) or None)
        numbers = {
            _is_number(name)
            for name, *cells in zip(row, *below, strict=True)
            if cells[0] and (name or not row[0]) and all(map(_is_number, filter(None, cells)))
        }
        if len(numbers) == 1:
            return not numbers.pop()
        is_over_labels = any(cells and 1 not in Counter(cells).values() for _, cells in columns)
        is_worded_so = all(_is_name(name) or name.endswith(("?", ":")) for name in row if name)
        if is_over_labels and is_worded_so:
            return True
        if self._is_names(row) and any(not any(map(_is_name, cells)) for _, cells in prose):
            return True
        return None if is_over_labels or is_worded_so else False

    def _made_up(self, line: int) -> Header:
        layout = list(self.expected.layout)
        return Header(line, layout if len(layout) == self.width else numbered_names(self.width), is_in_file=False)

    def _known(self, number: int) -> int:
        return sum(self._is_known(*cell) for cell in enumerate(self.rows[number]))

    def _is_known(self, index: int, cell: str) -> bool:
        """In a column of labels, `question` is a label and not the text's name. So is any word that comes again."""
        if not self.expected.is_known_name(cell):
            return False
        column = [row[index] for row in self._distinct if row[index:] and row[index]]
        is_suspect = self._counts[index, cell] > 1 or (
            self.expected.is_text_name(cell) and not self.expected.is_wanted(cell)
        )
        return not (is_suspect and repeats(column) and sum(map(_is_name, column)) * 2 > len(column))

    def _recurs(self, row: list[str]) -> bool:
        return any(self._counts[cell] > 1 and not self._is_known(*cell) for cell in enumerate(row))

    def _is_names(self, row: list[str]) -> bool:
        return all(_is_name(cell) or self.expected.is_known_name(cell) for cell in row if cell)


def _only(found: list[Header]) -> Header:
    if len(found) > 1:
        first, second = (header.line for header in found[:2])
        raise FlagpromptError(f"the header could be row {first} or row {second}; give its number as --header-row")
    return found[0]


def _filled(row: Sequence[str]) -> int:
    """A blank first cell counts, since an index has no name."""
    return len(row) - row.count("") + (len(row) > 1 and not row[0] and bool(row[1]))


def _is_name(cell: str) -> bool:
    return 0 < word_count(cell) <= 3 and len(cell) < 50 and not cell.endswith((".", "!", "?", "。"))


def _is_number(cell: str) -> bool:
    """Or a date, a time or an id: it has more digits than letters."""
    return sum(map(str.isdigit, cell)) > sum(map(str.isalpha, cell))
