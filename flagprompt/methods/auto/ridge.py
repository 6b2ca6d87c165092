"""Kernel ridge regression from one feature to the labels, in Nyström's approximation, with out-of-fold scores."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, cholesky, solve_triangular
from scipy.sparse import csr_array, eye_array

from flagprompt.methods.auto.folds import Folds
from flagprompt.predictors.base import Array
from flagprompt.predictors.head import HeadTerm, rbf_kernel
from flagprompt.predictors.windows import Windowed

# The Nyström centres. With no more rows than this, all are centres and the regression is exact.
MOST_CENTRES = 3072
_JITTER = 1e-3
# The usual penalty, and one for noisy labels that is also tried where there are enough rows to compare them.
_PENALTIES, _ROWS_TO_COMPARE = (0.1, 1.0), 600
_ROWS_AT_ONCE = 4096
_UNLABELED_WEIGHT = 0.1  # of a pseudo-labelled row, against a labelled one


class Ridge(NamedTuple):
    term: HeadTerm  # fitted on all the rows
    held_out: Array  # [validated rows, labels]: out-of-fold scores
    on_unlabeled: Array  # [folds + 1, unlabeled rows, labels]: the scores without each fold, and then with all


def fit_ridge(
    feature: Windowed,
    folds: Folds,
    is_embedding: bool,
    names: Array | None = None,
    unlabeled: Windowed | None = None,
    pseudo_labels: Array | None = None,
) -> Ridge:
    """Fit the regression without each fold, and then on all rows.

    `names` are the embeddings of the labels' names, each of which counts as one more row of its label. The `unlabeled`
    rows are only scored, unless they have `pseudo_labels`. Those are shaped as their scores are, so that no fit learns
    from labels that its own fold had a hand in.

    Each window of a long row is fitted to the row's label, so filler that rows of all labels have comes to score
    nothing. A held-out row's windows are pooled as they are in prediction.
    """
    term, unlabeled = _scaling(feature.values, is_embedding), unlabeled or Windowed.whole(feature.values[:0])
    scaled = [term.scaled(feature.values[:0] if rows is None else rows) for rows in (feature.values, names)]
    scaled.append(term.scaled(unlabeled.values))
    centres = np.concatenate([scaled[1], scaled[0], *scaled[2:] * (pseudo_labels is not None)])[:MOST_CENTRES]
    exact = centres.astype(np.float64)
    root = cholesky(rbf_kernel(exact, exact) + _JITTER * np.eye(len(exact)), lower=True)
    inputs, name_inputs, unlabeled_inputs = (_nystrom_features(rows, exact, root) for rows in scaled)
    windows, unlabeled = feature.holding(inputs), unlabeled.holding(unlabeled_inputs)
    unlabeled_gram = 0 if pseudo_labels is None else _UNLABELED_WEIGHT * _gram(unlabeled_inputs)

    def equations(gram: Array, moments: Array, penalty: float, fit: int) -> tuple[Array, Array]:
        """Both sides of the normal equations, with the penalty and any pseudo-labelled rows."""
        if pseudo_labels is not None:
            moments = moments + _UNLABELED_WEIGHT * unlabeled.reduced(np.add).T @ _centred(folds, pseudo_labels[fit])
        return gram + unlabeled_gram + penalty * np.eye(len(gram)), moments

    # A row of more windows than is usual weighs only as much as a usual one.
    shares = np.minimum(np.median(feature.counts) / feature.counts, 1).astype(np.float32) * folds.sample_weights
    by_window = np.repeat(shares, feature.counts)
    totals = windows.reduced(np.add)  # [rows, centres]
    totals = totals if (shares == 1).all() else totals * shares[:, None]

    # The normal equations are sums over the rows, so a fold is left out by subtracting its share.
    gram, moments = _gram(inputs, by_window) + _gram(name_inputs), _moments(folds, totals, folds.targets)
    moments += _moments(folds, name_inputs, eye_array(len(folds.counts), format="csr")[: len(name_inputs)])
    penalties, validation = _PENALTIES if len(windows.counts) >= _ROWS_TO_COMPARE else _PENALTIES[:1], folds.validation
    held_out = {penalty: np.zeros_like(validation.targets) for penalty in penalties}
    on_unlabeled: dict[float, list[Array]] = {penalty: [] for penalty in penalties}
    for fit, (in_fold, validated) in enumerate(folds):
        own = np.repeat(in_fold, feature.counts)
        others = (
            gram - _gram(inputs[own], by_window[own]),
            moments - _moments(folds, totals[in_fold], folds.targets[in_fold]),
        )
        tested = Windowed.joined([windows.of_rows(validation.rows[validated]), unlabeled])
        for penalty in penalties:
            scores = tested.holding(_predict(tested.values, *equations(*others, penalty, fit))).pooled()
            held_out[penalty][validated] = scores[: validated.sum()]
            on_unlabeled[penalty].append(scores[validated.sum() :].astype(np.float32))
        del others, tested
    best = min(penalties, key=lambda penalty: np.square(held_out[penalty] - _centred(folds, validation.targets)).sum())
    solution = _solve(*equations(gram, moments, best, -1))
    by_fit = np.stack([*on_unlabeled[best], unlabeled.holding(unlabeled_inputs @ solution).pooled()], dtype=np.float32)
    weights = solve_triangular(root, solution, lower=True, trans="T", overwrite_b=True)
    return Ridge(replace(term, weights=weights.astype(np.float32), centres=centres), held_out[best], by_fit)


def _solve(gram: Array, right: Array) -> Array:
    return cho_solve(cho_factor(gram, check_finite=False), right)


def _predict(inputs: Array, gram: Array, moments: Array) -> Array:
    """[rows, labels]: `inputs @ inverse(gram) @ moments`, solved for the rows or the labels, whichever are fewer."""
    return _solve(gram, inputs.T).T @ moments if len(inputs) < moments.shape[1] else inputs @ _solve(gram, moments)


def _scaling(feature: Array, is_embedding: bool) -> HeadTerm:
    """Sets the bandwidth: two random rows get a kernel value of about 0.3 if they are embeddings, and else of 0.6."""
    mean, spread = feature.mean(axis=0), feature.std(axis=0)
    # A few of a language model's dimensions are far larger than the rest, and would drown them.
    scale = np.ones_like(mean) if is_embedding else 1 / (spread + 0.3 * spread.mean() + 1e-6)
    scale *= np.sqrt((1.25 if is_embedding else 0.5) / 2) / max(np.linalg.norm(spread * scale), 1e-3)
    return HeadTerm(np.zeros(0), mean, scale)


def _nystrom_features(rows: Array, centres: Array, root: Array) -> Array:
    """[rows, centres], whose inner products are the kernel's values. `root` is the centres' own kernel's Cholesky."""
    mapped = np.empty((len(rows), len(centres)), dtype=np.float32)
    for block in _blocks(rows):
        kernel = rbf_kernel(rows[block].astype(np.float64), centres)
        mapped[block] = solve_triangular(root, kernel.T, lower=True, check_finite=False).T
    return mapped


