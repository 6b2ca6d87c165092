"""Builds a head from a stack of learners."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.folds import Folds
from flagprompt.methods.auto.stacking import LearnersByModel, Stack
from flagprompt.predictors.base import Array
from flagprompt.predictors.head import Head, HeadTerm, ood_features

# In these, rows of a label that the head has never seen lie far from those that it has.
_TELLING_FEATURES = ("states", "embedding")
_FEWEST_TYPICAL_ROWS, _MOST_TYPICAL_ROWS = 10, 1000


def assemble(
    stack: Stack, by_model: LearnersByModel, features: Mapping[Candidate, Mapping[str, Array]], folds: Folds
) -> Head:
    head = Head({}, stack.offset + sum(weight * learner.bias for learner, weight in stack.weights.items()))
    scores = stack.held_out()
    knows_typical = folds.kind != "regression" and folds.testable.sum() >= _FEWEST_TYPICAL_ROWS
    distances = {}
    for index, candidate in enumerate(stack.candidates):
        for learner in by_model[candidate]:
            name = f"{index}.{learner.feature}"
            term = head.terms[name] = replace(
                learner.term, weights=learner.term.weights * np.float32(stack.weights[learner])
            )
            if knows_typical and learner.feature in _TELLING_FEATURES:
                distances[name] = _add_centroids(
                    term, features[candidate][learner.feature], folds, scores.argmax(axis=1)
                )
    if knows_typical:
        found = ood_features(scores, [distances[name] for name in sorted(distances)])[folds.testable]
        # The distances together weigh as much as the scores do.
        shares = np.array([1.0, *[1 / max(len(distances), 1)] * len(distances)])
        head.sign_weights = shares / np.maximum(found.std(axis=0), 1e-6)
        typical = np.sort(found @ head.sign_weights)
        head.typical = typical[:: -(-len(typical) // _MOST_TYPICAL_ROWS)]
    return head


def _add_centroids(term: HeadTerm, feature: Array, folds: Folds, predicted: Array) -> Array:
    """Returns [rows]: how far each lies from the other folds' rows of the label that it was given."""
    scaled = term.scaled(feature)

    def centroids(rows: Array) -> Array:
        return folds.targets[rows].T @ scaled[rows] / np.maximum(folds.targets[rows].sum(axis=0), 1)[:, None]

    distances = np.zeros(len(scaled))
    for fold in folds:
        distances[fold] = np.square(scaled[fold] - centroids(~fold)[predicted[fold]]).sum(axis=1)
    term.centroids = centroids(np.ones(len(scaled), dtype=bool))
    return distances
