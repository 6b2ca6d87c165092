"""A frozen model behind the task's patterns. The labelled rows serve only as demonstrations, if those are asked for."""

from dataclasses import replace

from msgspec import structs

from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.zero_shot import zero_shot


def fit(job: Job) -> Predictor:
    if job.unlabeled and (job.prompt.calibrate is False or not job.task.is_single_label):
        raise FlagpromptError("zero-shot uses unlabeled rows only to calibrate, and here it doesn't; leave them out")
    if job.options.seed and not job.settings.demonstrations:
        raise FlagpromptError("the method zero-shot has no use for --seed, except to draw --demonstrations")
    model = job.cloze_model()
    task = structs.replace(job.task, pvps=tuple(job.pvps(model)))
    shown = [each.fields for pvp in task.pvps for each in pvp.demonstrations]

    def make() -> Predictor:
        predictor = zero_shot(task, model, replace(job.prompt, pattern=()), job.options.for_scoring(), job.unlabeled)
        predictor.trained_rows = frozenset(row.folded_digest() for row in job.train if row.fields in shown)
        return predictor

    return job.store(job.recipe("zero-shot", [model]), make)
