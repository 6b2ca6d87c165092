"""The student: a small sentence encoder that is fine-tuned on the stack's soft labels, as in PET."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from flagprompt.cloze import Batch
from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.features import extract
from flagprompt.methods.auto.ridge import MOST_CENTRES
from flagprompt.methods.auto.routing import stacked_predictor
from flagprompt.methods.distillation import Distillation, held_out_rows, with_soft_labels
from flagprompt.methods.job import Job
from flagprompt.models import EncoderModel, Hardware, Model
from flagprompt.models.activations import layers_of
from flagprompt.options import DoubtOptions, TrainingOptions
from flagprompt.predictors.base import Array, log_sigmoid, log_softmax, probabilities
from flagprompt.predictors.explaining.heads import record_origins
from flagprompt.predictors.head import FEWEST_OOD_ROWS, Features, Head, HeadTerm, centroid_distances, ood_features
from flagprompt.predictors.stacked import StackedPredictor
from flagprompt.predictors.windows import Windowed
from flagprompt.tasks import Example, Task
from flagprompt.training import Trainer

_FEATURE = "0.embedding"  # all that its head reads
_HELD_OUT_SHARE = 0.2
_EPOCHS, _BATCH_SIZE, _LEARNING_RATE, _TEMPERATURE = 3, 32, 2e-4, 2.0
_TRAINED_LAYERS = 6
_PENALTIES = np.logspace(-3, 1, 9)
_LEAST_PROBABILITY = 1e-4  # the teacher's scores for labels that are less likely than this are noise
_SOFTENING = 0.3  # the factor on the teacher's scores for a row that fits no label


@dataclass(frozen=True)
class ScoredRows:
    """Rows with the teacher's answers. Those for a labelled row are out of fold."""

    rows: Sequence[Example]
    scores: Array  # [rows, labels]
    fits: Array  # [rows]: the p-values of being in distribution, or 1 if the teacher has none

    def of(self, indices: Array) -> ScoredRows:
        return ScoredRows([self.rows[index] for index in indices], self.scores[indices], self.fits[indices])

    @property
    def fits_none(self) -> Array:
        return self.fits < DoubtOptions().min_fit


class EncoderStudent(NamedTuple):
    predictor: StackedPredictor
    encoder: Candidate  # fine-tuned
    taught_on: int  # rows
    held_out: ScoredRows  # rows that it has not seen
    features: Features  # its own, of those rows


class _EncoderDistillation(Distillation):
    """Distillation into an encoder, whose label scores are a linear function of its embedding."""

    only_shapes_loss = True  # the Trainer needn't keep the head, since `train_student` takes it from here

    def __init__(self, mean: Array, weights: Array, bias: Array) -> None:
        super().__init__(_TEMPERATURE)
        self.mean, self.weights, self.bias = (
            nn.Parameter(torch.tensor(each, dtype=torch.float32)) for each in (mean, weights, bias)
        )

    def label_scores(self, model: Model, batch: Batch) -> Tensor:
        return (model(batch).states - self.mean) @ self.weights + self.bias


def train_student(job: Job, encoder: Candidate, answers: ScoredRows, detects_ood: bool) -> EncoderStudent:
    """Fine-tune a copy of the encoder on most of the teacher's answers, and calibrate it on the rest.

    The head is fitted on the frozen embeddings first, since a random one would distort the encoder before it had learnt
    anything (Kumar et al., 2022).
    """
    from sklearn.linear_model import RidgeCV  # slow to import, and most runs have no student

    is_held_out = np.zeros(len(answers.rows), dtype=bool)
    is_held_out[held_out_rows(answers.rows, (), job.options.seed, _HELD_OUT_SHARE)] = True
    taught, held_out = answers.of(np.flatnonzero(~is_held_out)), answers.of(np.flatnonzero(is_held_out))
    embeddings = _embedded(job, encoder, taught.rows).values
    targets, mean = _targets(job.task, taught), embeddings.mean(axis=0)
    probe = RidgeCV(_PENALTIES).fit(embeddings - mean, targets, [row.weight for row in taught.rows])
    objective = _EncoderDistillation(mean, probe.coef_.T, probe.intercept_)
    student = _fine_tuned(job, encoder, with_soft_labels(job.task, taught.rows, targets, _TEMPERATURE), objective)

    mean, weights, bias = (each.detach().cpu().numpy() for each in objective.parameters())
    term = HeadTerm(weights, mean, np.ones_like(mean))
    own = _embedded(job, student, held_out.rows)
    factor = _inverse_temperature(job.task, term.scores(own) + bias, held_out.scores)
    term.weights = weights * np.float32(factor)
    head = Head({_FEATURE: term}, factor * bias)
    if detects_ood and len(fitting := np.flatnonzero(~held_out.fits_none)) >= FEWEST_OOD_ROWS:
        _add_detector(head, own.of_rows(fitting))
    predictor = stacked_predictor(job, [student], lambda _: head)
    return EncoderStudent(predictor, student, len(taught.rows), held_out, {_FEATURE: own})


