"""Reads separated text: finds its separator and its quoting, by the rules in docs/files.md."""

import importlib.util
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from flagprompt.errors import FlagpromptError
from flagprompt.io.cells import Line, Table, is_blank
from flagprompt.io.header import TOP_ROWS, Expected, Grid, Header
from flagprompt.io.text_files import TextFile
from flagprompt.io.writing import is_own_output, without_apostrophes
from flagprompt.options import SEPARATORS, FileOptions
from flagprompt.utils import limits
from flagprompt.utils.reporting import log

# The limit on a cell's size is global to the csv module, so we raise it in a copy of our own.
_SPEC: Any = importlib.util.find_spec("_csv")
_csv: Any = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(_csv)
_csv.field_size_limit(limits.ROW.most)

_NONE = SEPARATORS["none"]
_QUOTINGS: dict[str, dict[str, Any]] = {
    "doubled": {},
    "bare": {"quoting": _csv.QUOTE_NONE},
    "backslash": {"escapechar": "\\"},
    "single": {"quotechar": "'"},
}
_SAMPLE_LINES = 500


def read_delimited(file: TextFile, suffix: str, expected: Expected, options: FileOptions) -> Table:
    top = list(islice(file.lines(), 20 * TOP_ROWS))
    if not any(map(str.strip, top)):
        raise FlagpromptError("the file is empty")
    has_suffix = suffix in (".csv", ".tsv")
    if options.separator is not None:
        separator = SEPARATORS.get(options.separator, options.separator)
    else:
        separator = _find_separator(top, has_suffix, expected)
    grid = Grid(_top_rows(top, separator), expected)
    has_name = [each.line for each in grid.named()[:1]] == [min(grid.rows)]
    is_plain = separator == _NONE and not (has_suffix or has_name or options.header_row)
    header = Header(1, ["text"], is_in_file=False) if is_plain else grid.header(options.header_row)
    start, width = header.line, len(header.names)
    if start > min(grid.rows):
        log.info("taking the lines above line %d for a title", start)
    is_spaced = f"{separator} " in top[start - 1] and (header.is_in_file or separator != "\t")
    dialect = {"delimiter": separator, "skipinitialspace": is_spaced}
    dialect |= _QUOTINGS["bare" if is_plain else _find_quoting(file, start, width, dialect, expected.quoting)]

    def lines() -> Iterator[Line]:
        found = _split(islice(file.lines(), start - 1, None), start, width, dialect)
        return without_apostrophes(found) if is_own_output(header.names) else found

    name = next((name for name, mark in SEPARATORS.items() if mark == separator), repr(separator))
    format = "plain text, a row a line" if is_plain else f"{name}-separated text" if width > 1 else "one column of text"
    names = next(lines())[1] if header.is_in_file else header.names
    return Table.under(names, format, lambda: islice(lines(), header.is_in_file, None), "line")


def _top_rows(top: list[str], separator: str) -> list[Line]:
    """A row that doesn't parse is split as it stands, so that a stray quote can't hide the header."""
    rows: list[Line] = []
    start, quote = 0, "'" if sum(bool(re.fullmatch("'.*'\n", line)) for line in top[:20]) * 3 > len(top[:20]) else '"'
    while start < len(top) and len(rows) < TOP_ROWS:
        reader = _csv.reader(islice(top, start, None), delimiter=separator, quotechar=quote, strict=True)
        try:
            cells, length = next(reader), reader.line_num
        except _csv.Error:
            cells, length = top[start].rstrip("\n").split(separator), 1
        rows += [] if is_blank(cells) else [(start + 1, cells)]
        start += length
    return rows or [(1, [""])]


def _find_separator(top: list[str], has_suffix: bool, expected: Expected) -> str:
    marks = {mark for line in top[:10] for mark in re.findall(r"[^\w\n\"'.-]", line[:200])}
    usual = [mark for mark in SEPARATORS.values() if mark != _NONE]
    others = [mark for mark in marks - {*usual} for line in top[:10] if _names_only(line.split(mark), expected)]
    grids = {mark: grid for mark in [*usual, *others] if (grid := Grid(_top_rows(top, mark), expected)).width > 1}
    lone = Grid(_top_rows(top, _NONE), expected).named()
    named = {}
    for mark, grid in grids.items():
        for header in grid.named()[:1]:
            is_sure = mark in usual and (
                header.known > 1 or (has_suffix and not lone and header.line == min(grid.rows))
            )
            if is_sure or _is_regular(grid, header.line, has_suffix):
                named[mark] = (header.known, -header.line, len(header.names))
    if named:
        return max(named, key=named.__getitem__)
    tables = [mark for mark in usual if mark in grids and _is_table(grids[mark], mark, has_suffix, bool(lone))]
    if len(tables) > 1 and "\t" not in tables:
        raise FlagpromptError(f"cells could be separated by {tables[0]!r} or {tables[1]!r}; say which with --separator")
    return [*tables, _NONE][0]


def _names_only(cells: list[str], expected: Expected) -> bool:
    return len(cells) > 1 and sum(map(expected.is_known_name, cells)) > 1


