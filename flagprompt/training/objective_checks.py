"""Refuses an objective that classifies with parameters of its own.

A predictor has only the model, so such a training would reach a low loss and then predict badly. There are two checks:
one of the autograd graph on the first batch, and one of accuracy on the training rows after the last.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flagprompt.cloze import Batch, Record
from flagprompt.errors import FlagpromptError, listing
from flagprompt.models import Model
from flagprompt.training.objectives import LabelLoss, Objective

Target = tuple[float, ...]

_MOST_ROWS, _ROWS_IN_A_PASS = 64, 8
# The objective is refused if it beats the scores by this much balanced accuracy, with this z in McNemar's test.
_LEAST_LEAD, _LEAST_Z = 0.1, 1.5


def needs_checking(objective: Objective) -> bool:
    return not objective.only_shapes_loss and any(parameter.requires_grad for parameter in objective.parameters())


def loss_through_scores(objective: Objective, model: Model, batch: Batch) -> tuple[Tensor, int | Tensor]:
    """Call the objective, and raise an error if its loss has no gradient through the model's scores."""
    with _outputs_of(model) as outputs:
        loss, count = objective(model, batch)
    scores = [(each.scores, each.logits, each.token_scores and each.token_scores.values) for each in outputs]
    sources = {tensor.grad_fn for tensors in scores for tensor in tensors if tensor is not None}
    if outputs and sources.isdisjoint(_graph(loss)):
        raise _refusal(objective, "its loss doesn't train the model's scores")
    return loss, count


@torch.no_grad()
def check_scores_suffice(objective: Objective, model: Model, records: Batch) -> None:
    """After training, raise an error if the objective is clearly more accurate on the training rows than the scores.

    An objective's prediction for a row is taken to be the label that gives the lowest loss.
    """
    rows = records.records[:: math.ceil(len(records) / _MOST_ROWS)]
    rows = tuple(replace(row, target=_hard_target(row, records.is_multi_label)) for row in rows)
    objective.to(model.hardware.device)
    plain = _is_correct(LabelLoss(), model, records.of(rows))
    if all(plain):
        return
    leads = [own - usual for own, usual in zip(_is_correct(objective, model, records.of(rows)), plain, strict=True)]
    sizes = Counter(row.target for row in rows)
    lead = sum(each / sizes[row.target] for each, row in zip(leads, rows, strict=True)) / len(sizes)
    if lead >= _LEAST_LEAD and sum(leads) >= _LEAST_Z * math.sqrt(sum(map(abs, leads))):
        found = f"it gets {sum(plain) + sum(leads)} of {len(rows)} training rows right, and the scores {sum(plain)}"
        raise _refusal(objective, found)


def _refusal(objective: Objective, evidence: str) -> FlagpromptError:
    names = listing((name for name, each in objective.named_parameters() if each.requires_grad), 4)
    return FlagpromptError(
        f"the objective {type(objective).__name__} classifies with parameters of its own ({names}): {evidence}. "
        "Predictions come from the model's scores alone, so compute the loss from those, or train a HeadModel. "
        "If the parameters are meant to be dropped, set only_shapes_loss = True on the objective"
    )


@contextmanager
def _outputs_of(model: Model) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    with model.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        yield outputs


def _graph(tensor: Tensor) -> set[Any]:
    """The autograd nodes that a backward pass from the tensor would run."""
    seen: set[Any] = set()
    waiting = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def _hard_target(row: Record, is_multi_label: bool) -> Target:
    assert row.target is not None
    return row.target if is_multi_label else tuple(float(share == max(row.target)) for share in row.target)


def _is_correct(objective: Objective, model: Model, records: Batch) -> list[bool]:
    """For each row, whether the loss is lower with its own target than with any that another row has."""
    targets, correct = {row.target for row in records.records}, []
    for start in range(0, len(records), _ROWS_IN_A_PASS):
        rows = records.records[start : start + _ROWS_IN_A_PASS]
        loss_of = _loss_function(objective, model, records)
        true_loss = loss_of(rows)
        for index, row in enumerate(rows):
            rivals = [each for each in targets - {row.target} if len(each or ()) == row.label_count]
            swapped = ([*rows[:index], replace(row, target=each), *rows[index + 1 :]] for each in rivals)
            correct.append(all(true_loss < loss_of(each) for each in swapped))
    return correct


def _loss_function(objective: Objective, model: Model, records: Batch) -> Callable[[Sequence[Record]], float]:
    cached: Any = _CachedModel(model)
    return lambda rows: float(objective(cached, records.of(rows))[0])


class _CachedModel:
    """Wraps a model so that batches that differ only in their targets share one forward pass."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, batch: Batch, *arguments: Any, **settings: Any) -> Any:
        key = repr([[(row.before, row.after, row.answers) for row in batch.records], arguments, settings])
        if key not in self._outputs:
            self._outputs[key] = self._model(batch, *arguments, **settings)
        return self._outputs[key]
