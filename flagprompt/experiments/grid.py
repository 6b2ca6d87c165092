"""Lays an experiment out as cells, each of them one fit and one evaluation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, located
from flagprompt.experiments.definition import Experiment, MethodEntry, TaskEntry
from flagprompt.experiments.identities import code_of, own_code, weights_of
from flagprompt.experiments.splits import Splits, TaskData
from flagprompt.methods import Method
from flagprompt.methods.catalog import METHODS, check_options, traits_of
from flagprompt.options import DEFAULT_MODEL, AutoOptions, FileOptions, MethodOptions, PromptOptions, TrainingOptions
from flagprompt.tasks import Task
from flagprompt.training.settings import digest, rows_digest


@dataclass(frozen=True)
class Cell:
    names: dict[str, Any]  # its task, model, method, pattern, shots and seed, as the reports have them
    key: str  # changes with anything that could change the result
    task: Task
    model: str | None
    method: str | Method
    splits: Splits
    options: dict[str, Any]
    majority: dict[str, float]

    def groups(self, **more: Any) -> dict[str, Any]:
        """The options, as `fit` takes them."""
        kinds = {"prompt": PromptOptions, "auto": AutoOptions, "settings": MethodOptions, "options": TrainingOptions}
        return {name: kind.picked(self.options | more) for name, kind in kinds.items()}  # type: ignore[attr-defined]


def lay_out(experiment: Experiment, folder: Path, own_methods: Mapping[str, Method]) -> list[Cell]:
    """Every file is read and every option checked here, before anything is trained."""
    grid = _Grid(experiment, folder, own_methods)
    cells = [cell for entry in experiment.tasks for cell in grid.cells(entry)]
    if len({tuple(cell.names.values()) for cell in cells}) < len(cells):
        raise FlagpromptError("two cells are alike; list each value once, and give a repeated task a name of its own")
    return cells


class _Grid:
    def __init__(self, experiment: Experiment, folder: Path, own_methods: Mapping[str, Method]) -> None:
        self._experiment, self._folder, self._own_methods = experiment, folder, own_methods
        self._weights_of = cache(weights_of)

    def cells(self, entry: TaskEntry) -> Iterator[Cell]:
        data = TaskData(self._experiment, entry, self._folder)
        splits_for = cache(data.splits)
        models: list[str | None] = [*self._experiment.models] or [None]
        for model, method in product(models, self._experiment.method_entries):
            if entry.methods is None or method.name in entry.methods:
                with located(f"{data.name}, {method.name}"):
                    options = self._options(data.task, entry, method)
                    for patterns, (shots, seed) in product(
                        self._patterns(data.task, entry, method), self._samples(entry, method, options)
                    ):
                        splits = self._needed(splits_for(shots or None, seed), method, options, shots)
                        yield self._cell(
                            data, model, method, options | {"pattern": patterns, "seed": seed}, shots, splits
                        )

    def _options(self, task: Task, entry: TaskEntry, method: MethodEntry) -> dict[str, Any]:
        """A method takes what it can use of the shared options, and all of its own."""
        shared = {
            name: value
            for name, value in (self._experiment.options | entry.options).items()
            if name not in FileOptions.names()
        }
        if method.method in self._own_methods:
            return shared | method.options
        check_options(method.method, task, method.options)
        return {
            name: value for name, value in shared.items() if name in METHODS[method.method].options
        } | method.options

    def _patterns(self, task: Task, entry: TaskEntry, method: MethodEntry) -> list[tuple[int, ...]]:
        listed = entry.patterns or self._experiment.patterns or []
        indices = tuple(range(len(task.pvps)) if listed == "all" else listed)
        for index in indices:
            task.pvp(index)
        way = "one" if method.method in self._own_methods else traits_of(method.method).patterns
        if way == "one":
            return [(index,) for index in indices or [0]]
        return [indices if way == "together" else ()]

    def _samples(self, entry: TaskEntry, method: MethodEntry, options: dict[str, Any]) -> list[tuple[int | None, int]]:
        """Shots and seeds. No shots stands for the whole file, and 0 for no rows."""
        if method.method == "zero-shot" and not options.get("demonstrations"):
            return [(0, self._experiment.seeds[0])]
        if entry.train is None:
            raise FlagpromptError("this method needs the task's train file")
        shots: list[int | None] = [*(self._experiment.shots if entry.shots is None else entry.shots)]
        return list(product(shots or [None], self._experiment.seeds))

    def _needed(self, splits: Splits, method: MethodEntry, options: dict[str, Any], shots: int | None) -> Splits:
        use = "may learn" if method.method in self._own_methods else traits_of(method.method).unlabeled
        reads_unlabeled = options.get("calibrate") or use in ("may learn", "needs")
        if use == "needs" and not splits.unlabeled:
            raise FlagpromptError("this method needs the task's unlabeled file")
        train, dev = ([], None) if shots == 0 else (splits.train, splits.dev)
        return Splits(train, dev, splits.unlabeled if reads_unlabeled else [], splits.evaluation)

    def _cell(
        self,
        data: TaskData,
        name: str | None,
        entry: MethodEntry,
        options: dict[str, Any],
        shots: int | None,
        splits: Splits,
    ) -> Cell:
        model = str(self._folder / name) if name and (self._folder / name).is_dir() else name
        method = self._own_methods.get(entry.method, entry.method)
        models = [model or DEFAULT_MODEL] if model or method != "auto" else []
        encoders = AutoOptions.picked(options).embedding_model
        config = options.get("deepspeed_config")
        if isinstance(config, str):
            options = options | {"deepspeed_config": self._folder / config}
            config = (self._folder / config).read_text(encoding="utf-8")
        key = digest(
            [
                own_code(),
                method if isinstance(method, str) else code_of(method),
                [self._weights_of(each) or each for each in (*models, *encoders)],
                data.task,
                sorted((options | {"deepspeed_config": config}).items()),
                [rows_digest(rows or []) for rows in vars(splits).values()],
            ]
        )
        names = {
            "task": data.name,
            "model": name or ("its own" if method == "auto" else DEFAULT_MODEL),
            "method": entry.name,
            "pattern": "+".join(map(str, options["pattern"])) or None,
            "shots": shots,
            "seed": options["seed"],
        }
        cell = Cell(names, key, data.task, model, method, splits, options, data.majority(splits.evaluation))
        cell.groups()  # raises if an option is out of range
        return cell
