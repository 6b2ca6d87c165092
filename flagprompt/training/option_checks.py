"""Refuses training options that could have no effect. `fit`, `Trainer` and experiments all check them here."""

from collections.abc import Iterable

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.options import TrainingOptions
from flagprompt.tasks import Task


def check_folder_options(options: TrainingOptions) -> None:
    """Refuse options about checkpoints where there is no run folder."""
    for name in ("resume", "save_interval", "keep_checkpoints"):
        if options.save_dir is None and name in options.changed():
            raise FlagpromptError(f"{name} needs a save_dir")


def check_data_options(options: TrainingOptions, task: Task, has_dev: bool, own_metrics: Iterable[str] = ()) -> None:
    """Refuse options that need dev rows, another metric or another kind of task."""
    figures = [*task.metric_names, *own_metrics, "loss", "last"]
    if options.best_metric not in (None, *figures):
        raise unknown("best_metric", options.best_metric, figures)
    about_dev = {"best_metric": options.best_metric, "eval_interval": options.eval_interval, "metrics": own_metrics}
    for name, value in about_dev.items():
        if value and not has_dev:
            raise FlagpromptError(f"{name} needs dev rows to be measured on")
    if options.balance is not None and not task.is_single_label:
        raise FlagpromptError(f"balance weighs the labels of a single-label task, and this is a {task.kind} task")
