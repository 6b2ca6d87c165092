"""`flagprompt serve`."""

import signal
import sys
from dataclasses import asdict
from typing import Annotated

from flagprompt import serving
from flagprompt.cli.flags import Run, Without, refuse
from flagprompt.cli.requests import check_doubt
from flagprompt.errors import FlagpromptError
from flagprompt.options import LAUNCHER_OPTIONS, DoubtOptions, ScoringOptions
from flagprompt.serving.settings import ServerOptions, check_server
from flagprompt.utils.launch import current_launch


def serve(
    *,
    run: Run,
    server: ServerOptions,
    doubt: DoubtOptions,
    options: Annotated[ScoringOptions, Without(LAUNCHER_OPTIONS)],
) -> None:
    """Answer predictions over HTTP.

    POST {"inputs": [...]} to /predict, or open /docs. If FLAGPROMPT_TOKEN is set, requests need it as a bearer token.
    """
    if current_launch() is not None:
        raise FlagpromptError("serve runs in one process, without a launcher")
    if not doubt.abstain:
        refuse(doubt.changed(), "a server's answers show flags only with --abstain")
    check_server(server, token=None)  # before a run is downloaded

    from flagprompt.predictors.runs.load import load_run

    predictor = load_run(run, options)
    check_doubt(doubt, predictor.task, predictor)
    predictor.doubt = doubt
    # uvicorn finishes the requests in hand and then passes the signal on. Stopping when asked is no failure.
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        serving.serve(predictor, **asdict(server))
    finally:
        signal.signal(signal.SIGTERM, previous)
