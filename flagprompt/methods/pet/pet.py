"""PET (Schick and Schütze, 2021): a teacher for each pattern soft-labels unlabeled text, for one student."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from flagprompt.cloze import CollateStrategy, collate_strategy
from flagprompt.errors import FlagpromptError
from flagprompt.methods.distillation import LEAST_FIDELITY, Distillation, Student, distil, with_soft_labels
from flagprompt.methods.job import Job
from flagprompt.methods.masking import require_masked
from flagprompt.methods.pet.stages import Report, log_stages, teacher_name
from flagprompt.methods.pet.teachers import Teachers, TeacherScores, ensemble_of
from flagprompt.methods.supervised import new_head
from flagprompt.models import Model
from flagprompt.options import TrainingOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.runs.load import load_run
from flagprompt.predictors.runs.save import write_run
from flagprompt.predictors.training_record import TrainingRecord
from flagprompt.tasks import PVP, Example
from flagprompt.tasks.data.training_rows import training_rows
from flagprompt.tasks.examples import labelled_rows
from flagprompt.training import Trainer
from flagprompt.training.schedule import Schedule
from flagprompt.training.settings import as_format_1, digest, rows_digest
from flagprompt.training.trainer import EarlierStages
from flagprompt.training.workspace import open_workspace
from flagprompt.utils.memory import release
from flagprompt.utils.reporting import counted, log
from flagprompt.utils.storage import discard

_ABOUT_THE_STUDENT = {"student", "student_steps", "student_lr"}


def fit(job: Job) -> Predictor:
    labelled = training_rows(job.task, job.train, is_rest_used=True)
    return teach(job, "pet", labelled, lambda teachers: teachers.generation(0))


def teach(
    job: Job, method: str, labelled: list[Example], train_teachers: Callable[[Teachers], list[TeacherScores]]
) -> Predictor:
    """Train the teachers, distil their ensemble into a student, and save that or the best teacher as the run."""
    unlabeled = unlabeled_rows(job, method)
    dev = [] if job.dev is None else labelled_rows(job.dev)
    report = Report(job.task, job.settings.temperature, dev, labelled_rows(job.report_on) if job.report_on else [])
    model = job.cloze_model()
    _check(job, model, labelled, [*unlabeled, *report.dev, *report.reported])

    recipe, ranks = job.recipe(method, [model]), Ranks.join(job.options)
    with open_workspace(ranks, recipe, job.options) as workspace:
        if workspace.start is None:
            log.info("%s holds this run, finished", workspace.folder)
            return report.without_stale_figures(load_run(str(workspace.folder), job.options.for_scoring()))
        folder = workspace.folder and ranks.on_main(lambda: _teachers_folder(job.options, recipe))
        pvps = [pvp for pvp in job.pvps(model) for _ in range(job.settings.repetitions)]
        teachers = Teachers(job, labelled, unlabeled, report.row_sets, pvps, folder)
        scores = train_teachers(teachers)

    earlier = EarlierStages(recipe, labelled, {"teacher_weights": [each.weight for each in scores]})
    if workspace.start.format == 1:
        predictor = _resume_student_of_format_1(teachers, scores, earlier)
    else:
        predictor = _student_or_teacher(teachers, scores, report, earlier)
    if folder is not None:
        ranks.on_main(lambda: discard(folder.parent))
    return predictor


def unlabeled_rows(job: Job, method: str) -> list[Example]:
    """The training rows that have no label, and then the unlabeled ones. It is an error if there are none."""
    unlabeled = [replace(row, label=None) for row in [*(row for row in job.train if row.label is None), *job.unlabeled]]
    if not unlabeled:
        raise FlagpromptError(f"{method} learns from unlabeled rows; give --unlabeled, or use finetune or adapet")
    return unlabeled


def _check(job: Job, model: Model, labelled: Sequence[Example], others: Sequence[Example]) -> None:
    """Find all that can fail, before any teacher is trained."""
    if job.settings.alpha:
        require_masked(model, "the language-model loss")
    _teachers_steps(job, labelled)
    strategies = [collate_strategy(job.task, model.tokenizer, pvp, job.prompt.max_length) for pvp in job.pvps(model)]
    for strategy in strategies + ([new_head(job)[1]] if job.settings.student == "head" else []):
        strategy.encode([*labelled, *others])


def _student_or_teacher(
    teachers: Teachers, scores: Sequence[TeacherScores], report: Report, earlier: EarlierStages
) -> Predictor:
    """Train the student and check it, and write the run. Until then the student is a draft in the teachers' folder."""
    job, best = teachers.job, report.best(scores)
    student = _distil(teachers, scores, best, earlier._replace(draft=teachers.folder and teachers.folder / "student"))
    ranks = Ranks.join(job.options)
    # The folder has only this job's own checkpoints, or a run that it has leave to replace.
    with open_workspace(ranks, earlier.recipe, replace(job.options, overwrite=True)) as workspace:
        stages = report.stages(scores, teachers.pvps, student)
        log_stages(stages)
        predictor, kept = student.predictor, "student"
        if not _is_kept(job, student, best):
            trained_rows, kept = predictor.trained_rows, teacher_name(best)
            del student, predictor  # one model in memory at a time
            predictor = teachers.train(best)
            predictor.trained_rows = trained_rows  # iPET's pseudo-labelled rows don't count
            on_dev = asdict(predictor.evaluate(report.dev)) if report.dev else None
            predictor.training = {**(predictor.training or {}), "settings": earlier.recipe, "dev": on_dev}
        notes: TrainingRecord = {"stages": stages, "kept_stage": kept, "reported_rows": rows_digest(report.reported)}
        predictor.training = {**(predictor.training or {}), **earlier.notes, **notes}
        if workspace.folder is not None:
            write_run(predictor, workspace.folder, ranks, from_scratch_files=True)
            log.info("saved the run in %s", workspace.folder)
    return predictor


