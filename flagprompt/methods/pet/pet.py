"""PET (Schick and Schütze, 2021): a model for each pattern labels unlabeled text, and a classifier learns that."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from flagprompt.cloze import CollateStrategy, collate_strategy, head_strategy
from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.methods.masking import require_masked
from flagprompt.methods.pet.losses import Distillation
from flagprompt.methods.pet.teachers import Teachers, TeacherScores, merged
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


def distil(job: Job, method: str, teach: Callable[[Teachers], list[TeacherScores]]) -> Predictor:
    """Train the student on what the last generation of `teach` makes of the unlabeled rows."""
    task, settings, model = job.task, job.settings, job.cloze_model()
    labelled = training_rows(task, job.train, is_rest_used=True)
    unlabeled = [replace(row, label=None) for row in [*(row for row in job.train if row.label is None), *job.unlabeled]]
    if not unlabeled:
        raise FlagpromptError(f"{method} learns from unlabeled rows; give --unlabeled, or use finetune or adapet")
    if settings.alpha:
        require_masked(model, "the language-model loss")

    # All that can fail does so now, and not after the first models are trained.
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
        stages = workspace.folder and workspace.folder / "checkpoints" / "teachers"
        own, in_format_1 = digest(recipe), digest(as_format_1(recipe))
        if stages is not None:
            own = in_format_1 if ranks.on_main((stages / in_format_1).exists) else own
            ranks.on_main(lambda: _settle_earlier_teachers(stages, own, job.options))
        repeated = [pvp for pvp in pvps for _ in range(settings.repetitions)]
        lessons = teach(Teachers(job, labelled, unlabeled, repeated, stages and stages / own))

    log.info("distilling them into one model")
    soft = softly_labelled(task, unlabeled, merged(lessons), settings.temperature)
    earlier = EarlierStages(recipe, labelled, {"teacher_weights": [lesson.weight for lesson in lessons]})
    predictor = trainer.train(student, soft, job.dev, collate_fn=strategy, earlier=earlier)
    if stages is not None:
        ranks.on_main(lambda: discard(stages))
    return predictor


def _settle_earlier_teachers(stages: Path, own: str, options: TrainingOptions) -> None:
    """Those of a stopped job are used on `resume`, and deleted only on `overwrite`."""
    recipes = {path.relative_to(stages).parts[0] for path in stages.rglob("*.safetensors")}
    if options.overwrite:
        if not options.resume:
            discard(stages)
    elif recipes - {own}:
        raise FlagpromptError(
            f"{options.save_dir} holds a stopped run with other settings; "
            "use another folder, or replace it with --overwrite"
        )
    elif recipes and not options.resume:
        raise FlagpromptError(
            f"{options.save_dir} holds this training, stopped; go on with --resume, or start again with --overwrite"
        )


def softly_labelled(task: Task, rows: Sequence[Example], scores: Array, temperature: float) -> list[Example]:
    result = []
    for row, shares in zip(rows, np.exp(log_softmax(scores / temperature)), strict=True):
        outcomes = task.outcomes_of(row)
        result.append(replace(row, label=outcomes[shares.argmax()], soft_label=tuple(shares[: len(outcomes)].tolist())))
    return result


def _student(job: Job, unread: Model, pvp: PVP) -> tuple[Model, CollateStrategy]:
    kind, limit = job.settings.student, job.prompt.max_length
    if kind == "cloze" or (kind == "auto" and (job.task.is_choice or not unread.family.has_classifier)):
        return unread, collate_strategy(job.task, unread.tokenizer, pvp, limit)
    model = HeadModel.from_pretrained(job.model or DEFAULT_MODEL, job.task)
    return model, head_strategy(job.task, model.tokenizer, limit)
