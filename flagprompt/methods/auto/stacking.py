"""Stacking: logistic regression on the base learners' out-of-fold scores, and the selection of models by its loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import minimize

from flagprompt.methods.auto.base_learners import BaseLearner
from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.folds import Folds
from flagprompt.predictors.base import Array, log_sigmoid, log_softmax
from flagprompt.predictors.head import on_scale

LearnersByModel = Mapping[Candidate, Sequence[BaseLearner]]

# The Student-t prior on a learner's weight: its centre, its scale as a multiple of that, and its degrees of freedom.
_CLOZE_WEIGHT, _HEAD_WEIGHT = 0.4, 1.0
_PRIOR_SCALE, _PRIOR_FREEDOM = 1.5, 4
# With one row a label, no held-out rows can raise the weights from that cautious centre, so it starts higher: by a
# factor beside a cloze, and to a total for heads alone. Both were fitted to one-shot draws from six training sets.
_ONE_SHOT_FACTOR, _ONE_SHOT_TOTAL = 1.5, 18.0
# Additive smoothing of the label prior. It is heavy because people pick their examples unevenly.
_PSEUDO_COUNT = 10
_MOST_SCORES = 500_000  # rows times labels; a few weights need no more
# A model stays if it lowers the rows' summed loss by more than this, in nats.
_LEAST_GAIN, _LEAST_GAIN_A_ROW = 1.0, 0.004
_ROWS_TO_DROP_AN_ENCODER = 12
# With fewer rows, cross-validation is too noisy to overrule what usually helps, such as the cloze.
ROWS_TO_JUDGE = 200
_ROWS_TO_ORDER, _LEAST_VARIANCE = 12, 0.02  # the second as a share of the scale's own


@dataclass(frozen=True)
class Stack:
    candidates: list[Candidate]
    weights: dict[BaseLearner, float]
    offset: Array  # [labels]
    loss: float  # the negative log-posterior
    ordinal: Array | None = None  # for ordered labels: see `on_scale`

    def held_out(self) -> Array:
        """[validated rows, labels]: out-of-fold scores."""
        return self.combined({learner: learner.held_out for learner in self.weights})

    def combined(self, scores: Mapping[BaseLearner, Array]) -> Array:
        """The stack's scores, from those of its learners."""
        return on_scale(self.offset + sum(weight * scores[each] for each, weight in self.weights.items()), self.ordinal)

    def shifted(self, by: Array) -> Self:
        """The stack whose scores are all higher by these [labels] amounts."""
        if self.ordinal is None:
            return replace(self, offset=self.offset + by)
        return replace(self, ordinal=self.ordinal + np.outer([0, 0, 1], by))


def select_stack(by_model: LearnersByModel, folds: Folds, rows: Array | bool = True) -> Stack:
    """Model selection: the cloze with the lowest loss, and then backward elimination of models that add too little.

    `rows` is a mask of the validated rows to judge by.
    """

    def stack(candidates: list[Candidate]) -> Stack:
        return fit_stack({candidate: by_model[candidate] for candidate in candidates}, folds, rows)

    count = (folds.validation.testable & rows).sum()
    encoders = [candidate for candidate in by_model if not candidate.is_cloze]
    stacks = [stack([candidate, *encoders]) for candidate in by_model if candidate.is_cloze] or [stack(encoders)]
    best = min(stacks, key=lambda each: each.loss) if count else stacks[0]
    # The costliest come first, so where either of two will do, the cheaper one stays.
    for candidate in best.candidates:
        can_tell = count >= (ROWS_TO_JUDGE if candidate.is_cloze else _ROWS_TO_DROP_AN_ENCODER)
        if can_tell and not candidate.is_required and len(best.candidates) > 1:
            smaller = stack([other for other in best.candidates if other is not candidate])
            if smaller.loss - best.loss < _least_gain(int(count)):
                best = smaller
    return best


def has_room_to_gain(by_model: LearnersByModel, folds: Folds) -> bool:
    """Whether one more model is worth running. It seldom removes more than a third of the loss."""
    count, loss = folds.validation.testable.sum(), select_stack(by_model, folds).loss
    return count < _ROWS_TO_DROP_AN_ENCODER or loss / 3 >= _least_gain(int(count))


def _least_gain(rows: int) -> float:
    return _LEAST_GAIN + _LEAST_GAIN_A_ROW * rows


