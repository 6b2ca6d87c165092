"""An experiment's reports: each cell in JSON and CSV, and the tables in Markdown and LaTeX."""

import io
import json
from collections.abc import Sequence

from flagprompt.experiments.cells import Result
from flagprompt.experiments.markup import latex_table, markdown_table, markdown_text
from flagprompt.experiments.summary import described, grouped, picks, scores, stages
from flagprompt.io.writing import write_separated

_PREFIXES = {"metrics": "", "training_metrics": "training_", "dev_metrics": "dev_", "majority": "majority_"}
_ONLY_IN_JSON = ("candidates", "splits", "stages")


def reports(results: Sequence[Result]) -> dict[str, bytes]:
    """The content of each report but the plots, by file name."""
    flat = [_flattened(result) for result in results]
    columns = list(dict.fromkeys(name for row in flat for name in row))
    separated = io.StringIO(newline="")
    write_separated(separated, [columns, *([row.get(name) for name in columns] for row in flat)], ",")
    return {
        "results.csv": separated.getvalue().encode("utf-8-sig"),
        "results.json": (json.dumps(results, indent=2) + "\n").encode(),
        "results.md": markdown(results).encode(),
        "results.tex": latex(results).encode(),
    }


def markdown(results: Sequence[Result]) -> str:
    """The table of scores; then any of PET's stages, what was picked, and the failures."""
    parts = [markdown_table(table) for table in (scores(results), stages(results), picks(results)) if table.rows]
    if failures := grouped((result for result in results if result["error"]), "task", "method", "error"):
        parts.append("".join(markdown_text("- On {}, {} failed: {}".format(*key)) + "\n" for key in failures))
    return "\n".join(parts)


def latex(results: Sequence[Result]) -> str:
    """The table of scores, and any of PET's stages, for `\\input`."""
    tables = [latex_table(table) for table in (scores(results), stages(results)) if table.rows]
    return "% These tables need \\usepackage{booktabs}.\n" + "\n".join(tables)


def _flattened(result: Result) -> Result:
    own = {name: value for name, value in result.items() if name not in (*_PREFIXES, *_ONLY_IN_JSON)}
    figures = {prefix + name: value for key, prefix in _PREFIXES.items() for name, value in result[key].items()}
    return own | {"picked": described(result["picked"])} | figures
