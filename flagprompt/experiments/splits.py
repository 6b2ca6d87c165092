"""A task's rows in an experiment. Evaluation rows are kept out of all the rest, and dev rows out of training."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from random import Random
from typing import NamedTuple

from flagprompt.errors import FlagpromptError
from flagprompt.experiments.definition import Experiment, TaskEntry
from flagprompt.experiments.overlap import apart, dev_without, without, without_demonstrations_of
from flagprompt.io.tables import options_for
from flagprompt.options import FileOptions
from flagprompt.tasks import Example, Task, compute_metrics, load_task, sample_shots
from flagprompt.tasks.data.hub_data import hub_split
from flagprompt.tasks.examples import labelled_rows
from flagprompt.tasks.metrics import commonest_label
from flagprompt.tasks.sampling import sample_rows


@dataclass(frozen=True)
class Splits:
    """The rows of one cell."""

    task: Task
    train: list[Example]
    dev: list[Example] | None
    unlabeled: list[Example]
    evaluation: list[Example]

    @cached_property
    def majority(self) -> dict[str, float]:
        """The metrics of always giving the evaluation rows' commonest label."""
        if not self.task.labels:
            return {}
        label = commonest_label(self.evaluation)
        return compute_metrics(self.task, [label] * len(self.evaluation), self.evaluation)


class _Sources(NamedTuple):
    """A task's files at one seed."""

    task: Path | str | None  # None for a Task object
    evaluation: Path
    train: Path | None
    dev: Path | None
    unlabeled: Path | None


class TaskData:
    """Reads a task's files, each only once, and draws the splits for each seed and number of shots."""

    def __init__(self, experiment: Experiment, entry: TaskEntry, folder: Path) -> None:
        self._experiment, self._entry, self._folder = experiment, entry, folder
        self._files = FileOptions.picked(experiment.options | entry.options)
        # Seeds often share their files, and methods their splits.
        self._load_task, self._read = cache(self._task_at), cache(self._read_file)
        self._whole, self.splits = cache(self._whole_files), cache(self._splits)
        tasks = [self.task(seed) for seed in experiment.seeds]
        has_one_name = len({task.name for task in tasks}) == 1
        self.name = entry.name or (tasks[0].name if has_one_name else Path(str(entry.task)).stem)
        if len({(task.kind, task.metric_names) for task in tasks}) > 1:
            raise FlagpromptError(
                f"{entry.task}: the seeds' tasks differ in kind or metrics, so they can't be averaged"
            )

    def task(self, seed: int) -> Task:
        return self._load_task(self._sources(seed).task)

    @property
    def paths(self) -> list[Path]:
        return [path for seed in self._experiment.seeds for path in self._sources(seed) if isinstance(path, Path)]

    def _splits(self, shots: int | None, seed: int, picks_on_dev: bool) -> Splits:
        """The splits at one seed. None shots stands for the whole training file, and 0 for none of it.

        With 0 shots there are dev rows only for a cell that `picks_on_dev`.
        """
        experiment, sources = self._experiment, self._sources(seed)
        if shots == 0:
            for path in filter(None, (sources.train, sources.dev)):
                self._read(sources.task, path, "train")  # it must still be readable
            sources = sources._replace(train=None, dev=sources.dev if picks_on_dev else None)
        whole = self._whole(sources)
        task, train, dev, unlabeled = whole.task, whole.train, whole.dev, whole.unlabeled
        if shots:
            train = sample_shots(task, whole.train, shots, seed)
        if dev is not None:
            dev = without(dev, train, sources.dev, "trained on")
        elif shots and experiment.dev_from_train:
            dev = sample_shots(task, apart(whole.train, train), shots, seed)
            if not dev:
                raise FlagpromptError(f"{sources.train} has no rows left for dev_from_train after {shots} shots")
        unlabeled = without(unlabeled, dev or [], sources.unlabeled, "dev rows")
        unlabeled = sample_rows(unlabeled, experiment.most_unlabeled_rows or len(unlabeled))
        return Splits(task, train, dev, unlabeled, _whole_groups(whole.evaluation, experiment.most_evaluation_rows))

    def _whole_files(self, sources: _Sources) -> Splits:
        evaluation = labelled_rows(self._read(sources.task, sources.evaluation, "evaluation"))

        def rest(path: Path | None, role: str) -> list[Example]:
            return without(self._read(sources.task, path, role), evaluation, path, "evaluated on") if path else []

        train, dev = rest(sources.train, "train"), []
        if sources.dev is not None:
            labelled = [row for row in self._read(sources.task, sources.dev, "train") if row.label is not None]
            if not (dev := dev_without(labelled, evaluation, sources.dev)):
                raise FlagpromptError(f"{sources.dev} has no labels to pick on")
        # Dev rows are taken out of training, unless that leaves none. Then `splits` takes the shots out of dev instead.
        if dev and apart(train, dev):
            train = without(train, dev, sources.train, "dev rows")
        task = without_demonstrations_of(self._load_task(sources.task), [*evaluation, *dev])
        return Splits(task, train, dev or None, rest(sources.unlabeled, "unlabeled"), evaluation)

    def _task_at(self, source: Path | str | None) -> Task:
        return load_task(source or self._entry.task)

    def _read_file(self, task: Path | str | None, path: Path, role: str) -> list[Example]:
        rows = self._load_task(task).read(
            path,
            options_for([path], self._files, self.paths),
            strict=role == "evaluation",
            with_labels=role != "unlabeled",
        )
        if not rows:
            raise FlagpromptError(f"{path} has no rows")
        return rows

    def _sources(self, seed: int) -> _Sources:
        entry = self._entry
        task: Path | str | None = None
        if isinstance(entry.task, str):
            task = self._path(entry.task, seed) if entry.task.lower().endswith(".toml") else entry.task
        others = (
            None if name is None else self._path(name, seed) for name in (entry.train, entry.dev, entry.unlabeled)
        )
        return _Sources(task, self._path(entry.evaluation, seed), *others)

    def _path(self, name: str, seed: int) -> Path:
        name = os.path.expandvars(name).replace("{seed}", str(seed))
        if unset := re.search(r"\$\{?(\w+)", name):
            raise FlagpromptError(f"{name}: the environment variable {unset[1]} is not set")
        return Path(name) if hub_split(name) else self._folder / Path(name).expanduser()

    def differs_by_seed_untrained(self, reads_dev: bool, reads_unlabeled: bool) -> bool:
        """Whether the seeds have different files, even for a method that reads no training rows."""
        files = {
            (each.task, each.evaluation, reads_dev and each.dev, reads_unlabeled and each.unlabeled)
            for each in map(self._sources, self._experiment.seeds)
        }
        return len(files) > 1


def _whole_groups(rows: list[Example], most: int | None) -> list[Example]:
    """A fixed sample of about `most` rows. Rows that a metric scores as a group stay together."""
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