def fit_stack(by_model: LearnersByModel, folds: Folds, rows: Array | bool = True) -> Stack:
    """One non-negative weight for each learner: the MAP estimate of a logistic regression, under a Student-t prior.

    With few rows the weights stay near the prior's centre, and its heavy tails let many rows take them far from it.
    Their sum acts as an inverse temperature, so this also calibrates the probabilities.
    """
    learners = [learner for learners in by_model.values() for learner in learners]
    is_multi, labels, validation = folds.is_multi_label, len(folds.counts), folds.validation
    usable = np.flatnonzero(validation.testable & rows)
    used = usable[: max(_MOST_SCORES // labels, 500)]
    # [rows, labels, learners]
    inputs = np.stack([learner.held_out[used] for learner in learners], axis=-1).astype(np.float64)
    prior, offset = _prior_weights(learners, folds), np.zeros(labels)
    if is_multi:
        # An intercept that all labels share, which sets how many a row gets.
        inputs, prior = np.concatenate([inputs, -np.ones_like(inputs[..., :1])], axis=-1), np.append(prior, 1.0)
        offset = np.log((folds.counts + 0.5) / (len(folds.numbers) - folds.counts + 0.5))
    targets, row_weights = validation.targets[used], validation.weights[used, None]
    # They add up to Kish's effective sample size of all the usable rows.
    row_weights *= row_weights.sum() / max(np.square(row_weights).sum(), 1e-9) * len(usable) / max(len(used), 1)

    def loss_and_gradient(weights: Array) -> tuple[float, Array]:
        scores = inputs @ weights + offset
        logs = log_sigmoid(scores) if is_multi else log_softmax(scores)
        losses = -(logs - (1 - targets) * scores) if is_multi else -targets * logs
        gradient = np.tensordot(row_weights * (np.exp(logs) - targets), inputs, axes=2)
        penalty, slope = _student_t_penalty(weights, prior)
        return (row_weights * losses).sum() + penalty, gradient + slope

    found = minimize(loss_and_gradient, prior, jac=True, method="L-BFGS-B", bounds=[(0, None)] * len(prior))
    if is_multi:
        offset = offset - found.x[-1]
    elif folds.is_single_label:
        offset = np.log(folds.sample_weights @ folds.targets + _PSEUDO_COUNT)
    return Stack(list(by_model), dict(zip(learners, found.x.tolist(), strict=False)), offset, found.fun)


def with_order(stack: Stack, values: Sequence[float] | None, folds: Folds, rows: Array | bool = True) -> Stack:
    """For labels with `values` on a scale, the stack as an ordinal model, unless many rows speak against that.

    The model is linear discriminant analysis of one number: a row's expected value under the stack's probabilities.
    Its mean is linear in the label's value, so every row informs all labels, and only neighbours get confused.
    """
    used = folds.validation.testable & rows
    # The middle of three steps, such as neutral, is often a kind of its own, so many rows must speak for the order.
    if values is None or used.sum() < (_ROWS_TO_ORDER if len(values) > 3 else ROWS_TO_JUDGE):
        return stack
    scale, scores = np.array(values), stack.held_out()[used]
    targets, weights = folds.validation.targets[used], folds.validation.weights[used]
    places, own = np.exp(log_softmax(scores)) @ scale, targets @ scale
    if np.ptp(own) == 0:
        return stack
    line = np.polynomial.Polynomial.fit(own, places, 1, w=np.sqrt(weights))
    variance = max(np.average(np.square(places - line(own)), weights=weights), _LEAST_VARIANCE * scale.var())
    ordinal = np.stack([scale, line(scale) / variance, stack.offset - np.square(line(scale)) / (2 * variance)])
    plain, ordered = (
        -weights @ (targets * log_softmax(each - stack.offset)).sum(axis=1)
        for each in (scores, on_scale(scores, ordinal))
    )
    return replace(stack, ordinal=ordinal) if ordered < plain or used.sum() < ROWS_TO_JUDGE else stack


def _prior_weights(learners: Sequence[BaseLearner], folds: Folds) -> Array:
    """[learners]: the centre of the prior."""
    is_one_shot = folds.validation.is_one_shot
    if any(learner.feature == "scores" for learner in learners):
        usual = np.array([_CLOZE_WEIGHT if learner.feature == "scores" else _HEAD_WEIGHT for learner in learners])
        return usual * _ONE_SHOT_FACTOR if is_one_shot else usual
    # Heads alone must carry the whole decision, which takes more weight the more labels there are.
    total = _HEAD_WEIGHT + 3 * np.log(len(folds.counts))
    return np.full(len(learners), (max(total, _ONE_SHOT_TOTAL) if is_one_shot else total) / len(learners))


def _student_t_penalty(weights: Array, centre: Array) -> tuple[float, Array]:
    """The prior's negative log-density, up to a constant, and its gradient."""
    scale = _PRIOR_SCALE * centre
    deviation = (weights - centre) / scale
    base = 1 + np.square(deviation) / _PRIOR_FREEDOM
    return (_PRIOR_FREEDOM + 1) / 2 * np.log(base).sum(), (1 + 1 / _PRIOR_FREEDOM) * deviation / base / scale
