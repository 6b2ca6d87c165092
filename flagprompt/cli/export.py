"""`flagprompt export`."""

from pathlib import Path
from typing import Annotated

import typer

from flagprompt.cli.flags import Overwrite
from flagprompt.utils.reporting import log


def export(
    *,
    run: Annotated[str, typer.Option("--run", metavar="RUN", help="An auto or single-token run.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a run as ONNX, so that it predicts without torch."""
    from flagprompt.predictors.onnx.export import export_onnx
    from flagprompt.predictors.runs.load import load_run

    export_onnx(load_run(run), out, overwrite)
    log.info("exported to %s; give that folder to --run", out)
