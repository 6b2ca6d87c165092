"""What the method auto produces: frozen models as feature extractors, and a stacked head over their features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import cast

import numpy as np

from flagprompt.cloze import Batch
from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Advance, Array, Predictor, Scored, Scorer, ScorerOutput, log_softmax
from flagprompt.predictors.explaining.explanation import Evidence
from flagprompt.predictors.explaining.heads import head_evidence
from flagprompt.predictors.head import Features, Head
from flagprompt.predictors.windows import WindowBatch, Windowed, encode_windows, window_limit
from flagprompt.tasks import Example

# One model's passes over a row: one for a cloze or a text's embedding, and two for the embeddings of a pair.
FeatureExtractor = Sequence[Scorer]


@dataclass(kw_only=True)
class StackedPredictor(Predictor):
    """Runs each feature extractor over the rows, and scores their features with the head."""

    extractors: list[FeatureExtractor]
    head: Head

    @property
    def parts(self) -> Sequence[Scorer]:
        return [scorer for extractor in self.extractors for scorer in extractor]

    def stored_head(self) -> tuple[list[list[int]], dict[str, Array]]:
        return part_indices(self.extractors), self.head.tensors()

    def encode(self, examples: Sequence[Example]) -> list[WindowBatch]:
        return [batch for each in self.extractors for batch in encode_windows(each, examples, self.head.in_windows)]

    def score(self, encoded: Sequence[Batch], options: ScoringOptions, advance: Advance) -> list[Scored]:
        batches = cast(Sequence[WindowBatch], encoded)
        return self.scored(batches, self.features(batches, options, advance))

    def scored(self, batches: Sequence[WindowBatch], features: Features) -> list[Scored]:
        """The head's scores for the batches' rows, from their `features`."""
        return self.head.scored(features, batches[0].rows, np.any([batch.cut for batch in batches], axis=0))

    def evidence(self, examples: Sequence[Example]) -> list[Evidence]:
        features = self.features(self.encode(examples), self.options, lambda rows: None)
        return head_evidence(self.head, self.extractors, features, examples)

    def features(
        self, batches: Sequence[WindowBatch], options: ScoringOptions, advance: Advance, known: Features | None = None
    ) -> Features:
        """What the head reads of the rows that `encode` has encoded. A model whose features are `known` isn't run."""
        features, remaining = dict(known or {}), iter(batches)
        for index, extractor in enumerate(self.extractors):
            own = [next(remaining) for _ in extractor]
            if not any(name.startswith(f"{index}.") for name in features):
                found = extract_features(extractor, own, options, advance)
                features |= {f"{index}.{name}": feature for name, feature in found.items()}
        return features

    def _length_limits(self) -> list[str]:
        return [window_limit(part, self.head.in_windows) for part in self.parts]


def part_indices(extractors: Sequence[FeatureExtractor]) -> list[list[int]]:
    """Where each extractor's scorers stand in a list of them all."""
    indices = count()
    return [[next(indices) for _ in extractor] for extractor in extractors]


def extract_features(
    extractor: FeatureExtractor, encoded: Sequence[WindowBatch], options: ScoringOptions, advance: Advance
) -> dict[str, Windowed]:
    """The extractor's features by name.

    A cloze gives the hidden "states" at its blank, perhaps their mean over the input as "context", and its verbalizer's
    "scores". A sentence encoder gives an "embedding", or for a pair, the embeddings' "difference" and "cosine".
    """
    outputs = [_read(scorer, batch, options, advance) for scorer, batch in zip(extractor, encoded, strict=True)]
    states = [{name: np.stack([output.states[name] for output in own]) for name in own[0].states} for own in outputs]
    found, counts = states[0], encoded[0].counts
    if len(extractor) == 2:
        first, second = (each["states"] for each in states)
        found = {"difference": np.abs(first - second), "cosine": (first * second).sum(axis=1, keepdims=True)}
    elif extractor[0].model.kind == "encoder":
        found = {"embedding": found["states"]}
    features = {name: Windowed(values, counts) for name, values in found.items()}
    if extractor[0].strategy.pvp.verbalizer:
        scores = np.stack([output.scores for output in outputs[0]])
        # Each window's logits have an offset of their own, which is taken off before they are compared.
        centred = Windowed(scores - scores.mean(axis=1, keepdims=True), counts)
        features["scores"] = Windowed.whole(log_softmax(centred.pooled()))
    return features


def _read(scorer: Scorer, batch: WindowBatch, options: ScoringOptions, advance: Advance) -> list[ScorerOutput]:
    """An output for each window. Copies, such as a pair's other text, are read once, and progress counts rows."""
    rows, done = len(batch.rows), 0
    records = _with_one_label(batch) if scorer.model.kind == "encoder" else batch
    if len(records) == rows:
        return scorer.read(records, options, advance, states=True)
    keys = [(tuple(record.before), tuple(record.after)) for record in records.records]
    distinct = dict(zip(keys, records.records, strict=True))

    def advance_by_share(windows: int) -> None:
        nonlocal done
        advance((done + windows) * rows // len(distinct) - done * rows // len(distinct))
        done += windows

    outputs = scorer.read(records.of(distinct.values()), options, advance_by_share, states=True)
    by_key = dict(zip(distinct, outputs, strict=True))
    return [by_key[key] for key in keys]


def _with_one_label(batch: Batch) -> Batch:
    """An encoder's label scores are not used, and with thousands of labels they would cost more than the model."""
    return batch.of(replace(row, answers=row.answers[:1], answer_labels=(0,), label_count=1) for row in batch.records)
