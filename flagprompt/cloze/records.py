"""Tokenized examples and batches of them, in a form that is the same for every model family."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from flagprompt.tasks import PVP
from flagprompt.tasks.kinds import Kind, OfAKind

# An exported run encodes its rows where torch is not installed.
if TYPE_CHECKING:
    import torch
    from torch import Tensor

Answer = tuple[int, ...]  # token ids


@dataclass(slots=True)  # not frozen, which would make it several times slower to build
class Record:
    """One example as token ids: the text on each side of its blank, and the answers that may fill it."""

    before: list[int]  # from the input's first token up to the blank
    after: list[int]  # from the blank to the input's last token
    answers: tuple[Answer, ...]
    answer_labels: tuple[int, ...]  # for each answer, the index of its label
    label_count: int
    target: tuple[float, ...] | None  # each label's target probability; None for an unlabeled row
    cut: tuple[tuple[str, int], ...] = ()  # each shortened field, with the tokens that it lost
    masks: int | None = None  # how many masks a masked model reads every answer from; None for each answer's own length
    weight: float = 1.0  # of its loss


@dataclass(frozen=True)
class Batch(OfAKind):
    """Records, and how their answers are scored. The model's family lays them out as tensors."""

    records: tuple[Record, ...]
    pvp: PVP
    kind: Kind  # the task's
    single_token: bool  # every record has the same answers, of one token each
    shared: int = 0  # the length of a prefix common to all records; it never includes the last token before a blank
    seed: int = 0  # the training step's, for an objective that draws at random
    # Each record has one answer, scored by the log-probability that it is right. The other label gets the remainder.
    is_free: bool = False
    redraw: Callable[[int, Random], Record] | None = None  # encodes the training row at an index with new random draws

    def __len__(self) -> int:
        return len(self.records)

    def of(self, records: Iterable[Record]) -> Self:
        """A batch of other records, to be scored in the same way."""
        return replace(self, records=tuple(records))

    def for_step(self, indices: Sequence[int], seed: int) -> Self:
        """A training step's batch: the rows at these indices, with whatever is drawn anew at each step."""
        step = replace(self, seed=seed, redraw=None)
        if self.redraw is None:
            return step.of(self.records[index] for index in indices)
        return step.of(self.redraw(index, step.generator(self.records[index])) for index in indices)

    def generator(self, record: Record) -> Random:
        """A generator seeded by the step and the record, so that its draws don't depend on the micro-batches."""
        return Random(hash((self.seed, *record.before, *record.after)))

    def label_scores(self, scores: Tensor) -> Tensor:
        """[examples, answers] to [examples, labels], with -inf where an example lacks a label.

        A label gets the mean of its phrases' scores, or in a choice task the highest of its answers'.
        """
        width = max(record.label_count for record in self.records)
        # Padding goes to one more column, which is dropped.
        labels = padded([record.answer_labels for record in self.records], width, scores.device)
        if self.is_free:
            both = scores.new_empty(len(self), 2).scatter(1, labels, scores)
            return both.scatter(1, 1 - labels, (-scores.clamp(max=-1e-7).expm1()).log())
        merged = scores.new_full((len(self), width + 1), -math.inf)
        reduction = "amax" if self.is_choice else "mean"
        return merged.scatter_reduce(1, labels, scores, reduction, include_self=False)[:, :width]

    def targets(self, device: torch.device) -> Tensor:
        """[examples, labels]: the target probabilities. An unlabeled row is all zeros."""
        rows = [record.target or (0.0,) * record.label_count for record in self.records]
        return padded(rows, 0.0, device)

    def weights(self, device: torch.device) -> Tensor:
        """[examples, 1]: each row's `sample_weight`."""
        return padded([[record.weight] for record in self.records], 0.0, device)


def padded(rows: Iterable[Iterable[float]], filler: float, device: torch.device | None = None) -> Tensor:
    """[rows, longest], padded on the right."""
    import torch

    lists = [list(row) for row in rows]
    width = max(map(len, lists))
    tensor = torch.tensor([row + [filler] * (width - len(row)) for row in lists])
    return tensor if device is None else sent(tensor, device)


def padded_array(rows: Sequence[Sequence[float] | NDArray[Any]], filler: float, least_width: int = 0) -> NDArray[Any]:
    """As `padded`, in NumPy. The array has the filler's type."""
    array = np.full((len(rows), max(least_width, *map(len, rows))), filler)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device without waiting for its queued work. Only on CUDA is a non-blocking copy safe."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def yes_scores[Array](log_shares: Array, labels: int) -> Array:
    """Turn log-softmax scores over the labels into one independent logit for each, for a multi-label task.

    Several right labels must share one blank's probability. So a logit is 0 where its label has a quarter of that, or
    with two labels a third.
    """
    return 2 * (log_shares + math.log(min(labels, 3) + 1))  # type: ignore[operator, return-value]
