"""Ways to turn labelled rows into a predictor. Each is a module with a `fit(job)`, and has a row in `catalog.py`."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from flagprompt.methods.catalog import check_options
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
    return import_module(f"{__name__}.{method.replace('-', '_')}").fit(job)
