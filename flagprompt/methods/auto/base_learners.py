"""The base learners of the stack. Each turns one feature into label scores."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flagprompt.methods.auto.folds import Folds
from flagprompt.methods.auto.ridge import fit_ridge
from flagprompt.predictors.base import Array, log_softmax
from flagprompt.predictors.head import HeadTerm
from flagprompt.predictors.windows import Windowed

_TITLES = {
    "scores": "label words' scores",
    "states": "head on the state at the blank",
    "context": "head on the input's mean state",
    "embedding": "head on the embedding",
    "difference": "head on the embeddings' difference",
    "cosine": "head on the embeddings' cosine",
}
_BALANCING_ROUNDS, _BALANCING_SHARPNESS = 30, 0.7


@dataclass(frozen=True, eq=False)
class BaseLearner:
    title: str
    feature: str  # the name of the one that it reads
    term: HeadTerm  # fitted on all the rows
    bias: Array  # [labels]
    held_out: Array  # [validated rows, labels]: out-of-fold scores
    on_unlabeled: Array | None = None  # as a `Ridge` has them


def fit_learners(
    features: Mapping[str, Windowed], folds: Folds, names: Array | None, calibrate: bool
) -> list[BaseLearner]:
    """A learner for each of one model's features. `names` are the embeddings of the labels' names."""
    return [
        _cloze_learner(feature.values, folds, calibrate)
        if name == "scores"
        else ridge_learner(name, feature, folds, names)
        for name, feature in features.items()
    ]


def ridge_learner(
    name: str,
    feature: Windowed,
    folds: Folds,
    names: Array | None,
    unlabeled: Windowed | None = None,
    pseudo_labels: Array | None = None,
) -> BaseLearner:
    """Kernel ridge regression on a hidden state or an embedding. The arguments are those of `fit_ridge`."""
    ridge = fit_ridge(feature, folds, name in ("embedding", "difference"), names, unlabeled, pseudo_labels)
    title = _TITLES[name]
    if pseudo_labels is not None:
        title += f", self-trained on {pseudo_labels.shape[1]:,} unlabeled rows"
    return BaseLearner(title, name, ridge.term, np.zeros(len(folds.counts)), ridge.held_out, ridge.on_unlabeled)


def _cloze_learner(scores: Array, folds: Folds, calibrate: bool) -> BaseLearner:
    """The verbalizer's log-probabilities. All that is learnt is a bias that calibrates them."""
    scores, targets = scores[folds.validation.rows], folds.validation.targets

    def bias(rows: Array) -> Array:
        if not calibrate or folds.is_regression:
            return np.zeros(scores.shape[1])
        if folds.is_multi_label:
            return -scores[rows].mean(axis=0)
        return _balancing_bias(scores[rows], targets[rows])

    held_out = scores.astype(np.float32)
    for _, in_fold in folds:
        held_out[in_fold] += bias(~in_fold)
    term, on_all = HeadTerm(np.ones(scores.shape[1], dtype=np.float32)), bias(np.ones(len(scores), dtype=bool))
    return BaseLearner(_TITLES["scores"], "scores", term, on_all, held_out)


def _balancing_bias(scores: Array, targets: Array) -> Array:
    """Prior matching by Sinkhorn's iteration: the bias that gives each label the same mean probability.

    The rows are weighted as if all labels were equally common.
    """
    counts = targets.sum(axis=0)
    seen = counts > 0
    weights = targets @ (1 / np.maximum(counts, 1)) / seen.sum()
    bias = -weights @ scores
    for _ in range(_BALANCING_ROUNDS):
        shares = weights @ np.exp(log_softmax(_BALANCING_SHARPNESS * (scores + bias)[:, seen]))
        bias[seen] -= np.log(np.maximum(shares * seen.sum(), 1e-9))
    # Shrunk toward zero, since a row or two of each label says little about the model's prior.
    return bias * len(scores) / (len(scores) + seen.sum() / 2)
