"""Scores any number of records in bounded memory."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError
from flagprompt.models.base import Model
from flagprompt.models.batching import Budget

Scores = NDArray[np.float64]  # [labels]
States = dict[str, NDArray[np.float32]]  # "states" and perhaps "context", each [width]
T = TypeVar("T")


def score_labels(model: Model, records: Batch, budget: Budget, advance: Callable[[int], None]) -> list[Scores]:
    """Each record's label scores, in the records' order."""
    return in_batches(
        model, records, budget, advance, lambda batch: _label_scores(model, batch, _answer_scores(model, batch, budget))
    )


def read_states(
    model: Model, records: Batch, budget: Budget, advance: Callable[[int], None]
) -> list[tuple[Scores, States]]:
    """The same, with the states that the pass gives."""

    def read(batch: Batch) -> Iterable[tuple[Scores, States]]:
        output = model(batch, states=True)
        found = {"states": output.states, "context": output.context}
        states = {name: tensor.cpu().numpy() for name, tensor in found.items() if tensor is not None}
        scores = _label_scores(model, batch, output.scores)
        return [(row, {name: array[index] for name, array in states.items()}) for index, row in enumerate(scores)]

    return in_batches(model, records, budget, advance, read)


@torch.no_grad()
def in_batches(
    model: Model, records: Batch, budget: Budget, advance: Callable[[int], None], work: Callable[[Batch], Iterable[T]]
) -> list[T]:
    shapes = [model.shape(records, record) for record in records.records]
    results: dict[int, T] = {}
    with model.evaluating():
        while pending := [index for index in range(len(records)) if index not in results]:
            for group in budget.plan([shapes[index] for index in pending]):
                indices = [pending[position] for position in group]
                try:
                    rows = work(records.of(records.records[index] for index in indices))
                except torch.OutOfMemoryError:
                    budget.shrink([shapes[index] for index in indices])
                    break
                results.update(zip(indices, rows, strict=True))
                advance(len(indices))
    return [results[index] for index in range(len(records))]


def _label_scores(model: Model, batch: Batch, answer_scores: Tensor) -> list[Scores]:
    scores = batch.label_scores(answer_scores).cpu().double().numpy()
    if not np.isfinite(scores.max(axis=1)).all():
        raise FlagpromptError(f"the model's scores are not finite in {model.hardware.precision}")
    return [row[: record.label_count] for row, record in zip(scores, batch.records, strict=True)]


def _answer_scores(model: Model, batch: Batch, budget: Budget) -> Tensor:
    """A record with so many answers that they alone overrun the budget is scored in parts."""
    record = batch.records[0]
    if len(batch) == 1 and not batch.single_token and len(record.answers) > 1:
        whole, least = model.shape(batch, record), model.shape(batch, replace(record, answers=record.answers[:1]))
        if whole.rows > 1 and whole.tokens > max(budget.tokens, 2 * least.length):
            middle = len(record.answers) // 2
            halves = (replace(record, answers=part) for part in (record.answers[:middle], record.answers[middle:]))
            return torch.cat([_answer_scores(model, batch.of([half]), budget) for half in halves], dim=1)
    return model(batch).scores
