"""The method auto: light heads on the features of frozen models, combined by stacking."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from flagprompt.errors import FlagpromptError
from flagprompt.methods.auto.candidates import (
    LANGUAGE_MODEL,
    ROWS_TO_TELL_LANGUAGE,
    Candidate,
    find_candidates,
    has_large_model,
    student_starts,
)
from flagprompt.methods.auto.estimate import estimate
from flagprompt.methods.auto.first_stage import can_teach, cheapest_encoder, student_alone, with_first_stage
from flagprompt.methods.auto.learning import learn
from flagprompt.methods.auto.rows import labelled_rows, takes_unlabeled, unlabeled_rows, within_budget
from flagprompt.methods.job import Job
from flagprompt.models import ClozeModel, Hardware, Model
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.zero_shot import zero_shot
from flagprompt.tasks import Example
from flagprompt.tasks.sampling import sample_rows


def fit(job: Job) -> Predictor:
    """Check the rows and options, before any weights load, and then fit the run and store it."""
    hardware, rows = Hardware.choose(job.options), labelled_rows(job)
    if job.unlabeled and not takes_unlabeled(job.task, job.model, job.auto):
        raise FlagpromptError(
            "auto has no use for --unlabeled here: it needs them only to pick its own models, to teach a student, or "
            "where each row has one class; leave it out, or try --method pet"
        )
    models: list[Model]
    make: Callable[[], Predictor]
    if job.task.is_choice:
        _check_choice_options(job)
        job = replace(job, model=job.model or LANGUAGE_MODEL)
        models = [model := job.cloze_model()]
        make = partial(_average_pvps, job, model, rows)
    else:
        candidates, make = _plan(job, rows)
        models = [candidate.extractor[0].model for candidate in candidates]

    def recorded() -> Predictor:
        predictor = make()
        predictor.trained_rows = frozenset(row.folded_digest() for row in rows)
        predictor.training = {
            "hardware": f"1 x {hardware.device.type}, {hardware.precision}",
            **(predictor.training or {}),
        }
        return predictor

    return job.store(job.recipe("auto", models), recorded)


def _plan(job: Job, rows: Sequence[Example]) -> tuple[list[Candidate], Callable[[], Predictor]]:
    """The models to try, and what fits the run. No weights load until that is called."""
    unlabeled = unlabeled_rows(job, rows)
    sample, unlabeled = sample_rows([*rows, *unlabeled], ROWS_TO_TELL_LANGUAGE), within_budget(unlabeled)
    candidates = find_candidates(job, sample)
    encoder = cheapest_encoder(job, candidates) if job.auto.fast or len(candidates) > 1 else None
    if encoder is None and not job.settings.distil:
        raise FlagpromptError(
            "there would be no student here, which needs single texts with classes, and a sentence encoder beside "
            "another model; leave out --no-distil"
        )
    teaches = encoder is not None and job.settings.distil and can_teach(job, encoder, rows, unlabeled)
    if job.auto.fast and teaches:
        candidates = find_candidates(replace(job, auto=replace(job.auto, fast=False)), sample)
        encoder, teaches = cheapest_encoder(job, candidates), len(candidates) > 1
    _check_calibrate(job, candidates)
    if job.settings.thorough and not has_large_model(candidates):
        raise FlagpromptError(
            "--thorough tries a larger FLAN-T5 beside the usual one, which is not among the models here; "
            "leave it out, or name a larger model with --model"
        )

    starts = student_starts(job, encoder, sample) if encoder and teaches else []

    def make() -> Predictor:
        teacher = learn(job, rows, unlabeled, candidates, teaches=teaches)
        if encoder is None or (job.auto.fast and not teaches):
            return teacher.predictor
        if job.auto.fast:
            student = student_alone(job, teacher, starts)
            return student or learn(job, rows, unlabeled, [encoder], teaches=False).predictor
        return with_first_stage(job, teacher, encoder, starts)

    return list(dict.fromkeys([*candidates, *starts])), make


def _check_calibrate(job: Job, candidates: Sequence[Candidate]) -> None:
    has_label_words = any(each.extractor[0].strategy.pvp.verbalizer for each in candidates)
    if job.prompt.calibrate is not None and (job.task.is_regression or not has_label_words):
        raise FlagpromptError(
            "auto calibrates only a language model's scores for the label words of classes, and here there are none; "
            "leave out --calibrate and --no-calibrate"
        )


def _check_choice_options(job: Job) -> None:
    if job.auto.fast or job.auto.embedding_model:
        raise FlagpromptError("a choice task needs a language model; leave out --fast and --embedding-model")
    if job.settings.thorough or not job.settings.distil:
        raise FlagpromptError("a choice task has one model and no student; leave out --thorough and --no-distil")
    if job.prompt.calibrate is not None:
        raise FlagpromptError("a choice task has no label prior; leave out --calibrate and --no-calibrate")


def _average_pvps(job: Job, model: ClozeModel, rows: Sequence[Example]) -> Predictor:
    """Zero-shot scoring for a choice task. Each row brings its own answers, so a head has no labels to learn."""
    predictor = zero_shot(job.task, model, job.prompt, job.options.for_scoring())
    predictor.training = {
        "chose": [
            {"model": scorer.model.source.name, "pattern": scorer.strategy.pvp.pattern, "shares": {}}
            for scorer in predictor.parts
        ],
        "left_out": [],
        "estimate": estimate(job.task, rows, predictor.predict(rows)),
    }
    return predictor
