"""Tables in Markdown and in LaTeX. Every cell stays text."""

import re
from itertools import groupby

from flagprompt.experiments.summary import TextTable
from flagprompt.utils.reporting import printable

# What could open markup or mathematics, or make an address a link. An underscore inside a word can't.
_MARKDOWN = re.compile(r"[\\`*\[\]<>&|$~@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|\.(?=\w*[^\W\d])|(?<=www)\.|/(?=/)")
_LATEX = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        # At a row's start, these two would be read as part of the \\ before them.
        **{mark: f"{{{mark}}}" for mark in "[*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
    }
)
_FIGURES = re.compile(r"(-?[\d.]+( / |$))+|-")


def markdown_table(table: TextTable) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    return "".join("| " + " | ".join(map(markdown_text, row)) + " |\n" for row in rows)


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))


def latex_table(table: TextTable) -> str:
    """A `tabular` with booktabs' rules. Columns of figures are set to the right, and a rule parts the tasks."""
    sides = ("r" if all(map(_FIGURES.fullmatch, column)) else "l" for column in zip(*table.rows, strict=True))
    lines = [rf"\begin{{tabular}}{{{''.join(sides)}}}", r"\toprule", _latex_row(table.header)]
    for _, rows in groupby(table.rows, key=lambda row: row[0]):
        lines += [r"\midrule", *map(_latex_row, rows)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"]) + "\n"


def _latex_row(row: list[str]) -> str:
    # Two hyphens would become a dash.
    return " & ".join(re.sub("-(?=-)", "-{}", _one_line(cell).translate(_LATEX)) for cell in row) + r" \\"


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
