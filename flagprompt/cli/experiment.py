"""`flagprompt experiment`."""

from pathlib import Path
from typing import Annotated

import typer

from flagprompt.errors import FlagpromptError
from flagprompt.utils.reporting import aligned, counted


def experiment(
    file: Annotated[Path, typer.Argument(help="A TOML file that describes the grid.")],
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the results go. Finished cells there are reused.")],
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

    results = run_experiment(file, out, dry_run=dry_run, keep_weights=keep_weights, overwrite=overwrite)
    if dry_run:
        columns = ("task", "model", "method", "pattern", "shots", "seed", "training_rows", "status")
        print(
            aligned([columns, *([str("-" if row[name] is None else row[name]) for name in columns] for row in results)])
        )
        return
    print(markdown(results), end="")
    if failed := sum(row["status"] == "failed" for row in results):
        raise FlagpromptError(f"{failed} of {counted(len(results), 'cell')} failed; the same command tries them again")
