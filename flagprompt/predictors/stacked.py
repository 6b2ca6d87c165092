"""What the method auto produces: frozen models, and a head over what they make of each row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flagprompt.cloze import Batch
from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Advance, Array, Predictor, Scored, log_softmax
from flagprompt.predictors.head import Head
from flagprompt.predictors.scorer import Scorer

# One model's reading of a row: a cloze, a text's embedding, or the embeddings of a pair's two texts.
FeatureExtractor = Sequence[Scorer]


@dataclass(kw_only=True)
class StackedPredictor(Predictor):
    views: list[FeatureExtractor]
    head: Head

    @property
    def parts(self) -> Sequence[Scorer]:
        return [part for view in self.views for part in view]

    def score(self, encoded: Sequence[Batch], options: ScoringOptions, advance: Advance) -> list[Scored]:
        features: dict[str, Array] = {}
        cut, remaining = np.zeros(len(encoded[0]), dtype=bool), iter(encoded)
        for index, view in enumerate(self.views):
            found, was_cut = extract_features(view, [next(remaining) for _ in view], options, advance)
            features |= {f"{index}.{name}": feature for name, feature in found.items()}
            cut |= was_cut
        scores = self.head.scores(features)
        fits = self.head.fits(features, scores)
        shares = [None] * len(cut) if fits is None else fits.tolist()
        return list(map(Scored, scores, cut.tolist(), shares))


def extract_features(
    view: FeatureExtractor, encoded: Sequence[Batch], options: ScoringOptions, advance: Advance
) -> tuple[dict[str, Array], Array]:
    """The view's features by name, each [rows, width], and which rows were cut."""
    cut = np.zeros(len(encoded[0]), dtype=bool)
    by_part = []
    for part, records in zip(view, encoded, strict=True):
        if part.model.kind == "encoder":
            # Only its states are wanted, and a score for every label can cost more than the model does.
            records = records.of(
                replace(row, answers=row.answers[:1], answer_labels=(0,), label_count=1) for row in records.records
            )
        readings = part.read(records, options, advance, states=True)
        cut |= [bool(record.cut) for record in records.records]
        found = {name: np.stack([reading.states[name] for reading in readings]) for name in readings[0].states}
        if part.strategy.pvp.verbalizer:
            found["scores"] = log_softmax(np.stack([reading.scores for reading in readings]))
        by_part.append(found)
    if view[0].model.kind != "encoder":
        return by_part[0], cut
    if len(view) == 1:
        return {"embedding": by_part[0]["states"]}, cut
    first, second = (found["states"] for found in by_part)
    return {"difference": np.abs(first - second), "cosine": (first * second).sum(axis=1, keepdims=True)}, cut