def _is_regular(grid: Grid, start: int, is_likely: bool) -> bool:
    """Whether the rows from `start` on are as wide as that one, but perhaps for a missing label."""
    width, (_, *rows) = len(grid.rows[start]), [row for number, row in grid.rows.items() if number >= start]
    is_labelled = width == grid.width and not grid.is_spaced and grid.is_typed(-1)
    fitting = sum(width - is_labelled <= len(row) <= width for row in rows)
    is_most = fitting >= (0.5 if is_likely and not grid.is_spaced else 0.8) * len(rows)
    return is_most and (fitting + 1) * 3 > len(grid.rows)


def _is_table(grid: Grid, mark: str, has_suffix: bool, is_under_name: bool) -> bool:
    """Prose has commas here and there, with a space after each, and no column of labels or numbers."""
    is_typed = any(map(grid.is_typed, [-1] if grid.is_spaced else range(grid.width)))
    is_likely = (has_suffix or mark == "\t") and not is_under_name
    is_shaped = (is_likely and not grid.is_spaced) or (
        is_typed and (has_suffix or mark != "," or grid.has_header_shape)
    )
    return bool(grid.full) and is_shaped and _is_regular(grid, grid.full[0], is_likely)


def _find_quoting(file: TextFile, start: int, width: int, dialect: dict[str, Any], declared: str | None) -> str:
    """The likeliest quoting under which every row has the header's width, or failing that, most have."""
    if dialect["delimiter"] == "\t" and declared == "doubled":
        return declared
    lines = islice(file.lines(), start - 1, None)
    sample = [*islice(lines, _SAMPLE_LINES), *islice((line for line in lines if '"' in line), _SAMPLE_LINES)]
    if sum(line.count('"') for line in sample) % 2:  # the sample may have ended inside a cell
        sample += islice((line for line in lines if line.count('"') % 2), 1)
    likely = _likely_quotings("".join(sample), dialect["delimiter"], width, declared)
    misfits = {}
    for name in likely if len(likely) > 1 else []:
        with suppress(_csv.Error):
            reader = _csv.reader(islice(file.lines(), start - 1, None), strict=True, **dialect, **_QUOTINGS[name])
            misfits[name] = sum(len(cells) != width and not is_blank(cells) for cells in reader)
            if not misfits[name]:
                break
    return min(misfits, key=misfits.__getitem__, default=likely[0])


def _likely_quotings(text: str, separator: str, width: int, declared: str | None) -> list[str]:
    quoted = _writers_cells(text, separator, '"')
    likely = ["doubled"]
    if separator in ("\t", _NONE) and quoted is None:
        likely = ["bare", "doubled"] if width > 1 else ["bare"]
    elif separator == "\t" and '""' not in text and any("\n" in cell for cell in quoted or ()):
        likely = ["bare", "doubled"]  # two bare quotes, lines apart, look like one cell
    marks = "".join(SEPARATORS.values()) if width == 1 else separator
    rest = re.sub(rf'\\[\\"\n{re.escape(marks)}]', "x", text)
    if declared is None and rest != text and "\\" not in rest and _writers_cells(rest, separator, '"') is not None:
        is_sure = quoted is None or (width == 1 and any(f"\\{mark}" in text and mark not in rest for mark in marks))
        likely.insert(0 if is_sure else len(likely), "backslash")
    if declared is None and _writers_cells(text, separator, "'"):
        likely.insert(0 if text.startswith(("'", f"{separator}'")) else len(likely), "single")
    return likely


def _writers_cells(text: str, separator: str, quote: str) -> list[str] | None:
    """The quoted cells, if the quotes are just a CSV writer's: around every text, or only where a cell needs them."""
    inside = rf"[^{re.escape(separator)}\n]"
    pattern = re.compile(rf"{quote}(?<!{inside}.)((?:[^{quote}]++|{quote}{quote})*+){quote}(?!{inside})")
    quoted, unquoted = pattern.findall(text), pattern.sub("", text)
    # Spreadsheets count commas and semicolons as a need, whatever the separator.
    needs = [quote, "\\", "\n", separator, *(mark for mark in ",;|\t" if mark not in unquoted)]
    is_all = len(quoted) >= 0.8 * (len(unquoted.strip().split("\n")) - 1)
    is_needed = all(not cell or cell != cell.strip() or any(mark in cell for mark in needs) for cell in quoted)
    return quoted if quote not in unquoted and (is_all or is_needed) else None


def _split(lines: Iterable[str], start: int, width: int, dialect: dict[str, Any]) -> Iterator[Line]:
    """The rows that hold anything. In one column, a pair of quotes is a row with a blank text."""
    reader, number = _csv.reader(lines, strict=True, **dialect), start
    try:
        for cells in reader:
            if any(map(str.strip, cells)) or (width == 1 and cells == [""]):
                yield number, cells
            number = start + reader.line_num
    except _csv.Error as error:
        if "field limit" in str(error):
            raise FlagpromptError(
                f"{limits.ROW.passed_by(f'the cell on line {number}')}; is its quote closed?"
            ) from None
        raise FlagpromptError(
            f'line {number} has a quote that is not closed properly ({error}); inside quotes, write " as ""'
        ) from None
