"""What unlabeled rows add to a stack: each label's real share, and self-training on the stack's own pseudo-labels."""

from collections.abc import Callable
from typing import cast

import numpy as np

from flagprompt.methods.auto.base_learners import BaseLearner, ridge_learner
from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.features import FeaturesByModel
from flagprompt.methods.auto.folds import Folds
from flagprompt.methods.auto.stacking import ROWS_TO_JUDGE, LearnersByModel, Stack
from flagprompt.predictors.base import Array, log_softmax

_SHARPNESS = 2.0  # the pseudo-labels' inverse temperature
_ROWS_TO_TRUST = 500
_PSEUDO_COUNT = 10  # rows of each label that are added to the counted shares, so that a few rows move them little


def with_real_shares(stack: Stack, by_model: LearnersByModel, unlabeled: FeaturesByModel) -> Stack:
    """The stack with its label prior moved to the shares that it finds in the unlabeled rows."""
    scores = {
        learner: learner.term.scores(unlabeled[candidate][learner.feature]) + learner.bias
        for candidate in stack.candidates
        for learner in by_model[candidate]
    }
    return stack.shifted(_prior_shift(stack.combined(scores), stack.offset))


def self_trained(
    stack: Stack,
    by_model: LearnersByModel,
    features: FeaturesByModel,
    unlabeled: FeaturesByModel,
    folds: Folds,
    names_of: Callable[[Candidate], Array | None],
) -> dict[Candidate, list[BaseLearner]]:
    """The stack's heads, each fitted again on the labelled rows and on the stack's labels for the others.

    A head thus learns what all the learners say, label words included, and smooths that over rows that lie close.
    """

    def refitted(candidate: Candidate, learner: BaseLearner, pseudo_labels: Array | None) -> BaseLearner:
        own, others = features[candidate][learner.feature], unlabeled[candidate][learner.feature]
        return ridge_learner(learner.feature, own, folds, names_of(candidate), others, pseudo_labels)

    by_fit = {}  # each [folds + 1, rows, labels], or for the label words, which no fold changes much, [rows, labels]
    for candidate in stack.candidates:
        for learner in by_model[candidate]:
            if learner.feature == "scores":
                by_fit[learner] = unlabeled[candidate]["scores"].values + learner.bias
            else:
                by_fit[learner] = cast(Array, refitted(candidate, learner, None).on_unlabeled)
    shifted = np.stack([scores + _prior_shift(scores, stack.offset) for scores in stack.combined(by_fit)])
    labels = np.exp(log_softmax(_SHARPNESS * shifted))
    return {
        candidate: [refitted(candidate, each, labels) for each in by_model[candidate] if each.feature != "scores"]
        for candidate in stack.candidates
    }


def is_better(self_trained: Stack, plain: Stack, folds: Folds, unlabeled: int) -> bool:
    """By cross-validation, unless the labelled rows are too few to overrule what many unlabeled ones usually give."""
    is_usual = unlabeled >= _ROWS_TO_TRUST and folds.validation.testable.sum() < ROWS_TO_JUDGE
    return bool(is_usual or self_trained.loss < plain.loss)


def _prior_shift(scores: Array, log_prior: Array) -> Array:
    """[labels]: the first step of expectation-maximization for a shift in the label prior (Saerens et al., 2002).

    More steps need better calibration than a few labelled rows give: they drift to the label that is most confused.
    """
    counts = np.exp(log_softmax(scores)).sum(axis=0) + _PSEUDO_COUNT * len(log_prior) * np.exp(log_softmax(log_prior))
    return np.log(counts / counts.sum()) - log_softmax(log_prior)
