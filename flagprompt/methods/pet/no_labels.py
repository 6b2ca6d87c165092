"""iPET with no labelled rows (Schick and Schütze, 2021): untrained models label the first ten rows."""

from collections.abc import Mapping

import numpy as np

from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.predictors.base import Array
from flagprompt.tasks import Task
from flagprompt.tasks.examples import Label
from flagprompt.training.schedule import Schedule

_FIRST_ROWS = 10
_LIKELIEST = 100  # rows for each label, from which its first ones are drawn
# With few unlabeled rows, 100 would be all that have the label and more. So a pool is at most this share of them.
_MOST_OF_A_LABEL = 0.25


def check_without_labels(job: Job) -> None:
    if not job.task.is_single_label:
        raise FlagpromptError(f"ipet needs labelled rows for a {job.task.kind} task, which has no classes to share out")
    if job.settings.generations == 2 and "growth" in job.settings.changed():
        raise FlagpromptError(
            "growth has no effect on two generations with no labelled rows, as the first is untrained"
        )
    Schedule.plan(job.options, sum(even_quotas(job.task, 1).values()), usual_lr=0)


def even_quotas(task: Task, growth: float) -> dict[Label, int]:
    """How many rows each label gets: an even share of `growth` times ten rows, or times one for each label if more."""
    each, spare = divmod(int(max(_FIRST_ROWS, len(task.labels)) * growth), len(task.labels))
    return {label: each + (index < spare) for index, label in enumerate(task.labels)}


def likeliest_rows(log_probs: Array, quotas: Mapping[int, int]) -> dict[int, list[int]]:
    """For each label, the rows on which it is likeliest, whatever their predicted label. `log_probs` is [rows, labels].

    An untrained model may never predict some label, but it still ranks the rows well for it.
    """
    size = min(_LIKELIEST, int(_MOST_OF_A_LABEL * len(log_probs) / len(quotas)))
    ranked = np.argsort(-log_probs, axis=0, kind="stable")  # [rows, labels]
    return {label: ranked[: max(size, quota), label].tolist() for label, quota in quotas.items()}
