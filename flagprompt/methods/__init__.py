"""Ways to turn labelled rows into a predictor. Each is a module with a `fit(job)`, and has a row in `catalog.py`."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from flagprompt.errors import FlagpromptError
from flagprompt.methods.catalog import check_options, traits_of
from flagprompt.methods.job import Job
from flagprompt.options import AutoOptions, MethodOptions, PromptOptions, TrainingOptions
from flagprompt.predictors.base import Predictor
from flagprompt.tasks import Example, Task, load_task

Method = Callable[[Job], Predictor]


def fit(
    task: Task | str | Path,
    train: Sequence[Example],
    *,
    method: str | Method = "auto",
    model: str | Path | None = None,
    dev: Sequence[Example] | None = None,
    unlabeled: Sequence[Example] = (),
    prompt: PromptOptions | None = None,
    auto: AutoOptions | None = None,
    settings: MethodOptions | None = None,
    options: TrainingOptions | None = None,
) -> Predictor:
    """`method` is a name, or a function of your own."""
    groups = (
        prompt or PromptOptions(),
        auto or AutoOptions(),
        settings or MethodOptions(),
        options or TrainingOptions(),
    )
    job = Job(load_task(task), model, train, dev, unlabeled, *groups)
    if not isinstance(method, str):
        return method(job)
    check_options(method, job.task, job.changed_options())
    if unlabeled and not job.prompt.calibrate and traits_of(method).unlabeled == "calibrates if told":
        raise FlagpromptError(f"{method} uses unlabeled rows only to calibrate; add --calibrate, or leave them out")
    return import_module(f"{__name__}.{traits_of(method).module}").fit(job)
