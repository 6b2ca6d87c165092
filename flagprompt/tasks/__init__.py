"""Tasks: what is classified, how its files are read and how predictions are judged."""

from flagprompt.tasks.catalog import builtin_tasks, load_task
from flagprompt.tasks.data.infer_task import read_labelled
from flagprompt.tasks.examples import Choice, Dataset, Example, Label, Prediction
from flagprompt.tasks.metrics import Metric, compute_metrics
from flagprompt.tasks.pvp import PVP
from flagprompt.tasks.sampling import sample_shots
from flagprompt.tasks.task import Task

__all__ = [
    "PVP",
    "Choice",
    "Dataset",
    "Example",
    "Label",
    "Metric",
    "Prediction",
    "Task",
    "builtin_tasks",
    "compute_metrics",
    "load_task",
    "read_labelled",
    "sample_shots",
]
