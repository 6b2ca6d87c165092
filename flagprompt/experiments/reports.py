"""An experiment's results as JSON, CSV and a Markdown table."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from flagprompt.io.writing import write_separated
from flagprompt.utils.reporting import printable

Result = dict[str, Any]  # one cell's

_NESTED = {"metrics": "", "training_metrics": "training_", "majority": "majority_"}
# What could open markup or mathematics, or make an address a link. An underscore inside a word can't.
_MARKUP = re.compile(r"[\\`*\[\]<>&|$~@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|\.(?=\w*[^\W\d])|(?<=www)\.|/(?=/)")


def tables(results: Sequence[Result]) -> dict[str, bytes]:
    """The content of the CSV, JSON and Markdown reports, by file name."""
    flat = [_flattened(result) for result in results]
    columns = list(dict.fromkeys(name for row in flat for name in row))
    separated = io.StringIO(newline="")
    write_separated(separated, [columns, *([row.get(name) for name in columns] for row in flat)], ",")
    return {
        "results.csv": separated.getvalue().encode("utf-8-sig"),
        "results.json": (json.dumps(results, indent=2) + "\n").encode(),
        "results.md": markdown(results).encode(),
    }


def grouped(results: Iterable[Result], *names: str) -> dict[tuple[Any, ...], list[Result]]:
    """The results, grouped by their values for these keys."""
    groups = defaultdict(list)
    for result in results:
        groups[tuple(result[name] for name in names)].append(result)
    return groups


def markdown(results: Sequence[Result]) -> str:
    """A table of percentages: the mean and the sample standard deviation, over the seeds and patterns."""
    rows = [["Task", "Model", "Method", "Shots", "Metric", "Mean ± deviation", "Majority", "Runs"], ["---"] * 8]
    for (task, model, method, shots), group in grouped(results, "task", "model", "method", "shots").items():
        done = [result for result in group if result["status"] == "done"]
        others = [f"{len(each)} {status}" for (status,), each in grouped(group, "status").items() if status != "done"]
        names = list(done[0]["metrics"] if done else group[0]["majority"])
        means = [_spread([result["metrics"][name] for result in done]) for name in names if done]
        majority = [
            f"{100 * fmean(each['majority'][name] for each in group):.1f}" for name in names if group[0]["majority"]
        ]
        figures = [" / ".join(texts) or "-" for texts in (names, means, majority)]
        rows.append(
            [
                task,
                model,
                method,
                "all" if shots is None else str(shots),
                *figures,
                ", ".join([str(len(done)), *others]),
            ]
        )
    lines = ["| " + " | ".join(_literal(cell) for cell in row) + " |" for row in rows]
    failures = grouped((result for result in results if result["error"]), "task", "method", "error")
    lines += [""] * bool(failures) + [_literal("- On {}, {} failed: {}".format(*key)) for key in failures]
    return "\n".join(lines) + "\n"


def _spread(values: Sequence[float]) -> str:
    return f"{100 * fmean(values):.1f}" + (f" ± {100 * stdev(values):.1f}" if len(values) > 1 else "")


def _literal(text: str) -> str:
    """The text with Markdown's markup escaped."""
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(text.split())))


def _flattened(result: Result) -> Result:
    own = {name: value for name, value in result.items() if name not in _NESTED}
    return own | {prefix + name: value for key, prefix in _NESTED.items() for name, value in result[key].items()}
