"""`flagprompt export`."""

from pathlib import Path
from typing import Annotated

import typer

from flagprompt.cli.flags import Overwrite, refuse
from flagprompt.utils.reporting import log


def export(
    *,
    run: Annotated[str, typer.Option("--run", metavar="RUN", help="An auto or single-token run, or one to --merge.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    merge: Annotated[
        bool, typer.Option("--merge", help="Write a plain run, with LoRA or IA3 folded into its weights, and no ONNX.")
    ] = False,
    int8: Annotated[bool, typer.Option("--int8", help="Keep the matrices in 8 bits, for smaller graphs.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a run as ONNX, so that it predicts without torch, or merge its adapter."""
    from flagprompt.predictors.onnx.export import export_onnx
    from flagprompt.predictors.runs.load import load_run
    from flagprompt.predictors.runs.merge import merge_adapter

    if merge:
        refuse(["int8"] * int8, "--merge writes no ONNX; export the merged run afterwards")
        merge_adapter(load_run(run), out, overwrite)
    else:
        export_onnx(load_run(run), out, overwrite, int8=int8)
    log.info("exported to %s; give that folder to --run", out)
