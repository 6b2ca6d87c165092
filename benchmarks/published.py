"""Reads the figures that docs/performance.md gives, so that no other file has a copy of them."""

import re

from benchmarks import ROOT

PAGE = ROOT / "docs/performance.md"


def figure(row: str, column: str) -> float:
    """The number in the page's one table cell that has this row and column."""
    found = []
    for table in re.findall(r"(?:^\|.*\n)+", PAGE.read_text("utf-8"), re.MULTILINE):
        header, *lines = ([cell.strip(" †") for cell in line.split("|")[1:-1]] for line in table.splitlines())
        found += [cells[header.index(column)] for cells in lines if cells[0] == row and column in header]
    if len(found) != 1:
        raise LookupError(f"{PAGE} has {len(found)} cells in a row {row!r} and a column {column!r}")
    return float(found[0].removesuffix("x"))
