"""`flagprompt export`."""

from pathlib import Path
from typing import Annotated

import typer

from flagprompt.cli.flags import Overwrite
from flagprompt.utils.reporting import log


def export(
    *,
    run: Annotated[str, typer.Option("--run", metavar="RUN", help="An auto or single-token run, or one to --merge.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    merge: Annotated[
        bool, typer.Option("--merge", help="Write a plain run, with LoRA or IA3 folded into its weights, and no ONNX.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a run as ONNX, so that it predicts without torch, or merge its adapter."""
    from flagprompt.predictors.onnx.export import export_onnx
    from flagprompt.predictors.runs.load import load_run
    from flagprompt.predictors.runs.merge import merge_adapter

    (merge_adapter if merge else export_onnx)(load_run(run), out, overwrite)
    log.info("exported to %s; give that folder to --run", out)
