"""Scores any number of records in bounded memory."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError
from flagprompt.models.base import Model
from flagprompt.models.batching import Budget

Scores = NDArray[np.float64]  # [labels]


@torch.no_grad()
def score_labels(model: Model, records: Batch, budget: Budget, advance: Callable[[int], None]) -> list[Scores]:
    """Each record's label scores, in the records' order."""
    shapes = [model.shape(records, record) for record in records.records]
    results: dict[int, Scores] = {}
    with model.evaluating():
        while pending := [index for index in range(len(records)) if index not in results]:
            for group in budget.plan([shapes[index] for index in pending]):
                indices = [pending[position] for position in group]
                batch = records.of(records.records[index] for index in indices)
                try:
                    scores = batch.label_scores(_answer_scores(model, batch, budget)).cpu().double().numpy()
                except torch.OutOfMemoryError:
                    budget.shrink([shapes[index] for index in indices])
                    break
                if not np.isfinite(scores.max(axis=1)).all():
                    raise FlagpromptError(f"the model's scores are not finite in {model.hardware.precision}")
                for index, row in zip(indices, scores, strict=True):
                    results[index] = row[: records.records[index].label_count]
                advance(len(indices))
    return [results[index] for index in range(len(records))]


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