def _centred(folds: Folds, targets: Array, rows_summed: Array | float = 1.0) -> Array:
    """Targets around zero, which is the score of a row far from all others.

    The map is affine, so it also centres weighted sums of targets, given the sum of each one's weights.
    """
    if not folds.is_single_label:
        return targets - rows_summed * folds.counts / folds.targets.shape[0]
    # A label's rows add up, so a rare label needs higher targets to be predicted at all.
    weighted = targets * np.sqrt(folds.counts[folds.counts > 0].mean() / np.maximum(folds.counts, 1))
    weighted -= weighted.mean(axis=1, keepdims=True)
    return weighted


def _moments(folds: Folds, inputs: Array, targets: csr_array) -> Array:
    """[centres, labels]: `inputs.T @ _centred(targets)`, without making the targets dense."""
    total = np.zeros((len(folds.counts), inputs.shape[1]))
    for block in _blocks(inputs):
        total += targets[block].T @ inputs[block].astype(np.float64)
    return _centred(folds, total.T, inputs.sum(axis=0, dtype=np.float64)[:, None])


def _gram(inputs: Array, weights: Array | None = None) -> Array:
    """[centres, centres]: `inputs.T @ inputs` in double precision, with any `weights` on the rows."""
    total = np.zeros((inputs.shape[1], inputs.shape[1]))
    for block in _blocks(inputs):
        exact = inputs[block].astype(np.float64)
        exact *= 1 if weights is None else np.sqrt(weights[block, None])
        total += exact.T @ exact
    return total


def _blocks(rows: Array) -> list[slice]:
    return [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(rows), _ROWS_AT_ONCE)]
