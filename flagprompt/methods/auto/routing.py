"""Puts a run together so that each row's scores come only from the models that read its language."""

from collections.abc import Callable, Sequence

import numpy as np

from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.features import reads_in_windows
from flagprompt.methods.auto.languages import LEAST_SHARE
from flagprompt.methods.job import Job
from flagprompt.predictors.base import Array
from flagprompt.predictors.head import Head
from flagprompt.predictors.languages import other_language
from flagprompt.predictors.stacked import StackedPredictor
from flagprompt.tasks import Example


def stacked_predictor(job: Job, kept: list[Candidate], head_on: Callable[[list[Candidate]], Head]) -> StackedPredictor:
    """`head_on` makes a head on some of the `kept` models: on all, and for other languages on the multilingual ones."""
    multilingual = [each for each in kept if each.is_multilingual]
    head = head_on(kept)
    head.in_windows, head.languages = reads_in_windows(job), _languages(kept)
    if 0 < len(multilingual) < len(kept):
        head.fallback = head_on(multilingual)
        head.fallback.languages = _languages(multilingual)
    extractors = [each.extractor for each in kept]
    return StackedPredictor(task=job.task, options=job.options.for_scoring(), extractors=extractors, head=head)


def rows_of_main_head(kept: Sequence[Candidate], rows: Sequence[Example]) -> Array:
    """The indices of the rows whose language the head on all the `kept` models reads, or of all if nearly all are."""
    languages = _languages(kept)
    own = [index for index, row in enumerate(rows) if languages is None or not other_language(row, languages)]
    return np.arange(len(rows)) if len(own) > (1 - LEAST_SHARE) * len(rows) else np.array(own, dtype=int)


def _languages(candidates: Sequence[Candidate]) -> frozenset[str] | None:
    """Those that a head on these models reads, or None for any. Models that aren't multilingual decide."""
    deciding = [each for each in candidates if not each.is_multilingual] or candidates
    known = [each.languages for each in deciding if each.languages is not None]
    return frozenset().union(*known) if known else None
