"""auto's head: label scores as a sum of light models of the features, and a detector of rows that fit no label."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from flagprompt.cloze.records import yes_scores
from flagprompt.predictors.base import Array, Scored, log_softmax
from flagprompt.predictors.languages import other_language
from flagprompt.predictors.windows import Windowed
from flagprompt.tasks import Example

# By the extractor's index and the feature's name, such as "0.scores" or "1.embedding". Each is [windows, width].
Features = Mapping[str, Windowed]

# The key in a stored run for each of a Head's own arrays.
_HEAD_KEYS = {
    "bias": "bias",
    "ood_weights": "sign_weights",
    "held_out_ood_scores": "typical",
    "labels_compete": "labels_compete",
}
_FALLBACK = "fallback:"  # opens the keys of a head's fallback
FEWEST_OOD_ROWS, _MOST_OOD_ROWS = 10, 1000


@dataclass
class HeadTerm:
    """One base learner's share of the label scores: a linear model of a feature, or with `centres`, a kernel model.

    The attributes' names are keys in stored runs.
    """

    weights: Array  # [width or centres, labels]; or [labels], for a feature with a column for each label
    mean: Array | None = None  # [width]
    scale: Array | None = None  # [width]
    centres: Array | None = None  # [centres, width], scaled
    centroids: Array | None = None  # [labels, width], scaled: each label's mean, for out-of-distribution detection
    calibration: Array | None = None  # [labels]: its share of the head's bias, for `explain`
    origins: Array | None = None  # which training row each centre is, for `explain`: see `record_origins`
    is_linear: Array | None = None  # set if the model is linear, and has centres only for `explain`

    def scaled(self, feature: Array) -> Array:
        return feature if self.mean is None else ((feature - self.mean) * self.scale).astype(np.float32)

    def scores(self, feature: Windowed) -> Array:
        """[rows, labels]"""
        scaled = self.scaled(feature.values)
        inputs = scaled if self.centres is None or self.is_linear else rbf_kernel(scaled, self.centres)
        return feature.holding(inputs * self.weights if self.weights.ndim == 1 else inputs @ self.weights).pooled()


@dataclass
class Head:
    """A sum of terms and a bias, with an out-of-distribution detector."""

    terms: dict[str, HeadTerm]  # by the feature that each reads
    bias: Array  # [labels]
    ood_weights: Array = field(default_factory=lambda: np.zeros(0))  # one for each column of `ood_features`
    # Those weighted sums for held-out rows, sorted: the calibration set of the conformal p-values.
    held_out_ood_scores: Array = field(default_factory=lambda: np.zeros(0))
    # Set for a zero-shot multi-label head. It has learnt no threshold, so a label is on by its share of a softmax.
    labels_compete: Array = field(default_factory=lambda: np.zeros(1, dtype=bool))
    in_windows: bool = False  # whether a long row is read in windows, or else cut
    languages: frozenset[str] | None = None  # those that its models read, as ISO 639 codes; None for any
    fallback: Head | None = None  # a head on the multilingual models alone, for rows in other languages
    ordinal: Array | None = None  # for ordered labels: see `on_scale`

    def scores(self, features: Features) -> Array:
        """[rows, labels]"""
        scores = self.bias + sum(term.scores(features[name]) for name, term in sorted(self.terms.items()))
        scores = on_scale(scores, self.ordinal)
        return yes_scores(log_softmax(scores), len(self.bias)) if self.labels_compete.any() else scores

    def scored(self, features: Features, rows: Sequence[Example], cut: Array) -> list[Scored]:
        """Each row's scores, by this head if its models read the row's language, and else by its fallback."""
        scores = self.scores(features)
        p_values = self.p_values(features, scores)
        fits = [None] * len(rows) if p_values is None else p_values.tolist()
        unread = [None if self.languages is None else other_language(row, self.languages) for row in rows]
        own = list(map(Scored, scores, cut.tolist(), fits, unread, strict=True))
        if self.fallback is None or not any(unread):
            return own
        others = self.fallback.scored(features, rows, cut)
        return [other if each.unread_language else each for each, other in zip(own, others, strict=True)]

    def calibrate_ood(self, found: Array) -> None:
        """Set the detector by the `ood_features` of held-out rows that fit."""
        # Each is standardized, and the distances together weigh as much as the margin does.
        distances = found.shape[1] - 1
        self.ood_weights = np.array([1.0, *[1 / max(distances, 1)] * distances]) / np.maximum(found.std(axis=0), 1e-6)
        ood_scores = np.sort(found @ self.ood_weights)
        self.held_out_ood_scores = ood_scores[:: -(-len(ood_scores) // _MOST_OOD_ROWS)]

    def p_values(self, features: Features, scores: Array) -> Array | None:
        """Conformal p-values of being in distribution, [rows]: the share of held-out rows that were less typical.

        Below the least typical of those rows it falls off exponentially, so that a few rows can still give a small one.
        None if there were too few training rows to tell.
        """
        if not len(self.held_out_ood_scores):
            return None
        best = scores.argmax(axis=1)
        distances = [
            centroid_distances(features[name].holding(term.scaled(features[name].values)), term.centroids[best])
            for name, term in sorted(self.terms.items())
            if term.centroids is not None
        ]
        ood_scores = ood_features(scores, distances) @ self.ood_weights
        held_out = self.held_out_ood_scores
        ranks = np.searchsorted(held_out, ood_scores, side="right")
        tail = held_out[: max(len(held_out) // 4, 3)]
        scale = max((tail[-1] - tail[:-1]).mean(), 1e-6)  # the maximum-likelihood estimate for an exponential tail
        return (ranks + 1) / (len(held_out) + 1) * np.exp(np.minimum(ood_scores - held_out[0], 0) / scale)

    def tensors(self) -> dict[str, Array]:
        """Every array, under the key that a run stores it by."""
        named = {key: getattr(self, attribute) for attribute, key in _HEAD_KEYS.items()}
        for name, term in self.terms.items():
            named |= {f"{name}/{key}": array for key, array in vars(term).items() if array is not None}
        named["in_windows"] = np.array([self.in_windows])
        if self.languages is not None:
            named["languages"] = np.array(list(" ".join(sorted(self.languages)).encode()), dtype=np.uint8)
        if self.ordinal is not None:
            named["ordinal"] = self.ordinal
        if self.fallback is not None:
            named |= {_FALLBACK + name: array for name, array in self.fallback.tensors().items()}
        return {name: np.ascontiguousarray(array) for name, array in named.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> Self:
        by_feature: dict[str, dict[str, Array]] = defaultdict(dict)
        fallback = {}
        for name, array in tensors.items():
            if name.startswith(_FALLBACK):
                fallback[name.removeprefix(_FALLBACK)] = array
            else:
                feature, _, key = name.rpartition("/")
                by_feature[feature][key] = array
        own = by_feature.pop("")
        terms = {feature: HeadTerm(**arrays) for feature, arrays in by_feature.items()}
        return cls(
            terms,
            **{attribute: own[key] for attribute, key in _HEAD_KEYS.items()},
            in_windows=bool(np.any(own.get("in_windows", False))),
            languages=frozenset(own["languages"].tobytes().decode().split()) if "languages" in own else None,
            fallback=cls.from_tensors(fallback) if fallback else None,
            ordinal=own.get("ordinal"),
        )


def on_scale(scores: Array, ordinal: Array | None) -> Array:
    """For ordered labels, new scores that are linear in the row's expected place on their scale.

    `ordinal` is [3, labels]: each label's value on the scale, and its slope and intercept. None changes nothing.
    """
    if ordinal is None:
        return scores
    values, slopes, intercepts = ordinal
    return (np.exp(log_softmax(scores)) @ values)[..., None] * slopes + intercepts


def rbf_kernel(rows: Array, centres: Array) -> Array:
    """The Gaussian kernel, [rows, centres]. Its bandwidth is in the rows' scaling."""
    distances = np.square(rows).sum(axis=1)[:, None] + np.square(centres).sum(axis=1) - 2 * rows @ centres.T
    return np.exp(-np.maximum(distances, 0))


def centroid_distances(scaled: Windowed, centroids: Array) -> Array:
    """[rows]: the squared distance from each row's centroid, of `centroids` [rows, width], to its nearest window."""
    distances = np.square(scaled.values - np.repeat(centroids, scaled.counts, axis=0)).sum(axis=1)
    return scaled.holding(distances).reduced(np.minimum)


def ood_features(scores: Array, distances: list[Array]) -> Array:
    """Out-of-distribution features, [rows, 1 + distances], all higher for a typical row.

    The first is the top score's margin over the mean score. The rest are the negated distances to the top label's
    centroid.
    """
    return np.stack([scores.max(axis=1) - scores.mean(axis=1), *(-distance for distance in distances)], axis=1)
