"""`estimate_memory`: what `fit` would need on each device, found without any weights."""

import math
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn, Unpack

from flagprompt.cloze import Batch, CollateStrategy, collate_strategy
from flagprompt.errors import FlagpromptError
from flagprompt.keywords import FitKeywords
from flagprompt.methods import check_job, new_job
from flagprompt.methods.catalog import traits_of
from flagprompt.methods.job import Job
from flagprompt.methods.masking import require_masked
from flagprompt.methods.pet.losses import WithLanguageModelling
from flagprompt.methods.pet.pet import unlabeled_rows
from flagprompt.methods.supervised import new_head
from flagprompt.models import Model
from flagprompt.options import AutoOptions, MethodOptions, PromptOptions, TrainingOptions
from flagprompt.parallel.config import Config
from flagprompt.tasks import Example, Task
from flagprompt.tasks.data.training_rows import training_rows
from flagprompt.tasks.sampling import sample_rows
from flagprompt.training import LabelLoss, Objective
from flagprompt.training.memory_estimate import MemoryEstimate, Workload, estimate
from flagprompt.training.random_state import keeping_random_state
from flagprompt.utils.dry_run import dry_run
from flagprompt.utils.launch import current_launch

_FITTED_ROWS = 256  # of the training rows, which a trained model scores to fit its temperature


def estimate_memory(
    task: Task | str | Path,
    train: Any,
    *,
    method: str = "finetune",
    model: str | Path | None = None,
    dev: Any = None,
    unlabeled: Any = (),
    ranks: int | None = None,
    device_memory: float | None = None,
    prompt: PromptOptions | None = None,
    auto: AutoOptions | None = None,
    settings: MethodOptions | None = None,
    options: TrainingOptions | None = None,
    **keywords: Unpack[FitKeywords],
) -> MemoryEstimate:
    """Estimate the memory that `fit` would need on each device. No weights are fetched or read, and nothing is written.

    Args:
        task: As for `fit`, like every argument but `ranks` and `device_memory`.
        train: The training rows. Their lengths decide the size of each pass.
        method: The name of any method but auto.
        model: A hub name or a folder. Only its config and its tokenizer are needed.
        dev: Labelled rows to measure the run on.
        unlabeled: Rows to learn or calibrate on.
        ranks: The number of processes that a launcher will start. By default, those of this job if it has a launcher,
            and otherwise `model_parallel_size`.
        device_memory: The gigabytes that each device has. By default, as much as this machine's. With this and
            `device="cuda"`, a machine that has no GPU can plan for one.
        prompt: Some of the keywords, as an object. So are the next three.
        auto: The models that auto may use.
        settings: Settings that belong to particular methods.
        options: How to train.
        **keywords: The options of `fit`.

    Returns:
        The peak and its parts. If that doesn't fit, its `suggestion` has the options of the first setting that would.

    Raises:
        FlagpromptError: If the input is at fault, the method is auto, or the model can't be run without its weights.

    Examples:
        >>> from flagprompt import load_task
        >>> task = load_task("examples/tickets/task.toml")
        >>> rows = task.read("examples/tickets/train.csv")
        >>> estimate = estimate_memory(task, rows, model="FacebookAI/roberta-base", device="cuda", device_memory=80)
        >>> estimate.fits, estimate.parts["optimizer"] // estimate.parts["weights"]
        (True, 2)
    """
    if not isinstance(method, str) or method == "auto":
        raise FlagpromptError(
            "a dry run can't estimate auto, which picks its models as it goes, nor a method of your own; "
            "name a built-in one, as in --method finetune"
        )
    if ranks is not None and (type(ranks) is not int or ranks < 1):
        raise FlagpromptError(f"ranks must be a whole number of at least 1, not {ranks!r}")
    if device_memory is not None and not (isinstance(device_memory, int | float) and 0 < device_memory < math.inf):
        raise FlagpromptError(f"device_memory must be a number of gigabytes above 0, not {device_memory!r}")
    if ranks is None and (launch := current_launch()) is not None:
        ranks = launch.size
    job = new_job(
        task,
        train,
        keywords,
        model=model,
        dev=dev,
        unlabeled=unlabeled,
        prompt=prompt,
        auto=auto,
        settings=settings,
        options=options,
    )
    check_job(job, method)
    if ranks is None:
        ranks = job.options.model_parallel_size or Config.load(job.options.deepspeed_config).tensor_size
        ranks = ranks or (None if job.options.deepspeed_config is None else 1)
    with dry_run(ranks or 1), keeping_random_state():
        job, workloads = _plan(job, method)
        capacity = None if device_memory is None else max(round(device_memory * 1e9), 1)
        return estimate(workloads, job.options, ranks, capacity)