def _distil(teachers: Teachers, scores: Sequence[TeacherScores], best: int, earlier: EarlierStages) -> Student:
    job = teachers.job
    release()  # the last teacher
    # The student must be trained on the scores that the teachers gave, not on those that the hinge loss reads.
    pvp = structs.replace(teachers.pvps[best], loss="cross-entropy", shared_masks=False)
    model, strategy = new_head(job) if job.settings.student == "head" else _new_cloze(job, pvp)
    log.info("distilling the ensemble into one student")
    return distil(
        model,
        strategy,
        teachers.unlabeled,
        ensemble_of(scores).scores,
        _student_options(job),
        job.settings.temperature,
        labelled=teachers.labelled,
        dev=job.dev,
        fewest_steps=_teachers_steps(job, teachers.labelled),
        earlier=earlier,
    )


def _is_kept(job: Job, student: Student, best: int) -> bool:
    """Say how the student did in its check. One that the user has chosen is kept even if it fails."""
    rows = counted(len(student.checked), "held-out row" if student.is_held_out else "row")
    found = f"its fidelity is {student.fidelity:.2f} on {rows}"
    found += "" if student.is_held_out else " that it was trained on, as there are too few to hold any out"
    if student.has_learned:
        log.info("the student has learned its soft labels: %s", found)
        return True
    is_chosen = bool(job.settings.changed().keys() & _ABOUT_THE_STUDENT)
    outcome = "it is kept, as its options were given" if is_chosen else f"the run is {teacher_name(best)} instead"
    log.warning(
        "the student hasn't learned its soft labels, for which it needs %g: %s; %s. More unlabeled rows or more "
        "--student-steps may help",
        LEAST_FIDELITY,
        found,
        outcome,
    )
    return is_chosen


def _teachers_steps(job: Job, labelled: Sequence[Example]) -> int:
    """The steps that a teacher takes on the labelled rows. The student learns those too, so it takes no fewer."""
    options = Trainer(job.options).options
    return Schedule.plan(options, len(labelled), usual_lr=0).steps if labelled else options.steps or 0


def _student_options(job: Job) -> TrainingOptions:
    return replace(
        job.options, steps=job.settings.student_steps, epochs=None, lr=job.settings.student_lr or job.options.lr
    )


def _new_cloze(job: Job, pvp: PVP) -> tuple[Model, CollateStrategy]:
    model = job.cloze_model()
    return model, collate_strategy(job.task, model.tokenizer, pvp, job.prompt.max_length)


def _resume_student_of_format_1(
    teachers: Teachers, scores: Sequence[TeacherScores], earlier: EarlierStages
) -> Predictor:
    """A checkpoint of format 1 is by default of a head, and learns from all the unlabeled rows and no others."""
    job, kind = teachers.job, teachers.job.settings.student
    model, strategy = _new_cloze(job, teachers.pvps[0])
    if kind == "head" or (kind == "auto" and model.family.has_classifier and not job.task.is_choice):
        model, strategy = new_head(job)
    rows = with_soft_labels(job.task, teachers.unlabeled, ensemble_of(scores).scores, job.settings.temperature)
    trainer = Trainer(_student_options(job), objective=Distillation(job.settings.temperature))
    return trainer.train(model, rows, job.dev, collate_fn=strategy, earlier=earlier)


def _teachers_folder(options: TrainingOptions, recipe: dict[str, Any]) -> Path:
    """Where this recipe's teachers go. A stopped job's are used on `resume`, and deleted only on `overwrite`."""
    parent = Path(options.save_dir or "") / "checkpoints" / "teachers"
    key = format_1_key if (parent / (format_1_key := digest(as_format_1(recipe)))).exists() else digest(recipe)
    keys = {path.relative_to(parent).parts[0] for path in parent.rglob("*.safetensors")}
    if options.overwrite:
        if not options.resume:
            discard(parent)
            key = digest(recipe)
    elif keys - {key}:
        raise FlagpromptError(
            f"{options.save_dir} holds a stopped run with other settings; "
            "use another folder, or replace it with --overwrite"
        )
    elif keys and not options.resume:
        raise FlagpromptError(
            f"{options.save_dir} holds this training, stopped; go on with --resume, or start again with --overwrite"
        )
    return parent / key
