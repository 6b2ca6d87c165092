"""`flagprompt experiment`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from flagprompt.errors import FlagpromptError
from flagprompt.utils.reporting import aligned, counted, printable

_NAMES = ("task", "model", "method", "pattern", "shots", "seed")
_LISTED = (*_NAMES, "training_rows", "dev_rows", "evaluation_rows", "fits", "status")


def experiment(
    file: Annotated[Path, typer.Argument(help="A TOML file that describes the grid.")],
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the results go. Finished cells there are reused.")],
    shard: Annotated[
        str | None,
        typer.Option(
            metavar="I/N", help="Run only the Ith of N shares of the cells, I from 1. Shards may run at once."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file and list its cells; write nothing.")
    ] = False,
    keep_weights: Annotated[bool, typer.Option("--keep-weights", help="Keep each cell's run folder.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace reports in the folder that this experiment didn't write.")
    ] = False,
) -> None:
    """Train and evaluate each cell of a grid.

    The grid is a product of tasks, models, methods, patterns, shots and seeds.
    """
    from flagprompt.experiments.reports import markdown
    from flagprompt.experiments.running import run_experiment

    results = run_experiment(
        file, out, shard=_parsed(shard), dry_run=dry_run, keep_weights=keep_weights, overwrite=overwrite
    )
    if dry_run:
        lines = ([printable(str("-" if row[name] is None else row[name])) for name in _LISTED] for row in results)
        print(aligned([_LISTED, *lines]))
        return
    # One shard's own cells would give misleading means, so it prints the table of all the shards so far.
    print(markdown(results) if shard is None else (out / "results.md").read_text("utf-8"), end="")
    if failed := sum(row["status"] == "failed" for row in results):
        raise FlagpromptError(f"{failed} of {counted(len(results), 'cell')} failed; the same command tries them again")


def _parsed(shard: str | None) -> tuple[int, int] | None:
    if shard is None:
        return None
    if not (numbers := re.fullmatch(r"([0-9]+)/([0-9]+)", shard)):
        raise FlagpromptError(f"--shard takes I/N with I from 1 to N, such as 1/4; got {shard!r}")
    return int(numbers[1]), int(numbers[2])
