"""Ways to turn labelled rows into a predictor. Each is a module with a `fit(job)`, and has a row in `catalog.py`."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Unpack

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.keywords import FitKeywords
from flagprompt.methods.catalog import check_options, check_weights, traits_of
from flagprompt.methods.job import Job
from flagprompt.methods.weights import with_weights
from flagprompt.options import AutoOptions, MethodOptions, PromptOptions, TrainingOptions
from flagprompt.predictors.base import Predictor
from flagprompt.tasks import Task, load_task
from flagprompt.training.option_checks import check_data_options, check_folder_options
from flagprompt.training.random_state import keeping_random_state
from flagprompt.training.workspace import wait_for_last_save
from flagprompt.utils.launch import alone_unless_asked, current_launch, joining

Method = Callable[[Job], Predictor]


def fit(
    task: Task | str | Path,
    train: Any,
    *,
    method: str | Method = "auto",
    model: str | Path | None = None,
    dev: Any = None,
    unlabeled: Any = (),
    report_on: Any = (),
    sample_weight: Any = None,
    prompt: PromptOptions | None = None,
    auto: AutoOptions | None = None,
    settings: MethodOptions | None = None,
    options: TrainingOptions | None = None,
    **keywords: Unpack[FitKeywords],
) -> Predictor:
    """Train a classifier for a task.

    Args:
        task: A task, a built-in task's name, or a task file.
        train: Examples, dictionaries, a data frame or a Hugging Face dataset. So are `dev` and `unlabeled`.
        method: A method's name, or a function of your own from a `Job` to a predictor.
        model: A hub name or a folder. By default, the method's own choice.
        dev: Labelled rows to measure the run on. They pick the best step of a method that trains weights.
        unlabeled: Rows to learn or calibrate on, as the method does.
        report_on: For pet and ipet, labelled rows on which to measure each teacher, the ensemble and the student. They
            decide nothing, so they may be test rows. The figures are in the predictor's `training["stages"]`.
        sample_weight: How much each row of `train` counts. Only the ratios matter, and a row of weight 0 is left out.
        prompt: Some of the keywords, as an object that several calls can share. So are the next three.
        auto: The models that auto may use.
        settings: Settings that belong to particular methods, such as PET's temperature.
        options: How to train, and where to write the run.
        **keywords: The options of `flagprompt train` that aren't about files, `shots` or a dry run, with underscores,
            such as `steps=100`, `pattern=1` or `save_dir="run"`.
            Under a launcher, the ranks train weights together if there is a `save_dir`. Any other
            call works alone, unless it has options for ranks.

    Returns:
        The trained predictor. It is also saved in `save_dir`, if that is given.

    Raises:
        FlagpromptError: If the input is at fault, or the method has no use for an option.

    Examples:
        >>> from flagprompt import load_task
        >>> task = load_task("examples/tickets/task.toml")
        >>> predictor = fit(task, task.read("examples/tickets/train.csv"), method="finetune", steps=2)
        >>> predictor.training["kept_step"], predictor.predict(["The parcel never came."])[0].label in task.labels
        (2, True)
    """
    job = new_job(
        task,
        train,
        keywords,
        model=model,
        dev=dev,
        unlabeled=unlabeled,
        report_on=report_on,
        prompt=prompt,
        auto=auto,
        settings=settings,
        options=options,
    )
    job, options = replace(job, train=with_weights(job.train, sample_weight)), job.options
    may_train = not isinstance(method, str) or traits_of(method).trains_weights
    taking_part = joining() if may_train and options.save_dir is not None else alone_unless_asked(options)
    with taking_part, keeping_random_state():
        if isinstance(method, str):
            check_job(job, method)
            job = job if may_train else replace(job, options=TrainingOptions.of(options))
            method = import_module(f"{__name__}.{traits_of(method).module}").fit
        wait_for_last_save(options)
        return method(job)


def new_job(
    task: Task | str | Path,
    train: Any,
    keywords: FitKeywords,
    *,
    model: str | Path | None,
    dev: Any,
    unlabeled: Any,
    report_on: Any = (),
    prompt: PromptOptions | None,
    auto: AutoOptions | None,
    settings: MethodOptions | None,
    options: TrainingOptions | None,
) -> Job:
    """The job that these arguments of `fit` describe."""
    for name in keywords.keys() - FitKeywords.__annotations__.keys():
        raise unknown("option", name, sorted(FitKeywords.__annotations__))
    task = load_task(task)
    return Job(
        task=task,
        model=model,
        options=TrainingOptions.given(options, keywords),
        prompt=PromptOptions.given(prompt, keywords),
        auto=AutoOptions.given(auto, keywords),
        settings=MethodOptions.given(settings, keywords),
        dev=None if dev is None else task.examples(dev),
        unlabeled=task.examples(unlabeled, with_labels=False),
        train=task.examples(train),
        report_on=task.examples(report_on),
    )


def check_job(job: Job, method: str) -> None:
    check_options(method, job.task, job.changed_options())
    check_weights(method, job.task, job.train)
    check_folder_options(job.options)
    check_data_options(job.options, job.task, job.dev is not None)
    if method == "auto" and current_launch() is not None:
        raise FlagpromptError("the method auto has no use for a launcher; try --method finetune")
    if job.report_on and not traits_of(method).has_stages:
        raise FlagpromptError(f"the method {method} has no stages to measure on report_on; evaluate its predictor")
    if job.unlabeled and not job.prompt.calibrate and traits_of(method).unlabeled == "calibrates if told":
        raise FlagpromptError(f"{method} uses unlabeled rows only to calibrate; add --calibrate, or leave them out")
