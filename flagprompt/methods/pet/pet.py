"""PET (Schick and Schütze, 2021): a teacher for each pattern soft-labels unlabeled text, for one student."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from flagprompt.cloze import CollateStrategy, collate_strategy, head_strategy
from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.methods.masking import require_masked
from flagprompt.methods.pet.losses import Distillation
from flagprompt.methods.pet.teachers import Teachers, TeacherScores, ensemble_scores
from flagprompt.models import HeadModel, Model
from flagprompt.options import DEFAULT_MODEL, TrainingOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.base import Array, Predictor, log_softmax
from flagprompt.predictors.runs.load import load_run
from flagprompt.tasks import PVP, Example, Task
from flagprompt.tasks.data.training_rows import training_rows
from flagprompt.tasks.examples import labelled_rows
from flagprompt.training import Trainer
from flagprompt.training.schedule import Schedule
from flagprompt.training.settings import as_format_1, digest
from flagprompt.training.trainer import EarlierStages
from flagprompt.training.workspace import open_workspace
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import discard


def fit(job: Job) -> Predictor:
    return distil(job, "pet", lambda teachers: teachers.generation(0))


def distil(job: Job, method: str, train_teachers: Callable[[Teachers], list[TeacherScores]]) -> Predictor:
    """Train the teachers, and distil their ensemble's scores for the unlabeled rows into one student."""
    task, settings, model = job.task, job.settings, job.cloze_model()
    labelled = training_rows(task, job.train, is_rest_used=True)
    unlabeled = [replace(row, label=None) for row in [*(row for row in job.train if row.label is None), *job.unlabeled]]
    if not unlabeled:
        raise FlagpromptError(f"{method} learns from unlabeled rows; give --unlabeled, or use finetune or adapet")
    if settings.alpha:
        require_masked(model, "the language-model loss")

    # Check all that can fail now, before any teacher is trained.
    if job.options.drop_last:
        Schedule.plan(job.options, len(unlabeled), usual_lr=0)
    pvps = job.pvps(model)
    for pvp in pvps:
        collate_strategy(task, model.tokenizer, pvp, job.prompt.max_length).encode([*labelled, *unlabeled])
    student, strategy = _student(job, model, pvps[0])
    strategy.encode([*unlabeled, *([] if job.dev is None else labelled_rows(job.dev))])
    options = replace(job.options, steps=settings.student_steps, epochs=None, lr=settings.student_lr or job.options.lr)
    trainer = Trainer(options, objective=Distillation(settings.temperature))

    recipe, ranks = job.recipe(method, [model]), Ranks.join(job.options)
    with open_workspace(ranks, recipe, job.options) as workspace:
        if workspace.start is None:
            log.info("%s holds this run, finished", workspace.folder)
            return load_run(str(workspace.folder), job.options.for_scoring())
        teachers_dir = workspace.folder and workspace.folder / "checkpoints" / "teachers"
        key, format_1_key = digest(recipe), digest(as_format_1(recipe))
        if teachers_dir is not None:
            key = format_1_key if ranks.on_main((teachers_dir / format_1_key).exists) else key
            ranks.on_main(lambda: _check_or_discard_teachers(teachers_dir, key, job.options))
        repeated = [pvp for pvp in pvps for _ in range(settings.repetitions)]
        teachers = train_teachers(Teachers(job, labelled, unlabeled, repeated, teachers_dir and teachers_dir / key))

    log.info("distilling them into one model")
    soft = with_soft_labels(task, unlabeled, ensemble_scores(teachers), settings.temperature)
    earlier = EarlierStages(recipe, labelled, {"teacher_weights": [teacher.weight for teacher in teachers]})
    predictor = trainer.train(student, soft, job.dev, collate_fn=strategy, earlier=earlier)
    if teachers_dir is not None:
        ranks.on_main(lambda: discard(teachers_dir))
    return predictor


def _check_or_discard_teachers(teachers_dir: Path, key: str, options: TrainingOptions) -> None:
    """A stopped job's teachers are used on `resume` if their recipe has this `key`, and deleted only on `overwrite`."""
    recipes = {path.relative_to(teachers_dir).parts[0] for path in teachers_dir.rglob("*.safetensors")}
    if options.overwrite:
        if not options.resume:
            discard(teachers_dir)
    elif recipes - {key}:
        raise FlagpromptError(
            f"{options.save_dir} holds a stopped run with other settings; "
            "use another folder, or replace it with --overwrite"
        )
    elif recipes and not options.resume:
        raise FlagpromptError(
            f"{options.save_dir} holds this training, stopped; go on with --resume, or start again with --overwrite"
        )


def with_soft_labels(task: Task, rows: Sequence[Example], scores: Array, temperature: float) -> list[Example]:
    """The rows, each labelled with the softmax of its `scores` ([rows, outcomes]) at the temperature."""
    result = []
    for row, shares in zip(rows, np.exp(log_softmax(scores / temperature)), strict=True):
        outcomes = task.outcomes_of(row)
        result.append(replace(row, label=outcomes[shares.argmax()], soft_label=tuple(shares[: len(outcomes)].tolist())))
    return result


def _student(job: Job, cloze: Model, pvp: PVP) -> tuple[Model, CollateStrategy]:
    """The model to distil into: the untrained `cloze` behind the PVP, or a new classification head."""
    kind, limit = job.settings.student, job.prompt.max_length
    if kind == "cloze" or (kind == "auto" and (job.task.is_choice or not cloze.family.has_classifier)):
        return cloze, collate_strategy(job.task, cloze.tokenizer, pvp, limit)
    model = HeadModel.from_pretrained(job.model or DEFAULT_MODEL, job.task)
    return model, head_strategy(job.task, model.tokenizer, limit)