def keep_neighbours(job: Job, student: EncoderStudent, rows: Sequence[Example]) -> None:
    """Store the labelled rows' embeddings, for `explain`. Only a student that answers alone needs its own."""
    head, rows = student.predictor.head, rows[:MOST_CENTRES]
    term, embeddings = head.terms[_FEATURE], _embedded(job, student.encoder, rows)
    term.centres, term.is_linear = term.scaled(embeddings.values[:MOST_CENTRES]), np.ones(1, dtype=bool)
    record_origins(head, rows, [{"embedding": embeddings}])


def _embedded(job: Job, encoder: Candidate, rows: Sequence[Example]) -> Windowed:
    return extract(job, [encoder], rows)[encoder]["embedding"]


def _targets(task: Task, answers: ScoredRows) -> Array:
    """[rows, labels]: the scores to learn. A labelled row's own label counts as much as the teacher's answer.

    A row that fits no label is taught with little confidence, so that the student passes on those that are like it.
    """
    shares = probabilities(task, answers.scores * np.where(answers.fits_none, _SOFTENING, 1)[:, None])
    for index, row in enumerate(answers.rows):
        if row.label is not None:
            shares[index] = (shares[index] + np.array(task.target(row))) / 2
    logs = np.log(shares + _LEAST_PROBABILITY)
    if task.is_multi_label:
        return logs - np.log(1 - shares + _LEAST_PROBABILITY)
    return logs - logs.mean(axis=1, keepdims=True)


def _fine_tuned(job: Job, encoder: Candidate, rows: Sequence[Example], objective: Distillation) -> Candidate:
    [frozen], given = encoder.extractor, job.options
    source = frozen.model.source
    model = EncoderModel.from_pretrained(source.name, revision=source.revision, config=frozen.model.config)
    options = TrainingOptions(
        precision="auto" if given.precision == "int8" else given.precision,
        device=str(Hardware.choose(given).device),  # a device map's max_memory may have named it
        micro_batch_size=given.micro_batch_size,
        seed=given.seed,
        epochs=_EPOCHS,
        batch_size=_BATCH_SIZE,
        lr=_LEARNING_RATE,
        log_interval=len(rows),  # the progress bar says enough
    )
    model.materialize(Hardware.choose(options), trainable=True)
    _freeze_lower_layers(model.network)
    _turn_off_dropout(model.network)
    # On a CPU in bf16, the fused attention's backward pass is many times slower than the plain one.
    with sdpa_kernel(SDPBackend.MATH) if model.hardware.device.type == "cpu" else nullcontext():
        Trainer(options, objective=objective).train(model, rows, collate_fn=frozen.strategy)
    return replace(encoder, extractor=[replace(frozen, model=model)])


def _freeze_lower_layers(network: Any) -> None:
    if layers := layers_of(network):
        network.requires_grad_(False)
        for layer in layers[-_TRAINED_LAYERS:]:
            layer.requires_grad_(True)


def _turn_off_dropout(network: nn.Module) -> None:
    """It is slow on a CPU, and soft labels regularize enough."""
    for module in network.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0


def _inverse_temperature(task: Task, scores: Array, teacher: Array) -> float:
    """The factor on the scores that brings their probabilities closest to the teacher's."""
    shares = probabilities(task, teacher)

    def cross_entropy(factor: float) -> float:
        own = factor * scores
        if task.is_multi_label:
            return -(log_sigmoid(own) - (1 - shares) * own).sum()
        return -(shares * log_softmax(own)).sum()

    return float(minimize_scalar(cross_entropy, bounds=(0.2, 5), method="bounded").x)


def _add_detector(head: Head, embeddings: Windowed) -> None:
    """Out-of-distribution statistics from held-out rows that fit. A centroid weighs them by its label's probability."""
    [term], scores = head.terms.values(), head.scores({_FEATURE: embeddings})
    scaled, shares = term.scaled(embeddings.values), np.exp(log_softmax(scores))
    # Each label also counts one row at the mean, or a rare one's centroid would be the very row that is measured by it.
    term.centroids = (shares.T @ scaled / (shares.sum(axis=0)[:, None] + 1)).astype(np.float32)
    distances = centroid_distances(Windowed.whole(scaled), term.centroids[scores.argmax(axis=1)])
    head.calibrate_ood(ood_features(scores, [distances]))
