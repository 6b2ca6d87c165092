"""Weighs the learners by how well their held-out scores predict the labels, and drops models that add nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from flagprompt.methods.auto.base_learners import BaseLearner
from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.folds import Folds
from flagprompt.predictors.base import Array, log_sigmoid, log_softmax

LearnersByModel = Mapping[Candidate, Sequence[BaseLearner]]

# What a learner weighs before any rows are seen, and that weight's deviation as a multiple of it.
_CLOZE_WEIGHT, _HEAD_WEIGHT = 0.4, 1.0
_SPREAD = 1.5
_TAILS = 4  # the degrees of freedom of that prior, which lets enough rows take a weight far from it
# Labels are taken to be as common as in the rows plus this many each, since people pick examples unevenly.
_PSEUDO_COUNT = 10
_MOST_CELLS = 500_000
# A model stays if it lowers the rows' summed loss by more than this, in nats.
_LEAST_GAIN, _LEAST_GAIN_A_ROW = 1.0, 0.004
_ROWS_TO_DROP_AN_ENCODER, _ROWS_TO_DROP_THE_CLOZE = 12, 200


@dataclass(frozen=True)
class Stack:
    candidates: list[Candidate]
    weights: dict[BaseLearner, float]
    offset: Array  # [labels]
    loss: float

    def held_out(self) -> Array:
        """[rows, labels]"""
        return self.offset + sum(weight * learner.held_out for learner, weight in self.weights.items())


def choose(by_model: LearnersByModel, folds: Folds, rows: Array) -> Stack:
    """The best stack of at most one cloze and any encoders, as judged on `rows`, which is a mask."""

    def stack(candidates: list[Candidate]) -> Stack:
        return weigh({candidate: by_model[candidate] for candidate in candidates}, folds, rows)

    count = (rows & folds.testable).sum()
    encoders = [candidate for candidate in by_model if not candidate.is_cloze]
    stacks = [stack([candidate, *encoders]) for candidate in by_model if candidate.is_cloze] or [stack(encoders)]
    best = min(stacks, key=lambda each: each.loss) if count else stacks[0]
    # The costliest come first, so where either of two will do, the cheaper one stays.
    for candidate in best.candidates:
        can_tell = count >= (_ROWS_TO_DROP_THE_CLOZE if candidate.is_cloze else _ROWS_TO_DROP_AN_ENCODER)
        if can_tell and not candidate.is_required and len(best.candidates) > 1:
            smaller = stack([other for other in best.candidates if other is not candidate])
            if smaller.loss - best.loss < _least_gain(count):
                best = smaller
    return best


def has_room_to_gain(by_model: LearnersByModel, folds: Folds) -> bool:
    """Whether one more model is worth running. It seldom removes more than a third of the loss."""
    count, loss = folds.testable.sum(), choose(by_model, folds, np.ones_like(folds.testable)).loss
    return count < _ROWS_TO_DROP_AN_ENCODER or loss / 3 >= _least_gain(count)


def _least_gain(rows: int) -> float:
    return _LEAST_GAIN + _LEAST_GAIN_A_ROW * rows


def weigh(by_model: LearnersByModel, folds: Folds, rows: Array) -> Stack:
    """The likeliest weights, none below zero. With few rows they stay near their usual values."""
    learners = [learner for learners in by_model.values() for learner in learners]
    is_multi, labels = folds.kind == "multi-label", folds.targets.shape[1]
    judged = np.flatnonzero(rows & folds.testable)
    indices = judged[: max(_MOST_CELLS // labels, 500)]
    votes = np.stack([learner.held_out[indices] for learner in learners], axis=-1).astype(
        np.float64
    )  # [rows, labels, learners]
    # Heads alone must carry the whole decision, which takes more weight the more labels there are.
    has_cloze = any(learner.feature == "scores" for learner in learners)
    head_weight = _HEAD_WEIGHT if has_cloze else (_HEAD_WEIGHT + 3 * np.log(labels)) / len(learners)
    usual = np.array([_CLOZE_WEIGHT if learner.feature == "scores" else head_weight for learner in learners])
    offset = np.zeros(labels)
    if is_multi:
        # One more learner says no to every label, which sets how many a row gets.
        votes, usual = np.concatenate([votes, -np.ones_like(votes[..., :1])], axis=-1), np.append(usual, 1.0)
        offset = np.log((folds.counts + 0.5) / (len(folds.targets) - folds.counts + 0.5))
    targets, balance = folds.targets[indices], folds.balance[indices]
    # Scaled to the number of rows that they are worth.
    balance = (
        balance[:, None] * balance.sum() / max(np.square(balance).sum(), 1e-9) * len(judged) / max(len(indices), 1)
    )

    def loss_and_gradient(weights: Array) -> tuple[float, Array]:
        scores, surprise = votes @ weights + offset, (weights - usual) / (_SPREAD * usual)
        logs = log_sigmoid(scores) if is_multi else log_softmax(scores)
        losses = -(logs - (1 - targets) * scores) if is_multi else -targets * logs
        gradient = np.tensordot(balance * (np.exp(logs) - targets), votes, axes=2)
        odds = 1 + np.square(surprise) / _TAILS
        penalty, slope = (_TAILS + 1) / 2 * np.log(odds).sum(), (_TAILS + 1) / _TAILS * surprise / odds
        return (balance * losses).sum() + penalty, gradient + slope / (_SPREAD * usual)

    found = minimize(loss_and_gradient, usual, jac=True, method="L-BFGS-B", bounds=[(0, None)] * len(usual))
    if is_multi:
        offset = offset - found.x[-1]
    elif folds.kind == "single-label":
        offset = np.log(folds.counts + _PSEUDO_COUNT)
    return Stack(list(by_model), dict(zip(learners, found.x.tolist(), strict=False)), offset, found.fun)