def _plan(job: Job, method: str) -> tuple[Job, list[Workload]]:
    """The job with any defaults that its method sets, and the models that it would run."""
    traits = traits_of(method)
    if traits.has_stages:
        return job, _teachers_and_student(job, method)
    if not traits.trains_weights:
        model = job.cloze_model()
        # With no rows of its own to score, the run is taken to be for rows like the training ones.
        sets = _scored(job.dev or job.train, job.unlabeled)
        strategies = (
            collate_strategy(job.task, model.tokenizer, pvp, job.prompt.max_length) for pvp in job.pvps(model)
        )
        return job, [Workload(model, [strategy(rows) for strategy in strategies for rows in sets])]
    try:
        import_module(f"flagprompt.methods.{traits.module}").fit(_UpToTraining(**vars(job)))
    except _TrainingStarts as start:
        job, model, strategy, objective = start.args
    calibration = (job.unlabeled or job.train) if job.prompt.calibrate else ()
    rows = training_rows(job.task, job.train)
    return job, [_training(job, model, strategy, rows, objective, calibration)]


class _TrainingStarts(Exception):
    """Leaves a method, with what it was about to train."""


class _UpToTraining(Job):
    """Lets a method choose its model, strategy, objective and options as it always does, and then stops it."""

    def train_one(self, model: Model, strategy: CollateStrategy, objective: Objective | None = None) -> NoReturn:
        raise _TrainingStarts(self, model, strategy, objective)


def _teachers_and_student(job: Job, method: str) -> list[Workload]:
    """PET's stages, with the pattern whose inputs are longest. Soft labels take no more memory than missing ones."""
    labelled = [row for row in job.train if row.label is not None]
    unlabeled = unlabeled_rows(job, method)
    model, every = job.cloze_model(), [*labelled, *unlabeled]
    strategies = [collate_strategy(job.task, model.tokenizer, pvp, job.prompt.max_length) for pvp in job.pvps(model)]
    sample = sample_rows(every, _FITTED_ROWS)
    strategy = max(strategies, key=lambda each: _tokens(model, each(sample)))
    objective = None
    if alpha := job.settings.alpha:
        require_masked(model, "the language-model loss")
        objective = WithLanguageModelling(LabelLoss(), strategy.encode(unlabeled), alpha)
    # iPET's later teachers learn from unlabeled rows too.
    teacher = _training(job, model, strategy, labelled if method == "pet" else every, objective, unlabeled)
    student, strategy = new_head(job) if job.settings.student == "head" else (job.cloze_model(), strategy)
    return [teacher, _training(job, student, strategy, every, None, ())]


def _training(
    job: Job,
    model: Model,
    strategy: CollateStrategy,
    rows: Sequence[Example],
    objective: Objective | None,
    also_scored: Sequence[Example],
) -> Workload:
    if job.options.adapter is not None:
        model.adapt(job.options.adapter)
        strategy = strategy.with_tokenizer(model.tokenizer)
    scored = [strategy(each) for each in _scored(sample_rows(rows, _FITTED_ROWS), job.dev or (), also_scored)]
    keeps_best = bool(job.dev) and job.options.best_metric != "last"
    return Workload(model, scored, strategy.for_training(rows), objective or LabelLoss(), keeps_best)


def _scored(*sets: Sequence[Example]) -> list[Sequence[Example]]:
    return [rows for rows in sets if rows]


def _tokens(model: Model, records: Batch) -> int:
    return sum(model.shape(records, record).tokens for record in records.records)
