"""What each method uses of an experiment's settings. A setting that none uses is an error."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from flagprompt.errors import FlagpromptError
from flagprompt.experiments.definition import Experiment, MethodEntry, TaskEntry
from flagprompt.methods.auto.rows import takes_unlabeled
from flagprompt.methods.catalog import Traits, check_options, traits_of
from flagprompt.options import AutoOptions, FileOptions, MethodOptions, PromptOptions, TrainingOptions
from flagprompt.tasks import Task

_ALL = PromptOptions.names() | AutoOptions.names() | MethodOptions.names() | TrainingOptions.names()
_OWN_METHOD = Traits("", _ALL, "one", unlabeled="may learn")
_ABOUT_DEV = {"eval_interval", "best_metric"}
# What each of the grid's own settings needs, for the error.
_NEEDS = {
    "patterns": "a method that reads a pattern",
    "shots": "a method that reads the train file",
    "dev": "a method that reads the train file",
    "unlabeled": "a method that learns or calibrates on it",
    "most_unlabeled_rows": "an unlabeled file, and a method that reads it",
    "dev_from_train": "shots, a task with no dev file, and a method that trains weights",
    "tensorboard": "a method that trains weights",
    "balance": "a single-label task, and a method that weighs its labels",
    **dict.fromkeys(_ABOUT_DEV, "dev rows, and a method that trains weights"),
}


class Uses(NamedTuple):
    """Which of an experiment's settings one method uses on one task."""

    options: dict[str, Any]  # those of the shared ones that it can use, and all of its own
    takes: frozenset[str]  # every option and key of the experiment that it has a use for here
    patterns: str  # as in `Traits`
    train: bool  # whether it reads the train file
    unlabeled: bool  # whether it reads the unlabeled file


def uses_of(experiment: Experiment, entry: TaskEntry, task: Task, method: MethodEntry, is_own: bool) -> Uses:
    """Work out what the method uses here. `is_own` says that it is a user's function, which may use anything."""
    traits = _OWN_METHOD if is_own else traits_of(method.method)
    draws_dev = experiment.dev_from_train and entry.dev is None and bool(experiment.shots_of(entry))
    takes = traits.options if is_own or draws_dev or entry.dev is not None else traits.options - _ABOUT_DEV
    if not task.is_single_label:
        takes -= {"balance"}
    if not is_own:
        check_options(method.method, task, method.options)
    for name in method.options.keys() - takes:
        raise _unused(name)
    options = {name: value for name, value in (experiment.options | entry.options).items() if name in takes}
    options |= method.options

    train = is_own or method.method != "zero-shot" or bool(options.get("demonstrations"))
    if train and entry.train is None:
        raise FlagpromptError("this method needs the task's train file")
    if traits.unlabeled == "needs" and entry.unlabeled is None:
        raise FlagpromptError("this method needs the task's unlabeled file")
    if (calibrates := options.get("calibrate")) is None:
        calibrates = traits.unlabeled == "calibrates" and task.is_single_label
    unlabeled = entry.unlabeled is not None and (calibrates or traits.unlabeled in ("may learn", "needs"))
    is_used = {
        "patterns": traits.patterns != "none",
        "shots": train,
        "dev": train,
        "unlabeled": unlabeled,
        "most_unlabeled_rows": unlabeled,
        "dev_from_train": draws_dev and "best_metric" in takes,
    }
    return Uses(options, takes.union(name for name in is_used if is_used[name]), traits.patterns, train, unlabeled)


def for_auto(uses: Uses, task: Task, model: str | None) -> Uses:
    """Narrow `uses` for auto, whose use of calibration and of unlabeled rows depends on its models."""
    auto = AutoOptions.picked(uses.options)
    has_words = task.has_classes and not auto.fast and bool(model or not auto.embedding_model)
    idle = set() if has_words else {"calibrate"}
    idle |= set() if takes_unlabeled(task, model, auto) else {"unlabeled", "most_unlabeled_rows"}
    options = {name: value for name, value in uses.options.items() if name not in idle}
    return uses._replace(options=options, takes=uses.takes - idle, unlabeled=uses.unlabeled and "unlabeled" not in idle)


def check_all_used(owner: Experiment | TaskEntry, uses: Iterable[Uses]) -> None:
    """Raise if the experiment or the task has a setting that none of its cells uses."""
    used = FileOptions.names().union(*(each.takes for each in uses))
    for name in [*(name for name in _NEEDS if getattr(owner, name, None)), *owner.options]:
        if name not in used:
            raise _unused(name)


def _unused(name: str) -> FlagpromptError:
    return FlagpromptError(f"{name} has no effect here, as it needs {_NEEDS.get(name, 'a method that takes it')}")
