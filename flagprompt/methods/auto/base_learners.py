"""Turns each feature into label scores, both for new rows and, held out, for the labelled ones."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from flagprompt.methods.auto.folds import Folds
from flagprompt.methods.auto.ridge import fit_ridge
from flagprompt.predictors.base import Array, log_softmax
from flagprompt.predictors.head import HeadTerm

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
    feature: str
    term: HeadTerm
    bias: Array  # [labels]
    held_out: Array  # [rows, labels]


def find_learners(
    features: Mapping[str, Array], folds: Folds, names: Array | None, calibrate: bool
) -> list[BaseLearner]:
    """`names` are the embeddings of what the labels are called."""
    return [
        _cloze_learner(feature, folds, calibrate) if name == "scores" else head_learner(name, feature, folds, names)
        for name, feature in features.items()
    ]


def head_learner(
    name: str, feature: Array, folds: Folds, names: Array | None, unlabeled: Array | None = None
) -> BaseLearner:
    term, held_out = fit_ridge(feature, folds, name in ("embedding", "difference"), names, unlabeled)
    title = _TITLES[name] + ("" if unlabeled is None else f", self-trained on {len(unlabeled):,} unlabeled rows")
    return BaseLearner(title, name, term, np.zeros(held_out.shape[1]), held_out)


def _cloze_learner(scores: Array, folds: Folds, calibrate: bool) -> BaseLearner:
    def bias(rows: Array) -> Array:
        if not calibrate or folds.kind == "regression":
            return np.zeros(scores.shape[1])
        if folds.kind == "multi-label":
            return -scores[rows].mean(axis=0)
        return _balancing_bias(scores[rows], folds.targets[rows])

    held_out = scores.astype(np.float32)
    for fold in folds:
        held_out[fold] += bias(~fold)
    term, on_all = HeadTerm(np.ones(scores.shape[1], dtype=np.float32)), bias(np.ones(len(scores), dtype=bool))
    return BaseLearner(_TITLES["scores"], "scores", term, on_all, held_out)


def _balancing_bias(scores: Array, targets: Array) -> Array:
    """The shift under which, were all labels equally common, each would get the same share of the probability."""
    counts = targets.sum(axis=0)
    seen = counts > 0
    weights = targets @ (1 / np.maximum(counts, 1)) / seen.sum()
    bias = -weights @ scores
    for _ in range(_BALANCING_ROUNDS):
        shares = weights @ np.exp(log_softmax(_BALANCING_SHARPNESS * (scores + bias)[:, seen]))
        bias[seen] -= np.log(np.maximum(shares * seen.sum(), 1e-9))
    # One row a label says little about the model's leanings.
    return bias * len(scores) / (len(scores) + seen.sum() / 2)
