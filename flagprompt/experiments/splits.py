"""A task's rows in an experiment. Evaluation rows are kept out of all the rest, and dev rows out of training."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

from msgspec import structs

from flagprompt.errors import FlagpromptError
from flagprompt.experiments.definition import Experiment, TaskEntry
from flagprompt.io.tables import options_for
from flagprompt.options import FileOptions
from flagprompt.tasks import Example, Task, compute_metrics, load_task, sample_shots
from flagprompt.tasks.data.hub_data import hub_split
from flagprompt.tasks.examples import labelled_rows
from flagprompt.tasks.sampling import sample_rows
from flagprompt.utils.reporting import counted, log


@dataclass(frozen=True)
class Splits:
    """The rows of one cell."""

    task: Task
    train: list[Example]
    dev: list[Example] | None
    unlabeled: list[Example]
    evaluation: list[Example]

    @property
    def majority(self) -> dict[str, float]:
        """The metrics of always giving the evaluation rows' commonest label."""
        if not self.task.labels:
            return {}
        [(label, _)] = Counter(row.label for row in self.evaluation).most_common(1)
        return compute_metrics(self.task, [label] * len(self.evaluation), self.evaluation)


class _Sources(NamedTuple):
    """A task's files at one seed."""

    task: Path | str
    evaluation: Path
    train: Path | None
    dev: Path | None
    unlabeled: Path | None


class TaskData:
    """Reads a task's files, each only once, and draws the splits for each seed and number of shots."""

    def __init__(self, experiment: Experiment, entry: TaskEntry, folder: Path) -> None:
        self._experiment, self._entry, self._folder = experiment, entry, folder
        self._files = FileOptions.picked(experiment.options | entry.options)
        # Seeds often share their files.
        self._load_task, self._read, self._whole = cache(load_task), cache(self._read_file), cache(self._whole_files)
        tasks = [self.task(seed) for seed in experiment.seeds]
        self.name = entry.name or (tasks[0].name if len({task.name for task in tasks}) == 1 else Path(entry.task).stem)
        if len({(task.kind, task.metric_names) for task in tasks}) > 1:
            raise FlagpromptError(
                f"{entry.task}: the seeds' tasks differ in kind or metrics, so they can't be averaged"
            )

    def task(self, seed: int) -> Task:
        return self._load_task(self._sources(seed).task)

    @property
    def paths(self) -> list[Path]:
        return [path for seed in self._experiment.seeds for path in self._sources(seed) if isinstance(path, Path)]

    def splits(self, shots: int | None, seed: int) -> Splits:
        """The splits at one seed. None shots stands for the whole training file, and 0 for none of it."""
        experiment, sources = self._experiment, self._sources(seed)
        if shots == 0:
            for path in filter(None, (sources.train, sources.dev)):
                self._read(sources.task, path, "train")  # it must still be readable
            sources = sources._replace(train=None, dev=None)
        whole = self._whole(sources)
        task, train, dev, unlabeled = whole.task, whole.train, whole.dev, whole.unlabeled
        if shots:
            train = sample_shots(task, whole.train, shots, seed)
        if dev is not None:
            dev = _without(dev, train, sources.dev, "trained on")
        elif shots and experiment.dev_from_train:
            dev = sample_shots(task, _apart(whole.train, train), shots, seed)
            if not dev:
                raise FlagpromptError(f"{sources.train} has no rows left for dev_from_train after {shots} shots")
        unlabeled = _without(unlabeled, dev or [], sources.unlabeled, "dev rows")
        unlabeled = sample_rows(unlabeled, experiment.most_unlabeled_rows or len(unlabeled))
        return Splits(task, train, dev, unlabeled, _whole_groups(whole.evaluation, experiment.most_evaluation_rows))

    def _whole_files(self, sources: _Sources) -> Splits:
        evaluation = labelled_rows(self._read(sources.task, sources.evaluation, "evaluation"))

        def rest(path: Path | None, role: str) -> list[Example]:
            return _without(self._read(sources.task, path, role), evaluation, path, "evaluated on") if path else []

        train, dev = rest(sources.train, "train"), rest(sources.dev, "train")
        # Dev rows are taken out of training, unless that leaves none. Then `splits` takes the shots out of dev instead.
        if dev and _apart(train, dev):
            train = _without(train, dev, sources.train, "dev rows")
        task = _without_demonstrations_of(self._load_task(sources.task), [*evaluation, *dev])
        return Splits(task, train, dev or None, rest(sources.unlabeled, "unlabeled"), evaluation)

    def _read_file(self, task: Path | str, path: Path, role: str) -> list[Example]:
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

    def differs_by_seed_untrained(self, reads_unlabeled: bool) -> bool:
        """Whether the seeds have different files, even for a method that reads no labelled rows."""
        sources = map(self._sources, self._experiment.seeds)
        return len({(each.task, each.evaluation, reads_unlabeled and each.unlabeled) for each in sources}) > 1


def _apart(rows: Sequence[Example], held_out: Sequence[Example]) -> list[Example]:
    """The rows that aren't held out, even in other case or spacing, and that share no group with one that is."""
    if not held_out:
        return list(rows)
    inputs = {row.folded_digest() for row in held_out}
    is_held_out = [row.folded_digest() in inputs for row in rows]
    # Each file may number its groups from 1, so a group's name counts only beside a text, such as its question.
    marks = {mark for row in held_out for mark in _group_marks(row)}
    groups = {
        row.group for row, is_held in zip(rows, is_held_out, strict=True) if is_held or marks & _group_marks(row)
    } - {None}
    return [row for row, is_held in zip(rows, is_held_out, strict=True) if not is_held and row.group not in groups]


def _group_marks(row: Example) -> set[tuple[str, int]]:
    if row.group is None:
        return set()
    return {(row.group, Example({name: text}).folded_digest()) for name, text in row.fields.items()}


def _without(rows: Sequence[Example], held_out: Sequence[Example], path: Path | None, use: str) -> list[Example]:
    """`_apart`, with a warning that counts the rows left out. `use` says what the held-out rows are for."""
    kept = _apart(rows, held_out)
    if rows and not kept:
        raise FlagpromptError(f"{path} has only rows that are {use}, and nothing may be learnt or picked on those")
    if len(kept) < len(rows):
        log.warning("%s: left out %s, as they are %s", path, counted(len(rows) - len(kept), "row"), use)
    return kept


def _without_demonstrations_of(task: Task, rows: Sequence[Example]) -> Task:
    """The task, less any of its own demonstrations that are among these held-out rows."""
    if not any(pvp.demonstrations for pvp in task.pvps):
        return task
    inputs = {replace(row, choices=()).folded_digest() for row in rows}
    pvps = []
    for pvp in task.pvps:
        kept = tuple(each for each in pvp.demonstrations if Example(each.fields).folded_digest() not in inputs)
        if lost := len(pvp.demonstrations) - len(kept):
            log.warning("%s: left out %s, as they are held-out rows", task.name, counted(lost, "demonstration"))
        pvps.append(structs.replace(pvp, demonstrations=kept))
    return structs.replace(task, pvps=tuple(pvps))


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
