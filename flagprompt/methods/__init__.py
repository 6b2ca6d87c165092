"""Ways to turn labelled rows into a predictor. Each is a module with a `fit(job)`."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from flagprompt.errors import unknown
from flagprompt.methods.job import Job
from flagprompt.options import AutoOptions, PromptOptions, TrainingOptions
from flagprompt.predictors.base import Predictor
from flagprompt.tasks import Example, Task, load_task

METHODS = ("auto", "finetune", "supervised")


def fit(
    task: Task | str | Path,
    train: Sequence[Example],
    *,
    method: str = "auto",
    model: str | Path | None = None,
    dev: Sequence[Example] | None = None,
    unlabeled: Sequence[Example] = (),
    prompt: PromptOptions | None = None,
    auto: AutoOptions | None = None,
    options: TrainingOptions | None = None,
) -> Predictor:
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    settings = (prompt or PromptOptions(), auto or AutoOptions(), options or TrainingOptions())
    return import_module(f"{__name__}.{method}").fit(Job(load_task(task), model, train, dev, unlabeled, *settings))
