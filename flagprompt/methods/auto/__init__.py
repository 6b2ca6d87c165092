"""auto: frozen models, a light head on what they give, and cross-validation to weigh the parts."""

from collections.abc import Sequence
from dataclasses import replace

from flagprompt.errors import FlagpromptError
from flagprompt.methods.auto import account
from flagprompt.methods.auto.candidates import LANGUAGE_MODEL, find_candidates
from flagprompt.methods.auto.learning import learn
from flagprompt.methods.job import Job
from flagprompt.models import ClozeModel, Hardware
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.zero_shot import zero_shot
from flagprompt.tasks import Example
from flagprompt.tasks.data.training_rows import training_rows
from flagprompt.tasks.sampling import sample_rows

_UNLABELED_SAMPLE = 2000


def fit(job: Job) -> Predictor:
    job = replace(job, options=replace(job.options, micro_batch_size=job.options.batch_size))
    hardware = Hardware.choose(job.options)
    rows = training_rows(job.task, job.train, is_rest_used=True)
    blank = [row for row in job.train if row.label is None]
    unlabeled = sample_rows([*blank, *job.unlabeled], _UNLABELED_SAMPLE, job.options.seed)
    is_choice = job.task.kind == "choice"
    tried = [] if is_choice else find_candidates(job, sample_rows([*rows, *unlabeled], _UNLABELED_SAMPLE))
    job = replace(job, model=job.model or LANGUAGE_MODEL) if is_choice else job
    models = [job.cloze_model()] if is_choice else [candidate.view[0].model for candidate in tried]

    def make() -> Predictor:
        predictor = _choosing(job, models[0], rows) if is_choice else learn(job, rows, unlabeled, tried)
        predictor.trained_rows = frozenset(row.folded_digest() for row in rows)
        predictor.training = {
            "hardware": f"1 x {hardware.device.type}, {hardware.precision}",
            **(predictor.training or {}),
        }
        return predictor

    return job.store(job.recipe("auto", models), make)


def _choosing(job: Job, model: ClozeModel, rows: Sequence[Example]) -> Predictor:
    """Where each row brings its own answers, a head has no labels to learn, so the rows only give an estimate."""
    if job.auto.fast or job.auto.embedding_model:
        raise FlagpromptError("a choice task needs a language model; leave out --fast and --embedding-model")
    predictor = zero_shot(job.task, model, job.prompt, job.options.for_scoring())
    predictor.training = {
        "chose": [
            {"model": part.model.source.name, "pattern": part.strategy.pvp.pattern, "shares": {}}
            for part in predictor.parts
        ],
        "left_out": [],
        "estimate": account.estimate(job.task, rows, predictor.predict(rows)),
    }
    return predictor
