"""Lays an experiment out as cells, each of them one fit and one evaluation."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, located
from flagprompt.experiments.definition import Experiment, MethodEntry, TaskEntry
from flagprompt.experiments.identities import default_auto_models, hardware_of, method_hash, own_code, weights_of
from flagprompt.experiments.splits import Splits, TaskData
from flagprompt.experiments.uses import Uses, check_all_used, for_auto, uses_of
from flagprompt.methods import Method
from flagprompt.options import DEFAULT_MODEL, AutoOptions, MethodOptions, PromptOptions, TrainingOptions
from flagprompt.parallel.config import Config
from flagprompt.tasks import Task
from flagprompt.training.option_checks import check_data_options
from flagprompt.training.settings import digest
from flagprompt.utils.reporting import log


@dataclass(frozen=True)
class Cell:
    """One fit and one evaluation."""

    names: dict[str, Any]  # its task, model, method, pattern, shots and seed, as the reports have them
    key: str  # changes with anything that could change the result, and is new each time if that can't be known
    model: str | None
    method: str | Method
    splits: Splits
    options: dict[str, Any]
    uses: Uses
    keyed_models: list[str]  # the models that the key covers; a user's method may load others

    def groups(self, **more: Any) -> dict[str, Any]:
        """The options, as `fit` takes them."""
        kinds = {"prompt": PromptOptions, "auto": AutoOptions, "settings": MethodOptions, "options": TrainingOptions}
        return {name: kind.picked(self.options | more) for name, kind in kinds.items()}  # type: ignore[attr-defined]


class Grid:
    """An experiment's cells. Building it reads every file and checks every option, before anything is trained."""

    def __init__(self, experiment: Experiment, folder: Path, own_methods: Mapping[str, Method]) -> None:
        self._experiment, self._folder, self._own_methods = experiment, folder, own_methods
        self._weights_of, self._code_of = cache(weights_of), cache(self._method_code)
        self.inputs: list[Path] = []
        self.cells: list[Cell] = []
        for entry in experiment.tasks:
            data = TaskData(experiment, entry, folder)
            self.inputs += data.paths
            cells = list(self._cells(entry, data))
            with located(data.name):
                check_all_used(entry, (cell.uses for cell in cells))
            self.cells += cells
        check_all_used(experiment, (cell.uses for cell in self.cells))
        if len({tuple(cell.names.values()) for cell in self.cells}) < len(self.cells):
            raise FlagpromptError(
                "two cells are alike; list each value once, and give a repeated task a name of its own"
            )

    def _cells(self, entry: TaskEntry, data: TaskData) -> Iterator[Cell]:
        splits_for = cache(data.splits)
        models: list[str | None] = [*self._experiment.models] or [None]
        for model, method in product(models, self._experiment.methods_of(entry)):
            with located(f"{data.name}, {method.name}"):
                task, cells = data.task(self._experiment.seeds[0]), []
                uses = uses_of(self._experiment, entry, task, method, method.method in self._own_methods)
                if method.method == "auto" and "auto" not in self._own_methods:
                    uses = for_auto(uses, task, model and self._model_path(model))
                for shots, seed in self._samples(entry, data, uses):
                    splits = splits_for(shots, seed)
                    splits = splits if uses.unlabeled else replace(splits, unlabeled=[])
                    for place, patterns in enumerate(self._patterns(splits.task, entry, uses)):
                        options = self._with_paths(uses.options) | {"pattern": patterns, "seed": seed}
                        cells.append((place, self._cell(data.name, model, method, uses, options, shots, splits)))
            yield from (cell for _, cell in sorted(cells, key=lambda pair: pair[0]))

    def _samples(self, entry: TaskEntry, data: TaskData, uses: Uses) -> list[tuple[int | None, int]]:
        """The (shots, seed) pairs to run. None shots stands for the whole file, and 0 for no rows."""
        seeds = self._experiment.seeds
        if not uses.train:
            return [(0, seed) for seed in (seeds if data.differs_by_seed_untrained(uses.unlabeled) else seeds[:1])]
        shots: list[int | None] = [*self._experiment.shots_of(entry)]
        return list(product(shots or [None], seeds))

    def _patterns(self, task: Task, entry: TaskEntry, uses: Uses) -> list[tuple[int, ...]]:
        listed = entry.patterns or self._experiment.patterns or []
        indices = tuple(range(len(task.pvps)) if listed == "all" else listed)
        for index in indices:
            task.pvp(index)
        if uses.patterns == "one":
            return [(index,) for index in indices or [0]]
        return [indices if uses.patterns == "together" else ()]

    def _with_paths(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options, with their paths started from the experiment file's folder."""
        found: dict[str, Any] = {}
        if isinstance(config := options.get("deepspeed_config"), str):
            found["deepspeed_config"] = self._folder / config
            self.inputs.append(self._folder / config)
        if encoders := AutoOptions.picked(options).embedding_model:
            found["embedding_model"] = tuple(map(self._model_path, encoders))
        return options | found

    def _model_path(self, name: str) -> str:
        return str(self._folder / name) if (self._folder / name).is_dir() else name

    def _cell(
        self,
        task_name: str,
        model_name: str | None,
        entry: MethodEntry,
        uses: Uses,
        options: dict[str, Any],
        shots: int | None,
        splits: Splits,
    ) -> Cell:
        method = self._own_methods.get(entry.method, entry.method)
        model = model_name and self._model_path(model_name)
        names = {
            "task": task_name,
            "model": model_name or ("its own" if method == "auto" else DEFAULT_MODEL),
            "method": entry.name,
            "pattern": "+".join(map(str, options["pattern"])) or None,
            "shots": shots,
            "seed": options["seed"],
        }
        named = [model or DEFAULT_MODEL] if model or method != "auto" else []
        named += options.get("embedding_model") or []
        key = self._key(entry.method, named, options, splits)
        cell = Cell(names, key, model, method, splits, options, uses, named or default_auto_models())
        groups = cell.groups()  # raises if an option is out of range
        if isinstance(method, str):
            check_data_options(groups["options"], splits.task, splits.dev is not None)
        return cell

    def _key(self, method: str, models: list[str], options: dict[str, Any], splits: Splits) -> str:
        """A cache key: the hash of all that decides a cell's result, or a random one if some of that can't be known."""
        training = TrainingOptions.picked(options)
        config = Config.load(training.deepspeed_config).values
        needed = [self._code_of(method), hardware_of(training), *map(self._weights_of, models)]
        if None in needed:
            return secrets.token_hex(8)
        # If one of auto's default models can't be found, the cell can't have used it, so None is a valid value here.
        optional = [] if models else [*map(self._weights_of, default_auto_models())]
        rows = [
            [(dict(row.fields), row.label, row.choices, row.group) for row in each or []]
            for each in (splits.train, splits.dev, splits.unlabeled, splits.evaluation)
        ]
        # An encoder's name decides its prefix.
        names = [Path(name).name for name in models] if method == "auto" else []
        settled = sorted((options | {"deepspeed_config": config, "embedding_model": names}).items())
        return digest([own_code(), needed, optional, splits.task, settled, rows])

    def _method_code(self, name: str) -> str | None:
        code = method_hash(self._own_methods[name]) if name in self._own_methods else name
        if code is None:
            log.info("the method %s holds something that can't be compared, so its cells run every time", name)
        return code
