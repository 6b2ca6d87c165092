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
from flagprompt.models.batching import TokenBudget
from flagprompt.models.fastpaths.int8 import quantize
from flagprompt.models.fastpaths.onednn import Product, has_onednn, multiplying_by, onednn_product

Scores = NDArray[np.float64]  # [labels]
Arrays = dict[str, NDArray[np.float32]]  # what a pass gives for one record


def score_labels(model: Model, records: Batch, budget: TokenBudget, advance: Callable[[int], None]) -> list[Scores]:
    """Each record's label scores, in the records' order."""

    def read(batch: Batch) -> dict[str, Tensor]:
        return {"scores": batch.label_scores(_answer_scores(model, batch, budget))}

    return _checked_scores(model, records, in_batches(model, records, budget, advance, read))


def read_states(
    model: Model, records: Batch, budget: TokenBudget, advance: Callable[[int], None]
) -> list[tuple[Scores, Arrays]]:
    """Each record's label scores, with its [width] "states" and, from an encoder-decoder, its "context"."""

    def read(batch: Batch) -> dict[str, Tensor]:
        output = model(batch, states=True)
        found = {"scores": batch.label_scores(output.scores), "states": output.states, "context": output.context}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    rows = in_batches(model, records, budget, advance, read)
    return list(zip(_checked_scores(model, records, rows), rows, strict=True))


@torch.no_grad()
def in_batches(
    model: Model,
    records: Batch,
    budget: TokenBudget,
    advance: Callable[[int], None],
    work: Callable[[Batch], dict[str, Tensor]],
) -> list[Arrays]:
    """Call `work` on batches that fit the budget, and return each record's row of the tensors that it gives.

    A batch that runs out of memory is split. Results leave the device only at the end, so that a GPU never idles.
    """
    shapes = [model.shape(records, record) for record in records.records]
    pending = dict.fromkeys(range(len(records)))
    results: list[tuple[list[int], dict[str, Tensor]]] = []
    with model.evaluating(), multiplying_by(_product(model)):
        while remaining := list(pending):
            for group in budget.plan([shapes[index] for index in remaining]):
                indices = [remaining[position] for position in group]
                try:
                    results.append((indices, work(records.of(records.records[index] for index in indices))))
                except torch.OutOfMemoryError:
                    budget.shrink([shapes[index] for index in indices])
                    break
                for index in indices:
                    del pending[index]
                advance(len(indices))
    rows: list[Arrays] = [{} for _ in shapes]
    for indices, tensors in results:
        for name, tensor in tensors.items():
            for index, row in zip(indices, tensor.cpu().numpy(), strict=True):
                rows[index][name] = row
    return rows


def _product(model: Model) -> Product | None:
    """The matrix multiplication to use in place of torch's own, if any."""
    if model.hardware.precision == "int8":
        return model.cached("int8", lambda: quantize(model))
    is_plain = model.hardware.precision == "fp32" and model.placement is None
    return onednn_product if is_plain and has_onednn(model.hardware.device) else None


def _checked_scores(model: Model, records: Batch, rows: list[Arrays]) -> list[Scores]:
    """Pop each row's scores, drop their padding, and check that they are finite."""
    pairs = zip(rows, records.records, strict=True)
    scores = [row.pop("scores")[: record.label_count].astype(np.float64) for row, record in pairs]
    if not np.isfinite([row.max() for row in scores]).all():
        raise FlagpromptError(f"the model's scores are not finite in {model.hardware.precision}")
    return scores


def _answer_scores(model: Model, batch: Batch, budget: TokenBudget) -> Tensor:
    """[examples, answers] scores. A record whose answers alone overrun the budget is scored in parts."""
    record = batch.records[0]
    if len(batch) == 1 and not batch.single_token and len(record.answers) > 1:
        whole, least = model.shape(batch, record), model.shape(batch, replace(record, answers=record.answers[:1]))
        if whole.rows > 1 and whole.tokens > max(budget.tokens, 2 * least.length):
            middle = len(record.answers) // 2
            halves = (replace(record, answers=part) for part in (record.answers[:middle], record.answers[middle:]))
            return torch.cat([_answer_scores(model, batch.of([half]), budget) for half in halves], dim=1)
    return model(batch).scores
