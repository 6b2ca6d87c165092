"""Kernel ridge regression from one feature to the labels, with each fold's scores from the other folds."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular

from flagprompt.methods.auto.folds import Folds
from flagprompt.predictors.base import Array, log_softmax
from flagprompt.predictors.head import HeadTerm, rbf_kernel

# Up to this many rows the regression is exact. Past it, all rows are fitted through their likeness to that many.
_MOST_CENTRES = 3072
_JITTER = 1e-3
_RIDGE, _RIDGE_FOR_NOISE, _ROWS_TO_TELL = 0.1, 1.0, 600
_ROWS_AT_ONCE = 4096
# Self-training: how a first fit's scores become soft labels, and what such a row weighs against a labelled one.
_SHARPNESS, _UNLABELED_WEIGHT = 25.0, 0.3


def fit_ridge(
    feature: Array, folds: Folds, is_embedding: bool, names: Array | None = None, unlabeled: Array | None = None
) -> tuple[HeadTerm, Array]:
    """The term, and [rows, labels] held-out scores. Each of `names` counts as one more row of its label."""
    term = _scaling(feature, is_embedding)
    scaled = [term.scaled(feature[:0] if rows is None else rows) for rows in (feature, names, unlabeled)]
    centres = np.concatenate([scaled[1], scaled[0], scaled[2]])[:_MOST_CENTRES]
    exact = centres.astype(np.float64)
    root = cholesky(rbf_kernel(exact, exact) + _JITTER * np.eye(len(exact)), lower=True)

    def mapped(rows: Array) -> Array:
        """[rows, centres], whose inner products are the kernel's values."""
        result = np.empty((len(rows), len(exact)), dtype=np.float32)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            near = rbf_kernel(rows[start : start + _ROWS_AT_ONCE].astype(np.float64), exact)
            result[start : start + _ROWS_AT_ONCE] = solve_triangular(root, near.T, lower=True, check_finite=False).T
        return result

    inputs, name_inputs, unlabeled_inputs = map(mapped, scaled)
    coded = _coding(folds)
    targets, name_targets = coded(folds.targets), coded(np.eye(len(name_inputs), folds.targets.shape[1]))
    gram, moments = _gram(inputs) + _gram(name_inputs), inputs.T @ targets + name_inputs.T @ name_targets
    unlabeled_gram = _UNLABELED_WEIGHT * _gram(unlabeled_inputs)

    def solve(gram: Array, moments: Array, ridge: float) -> Array:
        gram = gram + ridge * np.eye(len(gram))
        weights = cho_solve(cho_factor(gram, check_finite=False), moments)
        if not len(unlabeled_inputs):
            return weights
        guesses = coded(np.exp(log_softmax(_SHARPNESS * unlabeled_inputs @ weights)))
        moments = moments + _UNLABELED_WEIGHT * unlabeled_inputs.T @ guesses
        return cho_solve(cho_factor(gram + unlabeled_gram, check_finite=False), moments)

    ridges = [_RIDGE, _RIDGE_FOR_NOISE] if len(feature) >= _ROWS_TO_TELL else [_RIDGE]
    held_out = {ridge: np.zeros_like(folds.targets) for ridge in ridges}
    for fold in folds:
        own = inputs[fold]
        others = gram - _gram(own), moments - own.T @ targets[fold]
        for ridge in ridges:
            held_out[ridge][fold] = own @ solve(*others, ridge)
    ridge = min(ridges, key=lambda ridge: np.square(held_out[ridge] - targets).sum())
    weights = solve_triangular(root, solve(gram, moments, ridge), lower=True, trans="T")
    return replace(term, weights=weights.astype(np.float32), centres=centres), held_out[ridge]


def _scaling(feature: Array, is_embedding: bool) -> HeadTerm:
    """Scales rows so that two at random have a likeness of about 0.3 if they are embeddings, and else of 0.6."""
    mean, spread = feature.mean(axis=0), feature.std(axis=0)
    # A few of a language model's dimensions are far larger than the rest, and would drown them.
    scale = np.ones_like(mean) if is_embedding else 1 / (spread + 0.3 * spread.mean() + 1e-6)
    scale *= np.sqrt((1.25 if is_embedding else 0.5) / 2) / max(np.linalg.norm(spread * scale), 1e-3)
    return HeadTerm(np.zeros(0), mean, scale)


def _coding(folds: Folds) -> Callable[[Array], Array]:
    """Targets around zero, which is what a row far from all others gets."""
    if folds.kind != "single-label":
        return lambda targets: targets - folds.targets.mean(axis=0)
    # A label's rows add up, so a rare label's must count for more to be heard at all.
    heights = np.sqrt(folds.counts[folds.counts > 0].mean() / np.maximum(folds.counts, 1))
    return lambda targets: targets * heights - (targets * heights).mean(axis=1, keepdims=True)


def _gram(inputs: Array) -> Array:
    total = np.zeros((inputs.shape[1], inputs.shape[1]))
    for start in range(0, len(inputs), _ROWS_AT_ONCE):
        block = inputs[start : start + _ROWS_AT_ONCE].astype(np.float64)
        total += block.T @ block
    return total
