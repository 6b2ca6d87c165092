"""Runs the frozen models over rows, to get the features that the head is fitted on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from flagprompt.cloze.default_patterns import label_texts
from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.job import Job
from flagprompt.predictors.base import Array
from flagprompt.predictors.chunks import encoded_chunks
from flagprompt.predictors.head import Features
from flagprompt.predictors.notices import warn_of_cuts
from flagprompt.predictors.stacked import extract_features
from flagprompt.predictors.windows import Windowed, encode_windows, window_limit
from flagprompt.tasks import Example
from flagprompt.utils.reporting import progress

# Each model's features by name, each [windows, width].
FeaturesByModel = dict[Candidate, dict[str, Windowed]]


def reads_in_windows(job: Job) -> bool:
    """Whether a long row is read in windows. --max-length asks for it to be cut instead."""
    return job.prompt.max_length is None


def extract(job: Job, candidates: Sequence[Candidate], rows: Sequence[Example]) -> FeaturesByModel:
    features, in_windows = {}, reads_in_windows(job)
    cuts: dict[str, int] = {}  # by the model's limit, so that its several patterns give one warning
    for candidate in candidates:
        extractor, chunks, cut = candidate.extractor, [], 0
        # A labelled row would be encoded with its target, which is as long as there are labels.
        inputs = (replace(row, label=None) for row in rows)
        with progress(f"reading with {candidate.model_name}", len(rows) * len(extractor)) as advance:
            for _, encoded in encoded_chunks(inputs, partial(encode_windows, extractor, in_windows=in_windows)):
                chunks.append(extract_features(extractor, encoded, job.options.for_scoring(), advance))
                cut += int(encoded[0].cut.sum())
        features[candidate], limit = concatenated(chunks), window_limit(extractor[0], in_windows)
        cuts[limit] = max(cut, cuts.get(limit, 0))
    for limit, cut in cuts.items():
        warn_of_cuts(cut, len(rows), [limit])
    return features


def name_embeddings(job: Job, candidate: Candidate) -> Array | None:
    """The labels' names and descriptions, embedded: [labels, width]. None for a cloze, for pairs, or for mere codes."""
    texts, fields = label_texts(job.task), job.task.fields
    if texts is None or candidate.is_cloze or job.task.is_pair:
        return None
    rows = [Example(dict.fromkeys(fields, "") | {fields[0]: text}) for text in texts]
    extractor, options = candidate.extractor, job.options.for_scoring()
    chunks = [
        extract_features(extractor, encoded, options, lambda rows: None)
        for _, encoded in encoded_chunks(iter(rows), partial(encode_windows, extractor, in_windows=False))
    ]
    return concatenated(chunks)["embedding"].values


def concatenated(chunks: Sequence[dict[str, Windowed]]) -> dict[str, Windowed]:
    return {name: Windowed.joined([chunk[name] for chunk in chunks]) for name in chunks[0]}


def of_rows(features: FeaturesByModel, rows: Array) -> FeaturesByModel:
    """The features of only these rows, whose indices ascend."""
    return {each: {name: feature.of_rows(rows) for name, feature in own.items()} for each, own in features.items()}


def for_head(features: FeaturesByModel) -> Features:
    """The features under the names by which a head on these models, in this order, reads them."""
    return {f"{index}.{name}": own[name] for index, own in enumerate(features.values()) for name in own}
