"""Splits separated text into cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from flagprompt.errors import FlagpromptError
from flagprompt.utils import limits

DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_BLOCK_LINES = 1000
_SAMPLE_BLOCKS = 20

Line = tuple[int, list[Any]]  # the number of the line on which a row starts, and its cells

csv.field_size_limit(max(csv.field_size_limit(), limits.ROW.most))


def top_lines(lines: Iterable[str], delimiter: str, count: int) -> list[Line]:
    """The first lines that hold anything, each read on its own, so that a stray quote can't hide the header."""
    rows = ((number, _split_alone(line.rstrip("\n"), delimiter)) for number, line in enumerate(lines, 1))
    return list(islice((row for row in rows if _has_content(row[1])), count))


def _split_alone(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error:
        return line.split(delimiter)


def split_lines(lines: Iterator[str], delimiter: str, start: int, has_quoting: bool) -> Iterator[Line]:
    """The rows that hold anything, after the first `start` lines."""
    header = "".join(list(islice(lines, start))[-1:])
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        skipinitialspace=f"{delimiter} " in header,
        strict=True,
    )
    number = start + 1
    try:
        for cells in reader:
            if _has_content(cells):
                yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise FlagpromptError(
                f"{limits.ROW.passed_by(f'the cell on line {number}')}; is its quote closed?"
            ) from None
        raise FlagpromptError(
            f'line {number} has a quote that is not closed properly ({error}); inside quotes, write " as ""'
        ) from None


def is_escaped(lines: Iterator[str], width: int) -> bool:
    """Whether tab-separated text came from a CSV writer (QQP, spreadsheets) or has quotes as plain text (MRPC)."""
    blocks = iter(lambda: "".join(islice(lines, _BLOCK_LINES)), "")
    text = next(blocks, "") + "".join(islice((block for block in blocks if '"' in block), _SAMPLE_BLOCKS))
    quoted_cell = re.compile(r'(?<![^\t\n])"((?:[^"]++|"")*+)"(?![^\t\n])')
    quoted = quoted_cell.findall(text)
    unquoted = quoted_cell.sub("", text)
    if not quoted:
        return False
    # Two bare quotes, lines apart, look like one cell; then each of its lines is a whole row by itself.
    if width > 1 and any("\n" in cell for cell in quoted):
        return not all(line.count("\t") == width - 1 for line in text.split("\n") if line.strip())
    if '"' in unquoted:
        return False
    # A writer quotes every text, or else only where it must. Spreadsheets count commas and semicolons as a reason.
    reasons = ['"', "\t", "\n", *(mark for mark in ",;" if mark not in unquoted)]
    return '"' in text.partition("\n")[0] or all(any(mark in cell for mark in reasons) for cell in quoted)


def _has_content(cells: list[str]) -> bool:
    return any(map(str.strip, cells))
