"""The routes, and the status that each fault gets. No text from a request is ever logged."""

import asyncio
import traceback
from hmac import compare_digest
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from flagprompt.errors import FlagpromptError
from flagprompt.predictors.base import Predictor
from flagprompt.serving.batching import Batcher
from flagprompt.serving.inputs import as_examples, body_schema, decode_inputs
from flagprompt.serving.settings import ServerOptions
from flagprompt.tasks import Example, Task
from flagprompt.tasks.data.predictions import json_lines
from flagprompt.utils.reporting import log

# Without a limit, a client that stalls in mid-request would keep the server from stopping.
_SECONDS_FOR_A_BODY = 20
_FAULTS = {
    400: "The body is not JSON.",
    401: "The bearer token is missing or wrong.",
    408: "The body took too long to arrive.",
    413: "The body has too many bytes or rows.",
    422: "The body has the wrong shape, or a row can't be scored.",
    503: "The queue is full.",
}


class Answer(BaseModel):
    """One row's prediction, as `flagprompt predict` prints it."""

    label: Any = Field(description="A list in a multi-label task, a number in a regression, and null if withheld.")
    probabilities: dict[str, float] = Field({}, description="By label. Absent in a regression and for an unread row.")
    doubt: str | None = Field(None, description="Why the label is withheld.")
    cut: bool = Field(False, description="Present if the row was too long to be read whole.")


class Fault(BaseModel):
    detail: str = Field(description="The cause.")


def build_app(predictor: Predictor, options: ServerOptions, token: str | None) -> FastAPI:
    task, batcher = predictor.task, Batcher(predictor)
    # Swagger UI's files are served from here, so the page works offline and shows no text to another site's scripts.
    app = FastAPIOffline(title="flagprompt", version="1", redoc_url=None)

    async def check_token(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if given is None or not compare_digest(given.credentials.encode(), str(token).encode()):
            raise HTTPException(401, "the bearer token is missing or wrong", {"WWW-Authenticate": "Bearer"})

    @app.post(
        "/predict",
        response_model=list[Answer],
        responses={status: {"model": Fault, "description": cause} for status, cause in _FAULTS.items()},
        dependencies=[] if token is None else [Depends(check_token)],
        # The body is read here, since FastAPI would read all of it before the token is checked.
        openapi_extra={
            "requestBody": {"required": True, "content": {"application/json": {"schema": body_schema(task)}}}
        },
    )
    async def predict(request: Request) -> Response:
        """Classify the inputs. The answers are in their order."""
        try:
            rows = _rows(task, await _body(request, options.max_body), options.max_queue)
            if batcher.waiting_rows + len(rows) > options.max_queue:
                raise HTTPException(503, "the queue is full; try again shortly", {"Retry-After": "1"})
            predictions = await batcher.predict(rows) if rows else []
        except HTTPException:
            raise
        except FlagpromptError as error:
            raise HTTPException(422, _sendable(str(error)).decode()) from None
        except Exception as error:  # its message may quote a row
            place = traceback.extract_tb(error.__traceback__)[-1]
            log.error("a request failed: %s at %s:%s", type(error).__name__, Path(place.filename).name, place.lineno)
            raise HTTPException(500, f"scoring failed with {type(error).__name__}") from None
        lines = json_lines(zip(rows, predictions, strict=True), abstain=predictor.doubt.abstain)
        return Response(_sendable(f"[{','.join(map(str.rstrip, lines))}]"), media_type="application/json")

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the models are loaded. It needs no token."""
        return {"status": "ok"}

    return app


async def _body(request: Request, most: int) -> bytes:
    """It stops at the first byte too many, or before any if the request declares its length."""
    too_large = f"the body has more than {most:,} bytes, which is the limit"
    if int(request.headers.get("content-length", 0)) > most:
        raise HTTPException(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise HTTPException(413, too_large)
    except TimeoutError, ClientDisconnect:
        cause = f"the body didn't arrive within {_SECONDS_FOR_A_BODY} seconds"
        raise HTTPException(408, cause, {"Connection": "close"}) from None
    return bytes(body)


def _rows(task: Task, body: bytes, most: int) -> list[Example]:
    try:
        inputs = decode_inputs(body)
    except ValueError as error:
        raise HTTPException(422 if isinstance(error, FlagpromptError) else 400, str(error)) from None
    # Such a request would never fit the queue, so 503 would be the wrong advice.
    if len(inputs) > most or len(rows := as_examples(task, inputs)) > most:
        raise HTTPException(413, f"the body has more than {most:,} rows, which is the limit")
    return rows


def _sendable(text: str) -> bytes:
    """A label may hold half of a surrogate pair."""
    return text.encode(errors="replace")
