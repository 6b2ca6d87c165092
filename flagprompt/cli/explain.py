"""`flagprompt explain`."""

import json
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from flagprompt.cli.flags import Overwrite, refuse
from flagprompt.cli.printing import explanation_text
from flagprompt.cli.requests import Request
from flagprompt.errors import FlagpromptError, unknown
from flagprompt.tasks.data.predictions import write_lines
from flagprompt.tasks.data.reading import FileRows
from flagprompt.utils.launch import is_main_rank
from flagprompt.utils.reporting import counted, log

_SUFFIXES = (".html", ".jsonl")
_MANY_ROWS = 200


def explain(
    *,
    request: Request,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help=".html, a page with the words highlighted, or .jsonl. Default: standard output."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line for each row.")] = False,
    rows: Annotated[int | None, typer.Option(min=1, help="Explain only the first so many rows.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Show why each row gets its label.

    That is the words that mattered most, the runner-up, what each model said, and for auto the nearest training rows.
    """
    suffix = out and out.suffix.lower()
    if out is not None:
        refuse(["json"] * as_json, "the suffix of --out chooses the format")
        if suffix not in _SUFFIXES:
            raise FlagpromptError(f"{out}: {unknown('file type', out.suffix, _SUFFIXES)}")
    output = request.output(out, overwrite)
    file, predictor = request.open(FileRows.check, with_labels=False)
    count = min(rows or len(file), len(file))
    if rows is None and count > _MANY_ROWS:
        log.info("explaining %s, at a few dozen predictions each; --rows takes only the first", counted(count, "row"))
    explanations = predictor.stream_explanations(file if rows is None else list(islice(file, rows)))

    parts: Iterator[str]
    if suffix == ".html":
        from flagprompt.predictors.explaining.page import page

        title = f"Why the rows of {Path(file.source).name} got their labels"
        parts = page(title, explanations, predictor.task.is_regression)
    elif as_json or suffix:
        parts = (json.dumps(each.as_json(), ensure_ascii=False) + "\n" for each in explanations)
    else:
        parts = (explanation_text(each) + "\n\n" for each in explanations)
    if not is_main_rank():
        deque(explanations, maxlen=0)  # this rank does its share, and rank 0 writes
    elif output is None:
        for part in parts:
            print(part, end="", flush=True)
    else:
        with output.writing() as partial:
            write_lines(partial, parts)
        log.info("explained %s in %s", counted(count, "row"), out)
