"""Knowledge distillation (Hinton et al., 2015), with a check on held-out rows that the student has learned.

The teacher may be anything, since only its label scores are needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from flagprompt.cloze import Batch, CollateStrategy
from flagprompt.cloze.records import padded_array
from flagprompt.models import Model
from flagprompt.options import TrainingOptions
from flagprompt.predictors.base import Array, Predictor, log_softmax, probabilities
from flagprompt.predictors.single import TorchScorer
from flagprompt.tasks import Example, Task
from flagprompt.training import Objective, Trainer
from flagprompt.training.schedule import Schedule
from flagprompt.training.trainer import EarlierStages

_ABSENT = -1e9  # the score of an outcome that a row doesn't have
LEAST_FIDELITY = 0.5
# Passes over the rows, and the fewest steps. A new head starts from nothing, so it takes longer than a cloze.
_CLOZE_SCHEDULE, _HEAD_SCHEDULE = (1, 80), (3, 300)
_MOST_STEPS = 5000  # PET's own count, for tens of thousands of rows
_FEWEST_TO_SPLIT, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 100, 30, 1000


class Distillation(Objective):
    """KL(soft labels || model) at a temperature, times its square and the row's weight."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"

    def forward(self, model: Model, batch: Batch) -> tuple[Tensor, int]:
        scores = self.label_scores(model, batch) / self.temperature
        targets = batch.targets(scores.device)
        if batch.is_multi_label:  # each label has a yes and a no of its own
            scores, targets = torch.stack([scores, 0 * scores], -1), torch.stack([targets, 1 - targets], -1)
        log_probs = scores.log_softmax(-1)
        divergence = torch.xlogy(targets, targets) - targets * log_probs.masked_fill(targets == 0, 0)
        return self.temperature**2 * (divergence.flatten(1) * batch.weights(scores.device)).sum(), len(batch)

    def label_scores(self, model: Model, batch: Batch) -> Tensor:
        """[examples, labels]"""
        return batch.label_scores(model(batch).scores)


@dataclass(frozen=True)
class Student:
    """A trained student, and how it did in the check."""

    predictor: Predictor
    checked: list[int]  # the unlabeled rows of the check, by index
    is_held_out: bool  # False if there were too few rows to spare any, so that it was trained on those too
    scores: Array  # [checked rows, outcomes]
    fidelity: float

    @property
    def has_learned(self) -> bool:
        return self.fidelity >= LEAST_FIDELITY


def distil(
    model: Model,
    strategy: CollateStrategy,
    unlabeled: Sequence[Example],
    scores: Array,
    options: TrainingOptions,
    temperature: float,
    *,
    labelled: Sequence[Example] = (),
    dev: Sequence[Example] | None = None,
    fewest_steps: int = 0,
    earlier: EarlierStages | None = None,
) -> Student:
    """Train `model` in place on a teacher's `scores` ([unlabeled rows, outcomes]) and on the labelled rows.

    Where `options` leaves the steps or the learning rate open, `with_default_schedule` fills them in.
    """
    task, held_out = strategy.task, held_out_rows(unlabeled, labelled, options.seed)
    taught = sorted(set(range(len(unlabeled))) - set(held_out))
    rows = with_soft_labels(task, [unlabeled[index] for index in taught], scores[taught], temperature)
    if labelled:
        with np.errstate(divide="ignore"):  # a wrong label's score is the logarithm of 0
            known = _padded([np.log(task.target(row) or ()) for row in labelled])
        rows += with_soft_labels(task, labelled, known, temperature)
    options = with_default_schedule(options, model, len(rows), fewest_steps)
    trainer = Trainer(options, objective=Distillation(temperature))
    predictor = trainer.train(model, rows, dev, collate_fn=strategy, earlier=earlier)

    checked = held_out or taught[:_MOST_HELD_OUT]
    own = raw_scores(predictor, [unlabeled[index] for index in checked])
    return Student(predictor, checked, bool(held_out), own, fidelity(own, scores[checked], temperature))


def with_default_schedule(options: TrainingOptions, model: Model, rows: int, fewest_steps: int = 0) -> TrainingOptions:
    """Fill in a student's steps, between a floor and a ceiling, and its learning rate."""
    settled = Trainer(options).options  # a DeepSpeed config may set the batch size and the rate
    if settled.lr is None and options.peft is None:
        # The usual rate is for a few labelled rows, which a higher one overfits. An adapter's is high already.
        options = replace(options, lr=2 * model.family.learning_rate)
    if options.steps is not None or options.epochs is not None:
        return options
    epochs, floor = _CLOZE_SCHEDULE if model.kind == "cloze" else _HEAD_SCHEDULE
    steps = min(epochs * Schedule.plan(settled, rows, usual_lr=0).steps_per_epoch, _MOST_STEPS)
    return replace(options, steps=max(steps, floor, fewest_steps))


def held_out_rows(
    unlabeled: Sequence[Example], labelled: Sequence[Example], seed: int, share: float = 0.1
) -> list[int]:
    """The indices of about that share of the unlabeled rows, or none if they are few. No other has their text."""
    texts = [row.folded_digest() for row in unlabeled]
    distinct = sorted(set(texts) - {row.folded_digest() for row in labelled})
    if len(distinct) < _FEWEST_TO_SPLIT:
        return []
    count = min(max(_FEWEST_HELD_OUT, int(share * len(distinct))), _MOST_HELD_OUT)
    drawn = set(np.random.default_rng(seed).choice(distinct, count, replace=False).tolist())
    return [index for index, text in enumerate(texts) if text in drawn]


def fidelity(scores: Array, teacher: Array, temperature: float) -> float:
    """How much of the teacher's soft labels `scores` explain: 1 if all, and 0 if no more than their mean does.

    It is R squared with the KL divergence in place of the squared error. Both arrays are [rows, outcomes].
    """
    teacher = teacher[:, : scores.shape[1]]  # other rows may have had more choices than any of these
    log_targets = log_softmax(teacher / temperature)
    targets = np.exp(log_targets)
    mean = np.where(teacher > _ABSENT / 2, np.log(targets.mean(axis=0).clip(1e-30)), _ABSENT)
    own, baseline = ((targets * (log_targets - log_softmax(each))).sum() for each in (scores / temperature, mean))
    # The floor keeps the ratio finite where all rows have one soft label.
    return float(1 - own / max(baseline, 1e-4 * len(targets)))


def with_soft_labels(task: Task, rows: Sequence[Example], scores: Array, temperature: float) -> list[Example]:
    """The rows, each labelled with the probabilities of its `scores` ([rows, outcomes]) at the temperature."""
    result = []
    for row, shares in zip(rows, probabilities(task, scores / temperature), strict=True):
        outcomes = task.outcomes_of(row)
        label = tuple(compress(outcomes, shares > 0.5)) if task.is_multi_label else outcomes[shares.argmax()]
        result.append(replace(row, label=label, soft_label=tuple(shares[: len(outcomes)].tolist())))
    return result


def raw_scores(predictor: Predictor, rows: Sequence[Example]) -> Array:
    """One model's label scores, [rows, outcomes], without any calibration that its predictor has."""
    [part] = predictor.parts
    bare = TorchScorer(task=part.task, options=predictor.options, model=part.model, strategy=part.strategy)
    return _padded([scored.scores for _, scored in bare.raw_scores(rows)])


def _padded(rows: Sequence[Array]) -> Array:
    """Rows of scores as one array. In a choice task, their lengths may differ."""
    return padded_array([np.maximum(row, _ABSENT) for row in rows], _ABSENT)
