"""The tables' figures, and their LaTeX."""

import pytest

from flagprompt import Example, load_task
from flagprompt.experiments.reports import latex, markdown
from flagprompt.experiments.splits import Splits
from flagprompt.experiments.summary import scores


def cell(accuracy, pattern="0", **more):
    names = {"task": "t", "model": "m", "method": "f", "shots": 8, "pattern": pattern, "status": "done", "error": None}
    return names | {"metrics": {"accuracy": accuracy / 100}, "majority": {"accuracy": 0.5}} | more


def figures(*results):
    header, [row] = scores(results)
    return dict(zip(header[5:], row[5:], strict=True))


def test_the_spread_over_seeds_is_apart_from_that_over_patterns():
    usual = {"Majority": "50.0", "Runs": "4"}
    only_patterns = figures(cell(60), cell(60), cell(80, "1"), cell(80, "1"))
    assert only_patterns == {"Mean": "70.0", "SD seeds": "0.0", "SD patterns": "14.1"} | usual
    # Means over the patterns would hide this noise, since each seed averages 70.
    only_seeds = figures(cell(60), cell(80), cell(80, "1"), cell(60, "1"))
    assert only_seeds == {"Mean": "70.0", "SD seeds": "14.1", "SD patterns": "0.0"} | usual
    # (2 * 100 + 1 * 2) / 3 is the pooled variance.
    assert figures(cell(60), cell(70), cell(80), cell(50, "1"), cell(52, "1"))["SD seeds"] == "8.2"


def test_a_spread_that_was_not_measured_has_no_column():
    first, second = cell(60, log_loss=0.5, calibration_error=0.1), cell(80, "1", log_loss=1, calibration_error=0.2)
    failed = cell(0, status="failed", metrics={}, majority={"accuracy": 0.9})
    assert figures(first, second, failed) == {
        "Mean": "70.0",
        "SD patterns": "14.1",
        "Majority": "50.0",
        "Log-loss": "0.750",
        "ECE": "0.150",
        "Runs": "2, 1 failed",
    }
    assert figures(cell(70, splits=[cell(60), cell(70), cell(80)]))["SD splits"] == "10.0"


def test_latex_and_markdown_hold_the_same_table():
    results = [cell(60), cell(70), cell(90, task="u")]
    assert latex(results).splitlines()[1:] == [
        r"\begin{tabular}{lllrlrrrr}",
        r"\toprule",
        r"Task & Model & Method & Shots & Metric & Mean & SD seeds & Majority & Runs \\",
        r"\midrule",
        r"t & m & f & 8 & accuracy & 65.0 & 7.1 & 50.0 & 2 \\",
        r"\midrule",
        r"u & m & f & 8 & accuracy & 90.0 & - & 50.0 & 1 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    assert "| t | m | f | 8 | accuracy | 65.0 | 7.1 | 50.0 | 2 |\n" in markdown(results)


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("a_b & 5% #1 $x$", r"a\_b \& 5\% \#1 \$x\$"),
        (r"\input{/etc/passwd}", r"\textbackslash{}input\{/etc/passwd\}"),
        ("^^5c~", r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("[1em]\n\n*a---b", "{[}1em] {*}a-{}-{}-b"),
        ("<a|b>", r"\textless{}a\textbar{}b\textgreater{}"),
    ],
)
def test_names_in_latex_are_text(name, written):
    assert f"\n{written} & m & " in latex([cell(60, task=name)])


def test_the_majority_baseline_does_not_depend_on_the_rows_order():
    task = load_task("mrpc")  # its F1 is that of one label, so it matters which of two equally common ones is given
    rows = [Example(dict.fromkeys(task.fields, "x"), label) for label in task.labels]
    first, second = (Splits(task, [], None, [], each).majority for each in (rows, rows[::-1]))
    assert first == second
