"""`flagprompt export`."""

from pathlib import Path
from typing import Annotated

import typer

from flagprompt.cli.flags import Overwrite
from flagprompt.utils.reporting import log


def export(
    *,
    run: Annotated[Path, typer.Option(metavar="DIR", help="An auto or single-token run.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    int8: Annotated[bool, typer.Option("--int8", help="Keep the matrices in 8 bits, for smaller graphs.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a run as ONNX, so that it predicts without torch."""
    from flagprompt.predictors.onnx.export import export_onnx
    from flagprompt.predictors.runs.load import load_run

    export_onnx(load_run(run), out, overwrite, int8=int8)
    log.info("exported to %s; give that folder to --run", out)
