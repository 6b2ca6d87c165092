"""What the method auto produces: frozen models as feature extractors, and a stacked head over their features."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Self

import numpy as np

from flagprompt.cloze import Batch
from flagprompt.cloze.records import yes_scores
from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Advance, Array, Predictor, Scored, Scorer, log_softmax

# One model's passes over a row: one for a cloze or a text's embedding, and two for the embeddings of a pair.
FeatureExtractor = Sequence[Scorer]
# By the extractor's index and the feature's name, such as "0.scores" or "1.embedding". Each is [rows, width].
Features = Mapping[str, Array]

# The key in a stored run for each of a Head's own arrays.
_HEAD_KEYS = {
    "bias": "bias",
    "ood_weights": "sign_weights",
    "held_out_ood_scores": "typical",
    "labels_compete": "labels_compete",
}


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

    def scaled(self, feature: Array) -> Array:
        return feature if self.mean is None else ((feature - self.mean) * self.scale).astype(np.float32)

    def scores(self, feature: Array) -> Array:
        """[rows, labels]"""
        inputs = self.scaled(feature) if self.centres is None else rbf_kernel(self.scaled(feature), self.centres)
        return inputs * self.weights if self.weights.ndim == 1 else inputs @ self.weights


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

    def scores(self, features: Features) -> Array:
        """[rows, labels]"""
        scores = self.bias + sum(term.scores(features[name]) for name, term in sorted(self.terms.items()))
        return yes_scores(log_softmax(scores), len(self.bias)) if self.labels_compete.any() else scores

    def p_values(self, features: Features, scores: Array) -> Array | None:
        """Conformal p-values of being in distribution, [rows]: the share of held-out rows that were less typical.

        None if there were too few training rows to tell.
        """
        if not len(self.held_out_ood_scores):
            return None
        best = scores.argmax(axis=1)
        distances = [
            np.square(term.scaled(features[name]) - term.centroids[best]).sum(axis=1)
            for name, term in sorted(self.terms.items())
            if term.centroids is not None
        ]
        ood_scores = ood_features(scores, distances) @ self.ood_weights
        ranks = np.searchsorted(self.held_out_ood_scores, ood_scores, side="right")
        return (ranks + 1) / (len(self.held_out_ood_scores) + 1)

    def tensors(self) -> dict[str, Array]:
        """Every array, under the key that a run stores it by."""
        named = {key: getattr(self, attribute) for attribute, key in _HEAD_KEYS.items()}
        for name, term in self.terms.items():
            named |= {f"{name}/{key}": array for key, array in vars(term).items() if array is not None}
        return {name: np.ascontiguousarray(array) for name, array in named.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> Self:
        by_feature: dict[str, dict[str, Array]] = defaultdict(dict)
        for name, array in tensors.items():
            feature, _, key = name.rpartition("/")
            by_feature[feature][key] = array
        own = by_feature.pop("")
        terms = {feature: HeadTerm(**arrays) for feature, arrays in by_feature.items()}
        return cls(terms, **{attribute: own[key] for attribute, key in _HEAD_KEYS.items()})


@dataclass(kw_only=True)
class StackedPredictor(Predictor):
    """Runs each feature extractor over the rows, and scores their features with the head."""

    extractors: list[FeatureExtractor]
    head: Head

    @property
    def parts(self) -> Sequence[Scorer]:
        return [scorer for extractor in self.extractors for scorer in extractor]

    def stored_head(self) -> tuple[list[list[int]], dict[str, Array]]:
        indices = count()
        return [[next(indices) for _ in extractor] for extractor in self.extractors], self.head.tensors()

    def score(self, encoded: Sequence[Batch], options: ScoringOptions, advance: Advance) -> list[Scored]:
        features: dict[str, Array] = {}
        cut, remaining = np.zeros(len(encoded[0]), dtype=bool), iter(encoded)
        for index, extractor in enumerate(self.extractors):
            found, was_cut = extract_features(extractor, [next(remaining) for _ in extractor], options, advance)
            features |= {f"{index}.{name}": feature for name, feature in found.items()}
            cut |= was_cut
        scores = self.head.scores(features)
        p_values = self.head.p_values(features, scores)
        return list(map(Scored, scores, cut.tolist(), [None] * len(cut) if p_values is None else p_values.tolist()))


def extract_features(
    extractor: FeatureExtractor, encoded: Sequence[Batch], options: ScoringOptions, advance: Advance
) -> tuple[dict[str, Array], Array]:
    """The extractor's features by name, each [rows, width], and a mask of the rows that were cut.

    A cloze gives the hidden "states" at its blank, perhaps their mean over the input as "context", and its verbalizer's
    "scores". A sentence encoder gives an "embedding", or for a pair, the embeddings' "difference" and "cosine".
    """
    is_encoder, cut = extractor[0].model.kind == "encoder", np.zeros(len(encoded[0]), dtype=bool)
    by_scorer = []
    for scorer, batch in zip(extractor, encoded, strict=True):
        outputs = scorer.read(_with_one_label(batch) if is_encoder else batch, options, advance, states=True)
        cut |= [bool(record.cut) for record in batch.records]
        found = {name: np.stack([output.states[name] for output in outputs]) for name in outputs[0].states}
        if scorer.strategy.pvp.verbalizer:
            found["scores"] = log_softmax(np.stack([output.scores for output in outputs]))
        by_scorer.append(found)
    if not is_encoder:
        return by_scorer[0], cut
    if len(extractor) == 1:
        return {"embedding": by_scorer[0]["states"]}, cut
    first, second = (found["states"] for found in by_scorer)
    return {"difference": np.abs(first - second), "cosine": (first * second).sum(axis=1, keepdims=True)}, cut


def _with_one_label(batch: Batch) -> Batch:
    """An encoder's label scores are not used, and with thousands of labels they would cost more than the model."""
    return batch.of(replace(row, answers=row.answers[:1], answer_labels=(0,), label_count=1) for row in batch.records)


def rbf_kernel(rows: Array, centres: Array) -> Array:
    """The Gaussian kernel, [rows, centres]. Its bandwidth is in the rows' scaling."""
    distances = np.square(rows).sum(axis=1)[:, None] + np.square(centres).sum(axis=1) - 2 * rows @ centres.T
    return np.exp(-np.maximum(distances, 0))


def ood_features(scores: Array, distances: list[Array]) -> Array:
    """Out-of-distribution features, [rows, 1 + distances], all higher for a typical row.

    The first is the top score's margin over the mean score. The rest are the negated distances to the top label's
    centroid.
    """
    return np.stack([scores.max(axis=1) - scores.mean(axis=1), *(-distance for distance in distances)], axis=1)
