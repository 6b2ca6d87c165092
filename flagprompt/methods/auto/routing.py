"""Puts a run together so that each row's scores come only from the models that read its language."""

from collections.abc import Callable, Sequence

from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.features import reads_in_windows
from flagprompt.methods.job import Job
from flagprompt.predictors.head import Head
from flagprompt.predictors.stacked import StackedPredictor


def stacked_predictor(job: Job, kept: list[Candidate], head_on: Callable[[list[Candidate]], Head]) -> StackedPredictor:
    """`head_on` makes a head on some of the `kept` models: on all, and for other languages on the multilingual ones."""
    multilingual = [each for each in kept if each.is_multilingual]
    others = [each for each in kept if not each.is_multilingual]
    head = head_on(kept)
    head.in_windows, head.languages = reads_in_windows(job), _languages(others or multilingual)
    if others and multilingual:
        head.fallback = head_on(multilingual)
        head.fallback.languages = _languages(multilingual)
    extractors = [each.extractor for each in kept]
    return StackedPredictor(task=job.task, options=job.options.for_scoring(), extractors=extractors, head=head)


def _languages(candidates: Sequence[Candidate]) -> frozenset[str] | None:
    """Those that some of these models is known to read. None if none of them has a known list."""
    known = [each.languages for each in candidates if each.languages is not None]
    return frozenset().union(*known) if known else None
