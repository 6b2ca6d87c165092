"""A task's rows in an experiment. Whatever is evaluated on is kept out of all the rest."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

from flagprompt.errors import FlagpromptError
from flagprompt.experiments.definition import Experiment, TaskEntry
from flagprompt.options import FileOptions
from flagprompt.tasks import Example, Task, compute_metrics, load_task, sample_shots
from flagprompt.tasks.data.hub_data import hub_split
from flagprompt.tasks.examples import labelled_rows
from flagprompt.tasks.sampling import sample_rows
from flagprompt.utils.reporting import counted, log


@dataclass(frozen=True)
class Splits:
    train: list[Example]
    dev: list[Example] | None
    unlabeled: list[Example]
    evaluation: list[Example]


class TaskData:
    def __init__(self, experiment: Experiment, entry: TaskEntry, folder: Path) -> None:
        self._experiment, self._entry, self._folder = experiment, entry, folder
        self.task: Task = load_task(self._path(entry.task, 0) if entry.task.lower().endswith(".toml") else entry.task)
        self.name = entry.name or self.task.name
        self._files = FileOptions.picked(experiment.options | entry.options)
        self._read: dict[tuple[Path, str], list[Example]] = {}

    def splits(self, shots: int | None, seed: int) -> Splits:
        experiment, entry, task = self._experiment, self._entry, self.task
        whole = self._rows(entry.evaluation, seed, "evaluation")
        held_out = {row.digest() for row in whole}
        pool, dev, unlabeled = (
            self._rows(getattr(entry, role), seed, role, held_out) for role in ("train", "dev", "unlabeled")
        )
        train = pool if shots is None else sample_shots(task, pool, shots, seed)
        if experiment.dev_from_train and entry.dev is None and shots is not None:
            taken = {row.digest() for row in train}
            dev = sample_shots(task, [row for row in pool if row.digest() not in taken], shots, seed)
        unlabeled = sample_rows(unlabeled, experiment.most_unlabeled_rows or len(unlabeled))
        return Splits(train, dev or None, unlabeled, _whole_groups(whole, experiment.most_evaluation_rows))

    def majority(self, rows: Sequence[Example]) -> dict[str, float]:
        """The metrics of always giving the commonest label of these rows."""
        if not self.task.labels:
            return {}
        [(label, _)] = Counter(row.label for row in rows).most_common(1)
        return compute_metrics(self.task, [label] * len(rows), rows)

    def _rows(self, name: str | None, seed: int, role: str, held_out: set[int] | None = None) -> list[Example]:
        if name is None:
            return []
        path = self._path(name, seed)
        if (path, role) not in self._read:
            rows = self.task.read(path, self._files, strict=role == "evaluation", with_labels=role != "unlabeled")
            self._read[path, role] = labelled_rows(rows) if held_out is None else _without(rows, held_out, path)
        return self._read[path, role]

    def _path(self, name: str, seed: int) -> Path:
        name = os.path.expandvars(name).replace("{seed}", str(seed))
        if unset := re.search(r"\$\{?(\w+)", name):
            raise FlagpromptError(f"{name}: the environment variable {unset[1]} is not set")
        return Path(name) if hub_split(name) else self._folder / Path(name).expanduser()


def _without(rows: Sequence[Example], held_out: set[int], path: Path) -> list[Example]:
    kept = [row for row in rows if row.digest() not in held_out]
    if not kept:
        raise FlagpromptError(
            f"{path} has only rows that are evaluated on, and nothing may be learnt or picked on those"
        )
    if len(kept) < len(rows):
        log.warning("%s: left out %s that the evaluation has too", path, counted(len(rows) - len(kept), "row"))
    return kept


def _whole_groups(rows: list[Example], most: int | None) -> list[Example]:
    """A fixed sample of about `most` rows, in which those that a metric judges together stay together."""
    if most is None or len(rows) <= most:
        return rows
    keys = [row.group or index // 2 for index, row in enumerate(rows)]  # AX-g's pairs are neighbours
    sizes = Counter(keys)
    chosen: set[str | int] = set()
    total = 0
    for key in Random(0).sample(list(sizes), len(sizes)):
        if total + sizes[key] <= most or not chosen:
            chosen.add(key)
            total += sizes[key]
    return [row for row, key in zip(rows, keys, strict=True) if key in chosen]
