"""Dynamic batching: one thread scores, and takes all the requests that have gathered as one batch."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from flagprompt.predictors.base import Predictor
from flagprompt.tasks import Choice, Example, Prediction
from flagprompt.utils.reporting import silenced

# A batch takes whole requests. More rows than this would add to the wait, and little to the speed.
_MOST_ROWS = 256
# Clients that were answered together send again together, but not in the same instant. If the first of them were
# scored alone, every other batch would have one row. So a batch waits for as many requests as were last in hand,
# for at most this share of the last batch's time, within these bounds. A lone client never waits.
_WAIT_SHARE, _LEAST_WAIT, _MOST_WAIT = 0.25, 0.005, 0.05


class _Request(NamedTuple):
    rows: Sequence[Example]
    answer: asyncio.Future[list[Prediction]]


class Batcher:
    """A queue of requests in front of a predictor. Making one loads the predictor's models."""

    def __init__(self, predictor: Predictor) -> None:
        self.waiting_rows = 0
        self._predictor = predictor
        self._thread = ThreadPoolExecutor(1, "flagprompt-scoring")
        self._queue: deque[_Request] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._gathered: asyncio.Event | None = None
        self._expected, self._wait = 1, 0.0
        self._thread.submit(_warm_up, predictor).result()

    async def predict(self, rows: Sequence[Example]) -> list[Prediction]:
        """One request's predictions. An error in scoring is raised only for the request that has the faulty row."""
        request = _Request(rows, asyncio.get_running_loop().create_future())
        self._queue.append(request)
        self.waiting_rows += len(rows)
        if self._gathered is not None and self._has_gathered():
            self._gathered.set()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await request.answer

    def _has_gathered(self) -> bool:
        return len(self._queue) >= self._expected or self.waiting_rows >= _MOST_ROWS

    async def _drain(self) -> None:
        while self._queue:
            if not self._has_gathered():
                self._gathered = asyncio.Event()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._gathered.wait(), self._wait)
            batch, start = self._take(), time.monotonic()
            await self._answer(batch)
            self._expected = len(batch) + len(self._queue)
            self._wait = min(max(_WAIT_SHARE * (time.monotonic() - start), _LEAST_WAIT), _MOST_WAIT)

    def _take(self) -> list[_Request]:
        batch = [self._queue.popleft()]
        rows = len(batch[0].rows)
        while self._queue and rows + len(self._queue[0].rows) <= _MOST_ROWS:
            batch.append(self._queue.popleft())
            rows += len(batch[-1].rows)
        self.waiting_rows -= rows
        return batch

    async def _answer(self, batch: Sequence[_Request]) -> None:
        rows = [row for request in batch for row in request.rows]
        try:
            predictions = await asyncio.wrap_future(self._thread.submit(_predict, self._predictor, rows))
        except Exception as error:
            if len(batch) > 1:  # halving finds the faulty request, and the others still share batches
                await self._answer(batch[: len(batch) // 2])
                await self._answer(batch[len(batch) // 2 :])
            elif not batch[0].answer.cancelled():
                batch[0].answer.set_exception(error)
            return
        remaining = iter(predictions)
        for request in batch:
            own = [next(remaining) for _ in request.rows]
            if not request.answer.cancelled():
                request.answer.set_result(own)


def _predict(predictor: Predictor, rows: Sequence[Example]) -> list[Prediction]:
    with silenced():  # a cut or unread row is flagged in its answer, and a progress bar costs more than a row
        return predictor.predict(rows)


def _warm_up(predictor: Predictor) -> None:
    """Load every model, even one that only some rows reach, and whatever else a first prediction loads."""
    task, words = predictor.task, ("good", "bad")
    choices = tuple(map(Choice, words, task.labels or words, strict=False)) if task.is_choice else ()
    rows = [Example(dict.fromkeys(task.fields, "It was good."), choices=choices)]
    for part in predictor.parts:
        part.read(part.strategy(rows), predictor.options, lambda _: None)
    _predict(predictor, rows)
