"""Runs the frozen models over rows, to get the features that the head is fitted on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flagprompt.cloze.default_patterns import label_texts
from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.job import Job
from flagprompt.predictors.base import Advance, Array
from flagprompt.predictors.chunks import encoded_chunks
from flagprompt.predictors.stacked import extract_features
from flagprompt.tasks import Example
from flagprompt.utils.reporting import counted, log, progress

# Each model's features by name, each [rows, width].
FeaturesByModel = dict[Candidate, dict[str, Array]]


def extract(job: Job, candidates: Sequence[Candidate], rows: Sequence[Example]) -> FeaturesByModel:
    features, cut = {}, np.zeros(len(rows), dtype=bool)
    for candidate in candidates:
        with progress(f"reading with {candidate.model_name}", len(rows) * len(candidate.extractor)) as advance:
            features[candidate], was_cut = _extract(job, candidate, rows, advance)
        cut |= was_cut
    if cut.any():
        log.warning("%d of %s had to be cut to fit", cut.sum(), counted(len(rows), "row"))
    return features


def name_embeddings(job: Job, candidate: Candidate) -> Array | None:
    """The labels' names and descriptions, embedded: [labels, width]. None for a cloze, for pairs, or for mere codes."""
    texts, fields = label_texts(job.task), job.task.fields
    if texts is None or candidate.is_cloze or job.task.is_pair:
        return None
    rows = [Example(dict.fromkeys(fields, "") | {fields[0]: text}) for text in texts]
    return _extract(job, candidate, rows, lambda rows: None)[0]["embedding"]


def concatenated(chunks: Sequence[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _extract(
    job: Job, candidate: Candidate, rows: Sequence[Example], advance: Advance
) -> tuple[dict[str, Array], Array]:
    # A labelled row would be encoded with its target, which is as long as there are labels.
    inputs = (replace(row, label=None) for row in rows)
    chunks = [
        extract_features(candidate.extractor, encoded, job.options.for_scoring(), advance)
        for _, encoded in encoded_chunks(inputs, [scorer.strategy for scorer in candidate.extractor])
    ]
    return concatenated([features for features, _ in chunks]), np.concatenate([cut for _, cut in chunks])
