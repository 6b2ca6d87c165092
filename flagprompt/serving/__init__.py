"""A predictor behind HTTP, with FastAPI and uvicorn. They are imported on first use, as they come with an extra."""

from __future__ import annotations  # so that `help` shows the signatures without those imports

import socket
from pathlib import Path
from typing import TYPE_CHECKING

from flagprompt.errors import FlagpromptError, require
from flagprompt.serving.settings import ServerOptions, check_server, find_token
from flagprompt.utils.reporting import log

if TYPE_CHECKING:
    from fastapi import FastAPI

    from flagprompt.predictors.base import Predictor


def create_app(
    run: str | Path | Predictor,
    *,
    token: str | None = None,
    max_body: int = ServerOptions.max_body,
    max_queue: int = ServerOptions.max_queue,
) -> FastAPI:
    """Load a run's models, and make the ASGI app that `serve` runs. Use it to mount a classifier in your own server.

    It needs `flagprompt[serve]`. An app doesn't know its address, so whether it needs a token is yours to decide.

    Args:
        run: A run's folder or hub name, or a predictor. Its `doubt` says whether flagged rows get a label.
        token: The bearer token that `/predict` requires. By default it is FLAGPROMPT_TOKEN, if that is set.
        max_body: The most bytes in a request.
        max_queue: The most rows that may wait to be scored.

    Returns:
        An app with `POST /predict`, `GET /health` and an OpenAPI page at `/docs`.

    Examples:
        >>> from fastapi.testclient import TestClient
        >>> from flagprompt import zero_shot
        >>> client = TestClient(create_app(zero_shot("examples/tickets/task.toml")))
        >>> [answer] = client.post("/predict", json={"inputs": ["I was charged twice."]}).json()
        >>> list(answer["probabilities"])
        ['billing', 'delivery', 'bug', 'praise']
    """
    options, token = ServerOptions(max_body=max_body, max_queue=max_queue), find_token(token)
    require("fastapi_offline", "serve")

    from flagprompt.predictors.runs.load import load_run
    from flagprompt.serving.app import build_app

    return build_app(load_run(run) if isinstance(run, str | Path) else run, options, token)


def serve(
    run: str | Path | Predictor,
    *,
    host: str = ServerOptions.host,
    port: int = ServerOptions.port,
    token: str | None = None,
    max_body: int = ServerOptions.max_body,
    max_queue: int = ServerOptions.max_queue,
) -> None:
    """Answer predictions over HTTP until SIGTERM or Ctrl-C, and then finish the requests in hand.

    The port opens once the models are loaded. Requests that arrive together are scored in one batch.

    Args:
        run: A run's folder or hub name, or a predictor.
        host: The address to listen on. Any but loopback needs a token.
        port: The port. With 0 a free one is picked, and logged.
        token: As for `create_app`.
        max_body: As for `create_app`.
        max_queue: As for `create_app`.

    Raises:
        FlagpromptError: If the address needs a token and there is none, or the port is taken.

    Examples:
        >>> serve("runs/demo", host="0.0.0.0")
        Traceback (most recent call last):
        flagprompt.errors.FlagpromptError: other machines could reach the host 0.0.0.0, so it needs a token; ...
    """
    family, address, token = check_server(ServerOptions(host=host, port=port), token)

    import uvicorn
    from fastapi.middleware.trustedhost import TrustedHostMiddleware

    # asyncio turns off Nagle's algorithm, which would hold each answer for 40 ms, only if the protocol is named.
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)  # before the models load, so that a taken port shows at once
        except OSError as error:
            raise FlagpromptError(f"can't listen on port {port} of the host {host}: {error.strerror}") from None
        app = create_app(run, token=token, max_body=max_body, max_queue=max_queue)
        own = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
        if token is None:
            # Otherwise a web page could read the answers, by pointing its own domain at loopback (DNS rebinding).
            app.add_middleware(TrustedHostMiddleware, allowed_hosts=[own, host, "localhost"])
        listener.listen()
        log.info("serving on http://%s:%d, with its OpenAPI page at /docs", own, listener.getsockname()[1])
        # There is no access log, since a client may put its text in the address. Only h11 limits a header's size.
        uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, http="h11", ws="none")).run([listener])
