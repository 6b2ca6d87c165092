"""The light head of an auto run: a sum of terms, each over one feature that a frozen model gives."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from flagprompt.cloze.records import yes_scores
from flagprompt.predictors.base import Array, log_softmax

# By "view.name", such as "0.scores" or "1.embedding". Each is [rows, width].
Features = Mapping[str, Array]


@dataclass
class HeadTerm:
    """Linear in its feature, or with `centres`, in the feature's likeness to each of them."""

    weights: Array  # [width or centres, labels]; or [labels], for a feature with a column for each label
    mean: Array | None = None  # [width]
    scale: Array | None = None  # [width]
    centres: Array | None = None  # [centres, width], scaled
    centroids: Array | None = None  # [labels, width], scaled; if given, distance from them counts against a fit

    def scaled(self, feature: Array) -> Array:
        return feature if self.mean is None else ((feature - self.mean) * self.scale).astype(np.float32)

    def scores(self, feature: Array) -> Array:
        inputs = self.scaled(feature) if self.centres is None else rbf_kernel(self.scaled(feature), self.centres)
        return inputs * self.weights if self.weights.ndim == 1 else inputs @ self.weights


@dataclass
class Head:
    terms: dict[str, HeadTerm]  # by feature
    bias: Array  # [labels]
    # How typical held-out training rows were: the weight of each sign, and the sorted sums.
    sign_weights: Array = field(default_factory=lambda: np.zeros(0))
    typical: Array = field(default_factory=lambda: np.zeros(0))
    # Set for a multi-label head that no rows have taught how many labels to give.
    labels_compete: Array = field(default_factory=lambda: np.zeros(1, dtype=bool))

    def scores(self, features: Features) -> Array:
        """[rows, labels]"""
        scores = self.bias + sum(term.scores(features[name]) for name, term in sorted(self.terms.items()))
        return yes_scores(log_softmax(scores), len(self.bias)) if self.labels_compete.any() else scores

    def fits(self, features: Features, scores: Array) -> Array | None:
        """[rows]: the share of the known labels' rows that are less typical. None if there were too few to tell."""
        if not len(self.typical):
            return None
        best = scores.argmax(axis=1)
        distances = [
            np.square(term.scaled(features[name]) - term.centroids[best]).sum(axis=1)
            for name, term in sorted(self.terms.items())
            if term.centroids is not None
        ]
        ranks = np.searchsorted(self.typical, ood_features(scores, distances) @ self.sign_weights, side="right")
        return (ranks + 1) / (len(self.typical) + 1)

    def tensors(self) -> dict[str, Array]:
        named = {"bias": self.bias, "sign_weights": self.sign_weights, "typical": self.typical}
        named["labels_compete"] = self.labels_compete
        for name, term in self.terms.items():
            named |= {f"{name}/{key}": array for key, array in vars(term).items() if array is not None}
        return {name: np.ascontiguousarray(array) for name, array in named.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> Self:
        arrays: dict[str, dict[str, Array]] = defaultdict(dict)
        for name, array in tensors.items():
            feature, _, key = name.rpartition("/")
            arrays[feature][key] = array
        own = arrays.pop("")
        return cls({feature: HeadTerm(**found) for feature, found in arrays.items()}, **own)


def rbf_kernel(rows: Array, centres: Array) -> Array:
    """[rows, centres]: the Gaussian kernel."""
    distances = np.square(rows).sum(axis=1)[:, None] + np.square(centres).sum(axis=1) - 2 * rows @ centres.T
    return np.exp(-np.maximum(distances, 0))


def ood_features(scores: Array, distances: list[Array]) -> Array:
    """[rows, signs] that a row fits its best label: how far that stands out, and how near its other rows lie."""
    return np.stack([scores.max(axis=1) - scores.mean(axis=1), *(-distance for distance in distances)], axis=1)
