"""Ways to turn labelled rows into a predictor. Each is one file with a `fit(job)`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from flagprompt.errors import unknown
from flagprompt.methods import finetune, supervised
from flagprompt.methods.job import Job
from flagprompt.options import DEFAULT_MODEL, PromptOptions, TrainingOptions
from flagprompt.predictors import Predictor
from flagprompt.tasks import Example, Task, load_task

METHODS: dict[str, Callable[[Job], Predictor]] = {"finetune": finetune.fit, "supervised": supervised.fit}


def fit(
    task: Task | str | Path,
    train: Sequence[Example],
    *,
    method: str,
    model: str | Path = DEFAULT_MODEL,
    dev: Sequence[Example] | None = None,
    unlabeled: Sequence[Example] = (),
    prompt: PromptOptions | None = None,
    options: TrainingOptions | None = None,
) -> Predictor:
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    job = Job(load_task(task), model, train, dev, unlabeled, prompt or PromptOptions(), options or TrainingOptions())
    return METHODS[method](job)
