"""Lays an experiment out as cells."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from flagprompt.errors import FlagpromptError, located
from flagprompt.experiments.cells import Candidate, Cell, Fit
from flagprompt.experiments.definition import Experiment, MethodEntry, Selection
from flagprompt.experiments.identities import (
    Key,
    default_auto_models,
    hardware_of,
    method_hash,
    own_code,
    rows_hash,
    weights_of,
)
from flagprompt.experiments.resampling import Holdout, cross_validation, multi_splits
from flagprompt.experiments.splits import Splits, TaskData
from flagprompt.experiments.uses import ABOUT_DEV, Uses, Variant, check_all_used
from flagprompt.methods import Method
from flagprompt.options import DEFAULT_MODEL, AutoOptions, TrainingOptions
from flagprompt.parallel.config import Config
from flagprompt.tasks import Example, Task
from flagprompt.training.option_checks import check_data_options
from flagprompt.utils.hub import pinned
from flagprompt.utils.reporting import log

_NOT_IN_A_KEY = {"log_interval", "save_interval", "keep_checkpoints", "rank_timeout", "report_to"}


class _Setup(NamedTuple):
    """A variant of a method, ready to be given rows."""

    variant: Variant
    method: str | Method  # a user's function has its own options bound
    code: str | None  # its name or its hash
    model: str | None


class Grid:
    """An experiment's cells. Building it reads every file and checks every option, before anything is trained."""

    def __init__(self, experiment: Experiment, folder: Path, own_methods: Mapping[str, Method]) -> None:
        self._experiment, self._folder, self._own_methods = experiment, folder, own_methods
        self._weights_of = cache(weights_of)
        self._row_hashes: dict[int, tuple[Any, str]] = {}  # by the list's id, so each is kept with its list
        self.inputs: list[Path] = []
        self.cells: list[Cell] = []
        self.unknown_methods: list[str] = []  # a user's methods that can't be compared from one call to the next
        all_uses: list[Uses] = []
        models: list[str | None] = [*experiment.models] or [None]
        for entry in experiment.tasks:
            data, uses = TaskData(experiment, entry, folder), []
            self.inputs += data.paths
            for model, method in product(models, experiment.methods_of(entry)):
                with located(f"{data.name}, {method.name}"):
                    task, path = data.task(experiment.seeds[0]), model and self._model_path(model)
                    uses.append(Uses(experiment, entry, task, path, method, own_methods.get(method.method)))
                    self.cells += self._cells(data, model, method, uses[-1])
            with located(data.name):
                check_all_used(entry, uses)
            all_uses += uses
        check_all_used(experiment, all_uses)
        if len({tuple(cell.names.values()) for cell in self.cells}) < len(self.cells):
            raise FlagpromptError(
                "two cells are alike; list each value once, and give a repeated task a name of its own"
            )

    def _cells(self, data: TaskData, model: str | None, entry: MethodEntry, uses: Uses) -> list[Cell]:
        path = model and self._model_path(model)
        setups = [self._setup(entry, variant, path) for variant in uses.variants]
        if any(setup.code is None for setup in setups) and entry.method not in self.unknown_methods:
            log.info("the method %s holds something that can't be compared, so its cells run every time", entry.name)
            self.unknown_methods.append(entry.method)
        shown = model or ("its own" if setups[0].method == "auto" else DEFAULT_MODEL)
        cells = []
        for shots, seed in self._samples(data, uses):
            splits = data.splits(shots, seed, shots == 0 and uses.selection.by == "dev")
            selection = _selection_at(shots, splits, uses)
            holdouts = _holdouts(splits, selection, seed)
            for place, patterns in enumerate(_patterns(splits.task, uses)):
                candidates = [
                    self._candidate(setup, pattern, seed, splits, holdouts, selection, uses.picks_pattern)
                    for pattern, setup in product(patterns, setups)
                ]
                pattern = "picked" if uses.picks_pattern else "+".join(map(str, patterns[0])) or None
                names = {"task": data.name, "model": shown, "method": entry.name}
                numbers = {"pattern": pattern, "shots": shots, "seed": seed}
                key = self._cell_key(candidates, selection, splits)
                cells.append((place, Cell(names | numbers, key, path, uses.traits, splits, selection, candidates)))
        return [cell for _, cell in sorted(cells, key=lambda pair: pair[0])]

    def _samples(self, data: TaskData, uses: Uses) -> Iterator[tuple[int | None, int]]:
        """The (shots, seed) pairs to run. None shots stands for the whole file, and 0 for no rows."""
        seeds = self._experiment.seeds
        is_fixed = uses.shots == [0] and not uses.traits.trains_weights
        if is_fixed and not data.differs_by_seed_untrained("dev" in uses.takes, "unlabeled" in uses.takes):
            seeds = seeds[:1]
        return product(uses.shots, seeds)

    def _setup(self, entry: MethodEntry, variant: Variant, model: str | None) -> _Setup:
        variant = variant._replace(options=self._with_paths(variant.options))
        if (function := self._own_methods.get(entry.method)) is None:
            return _Setup(variant, entry.method, entry.method, model)
        function = partial(function, **variant.arguments) if variant.arguments else function
        return _Setup(variant, function, method_hash(function), model)

    def _with_paths(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options, with their paths started from the experiment file's folder."""
        found: dict[str, Any] = {}
        if isinstance(config := options.get("deepspeed_config"), str | PathLike):
            found["deepspeed_config"] = self._folder / config
            self.inputs.append(self._folder / config)
        if encoders := AutoOptions.picked(options).embedding_model:
            found["embedding_model"] = tuple(map(self._model_path, encoders))
        return options | found

    def _model_path(self, name: str) -> str:
        return str(self._folder / name if (self._folder / name).is_dir() else name)

    def _candidate(
        self,
        setup: _Setup,
        pattern: tuple[int, ...],
        seed: int,
        splits: Splits,
        holdouts: list[Holdout],
        selection: Selection,
        picks_pattern: bool,
    ) -> Candidate:
        options = setup.variant.options | {"pattern": pattern, "seed": seed}
        values = ({"pattern": pattern[0]} if picks_pattern else {}) | setup.variant.values
        trials = [self._fit(setup, options, *holdout) for holdout in holdouts]
        refit = self._fit(setup, options, splits, []) if selection.by in (None, "cross-validation") else None
        return Candidate({name: _as_json(value) for name, value in values.items()}, trials, refit)

    def _fit(self, setup: _Setup, options: dict[str, Any], splits: Splits, held_out: list[Example]) -> Fit:
        method = setup.method
        splits = splits if setup.variant.unlabeled else replace(splits, unlabeled=[])
        if not splits.train and splits.dev is None:  # the cell with 0 shots, of a method whose others have dev rows
            options = {name: value for name, value in options.items() if name not in ABOUT_DEV}
        if method == "zero-shot" and not options.get("demonstrations"):
            options = options | {"seed": None}  # the seed has chosen the rows, and zero-shot would refuse it
        named = pinned(setup.model, options.get("revision"))
        models = [str(named or DEFAULT_MODEL)] if named or method != "auto" else []
        models += options.get("embedding_model") or []
        training = TrainingOptions.picked(options)
        hardware, needed = hardware_of(training), [setup.code, *map(self._weights_of, models)]
        # If one of auto's default models can't be found, the fit can't have used it, so None is a valid value here.
        optional = [] if models else [*map(self._weights_of, default_auto_models())]
        # An encoder's name decides its prefix.
        names = [Path(name).name for name in models] if method == "auto" else []
        settled = options | {
            "deepspeed_config": Config.load(training.deepspeed_config).values,
            "embedding_model": names,
        }
        deciding = sorted((name, value) for name, value in settled.items() if name not in _NOT_IN_A_KEY)
        rows = [*map(self._rows_hash, (splits.train, splits.dev, splits.unlabeled, held_out))]
        work = [own_code(), needed, optional, splits.task, deciding, rows]
        key = Key.of(work, hardware, is_certain=None not in (hardware, *needed))
        fit = Fit(key, method, options, splits, held_out, hardware, models or default_auto_models())
        fit.groups()  # raises if an option is out of range
        if isinstance(method, str):
            check_data_options(training, splits.task, splits.dev is not None)
        return fit

    def _cell_key(self, candidates: list[Candidate], selection: Selection, splits: Splits) -> Key:
        keys = [fit.key for each in candidates for fit in (*each.trials, *each.finals)]
        picking = [selection.by, selection.by and selection.metric, [list(each.values) for each in candidates]]
        work = [[key.work for key in keys], picking, self._rows_hash(splits.evaluation)]
        return Key.of(work, [key.machine for key in keys])

    def _rows_hash(self, rows: list[Example] | None) -> str:
        if id(rows) not in self._row_hashes:
            self._row_hashes[id(rows)] = rows, rows_hash(rows)
        return self._row_hashes[id(rows)][1]


def _patterns(task: Task, uses: Uses) -> list[list[tuple[int, ...]]]:
    """For each cell, the values of the option `pattern` that it picks among."""
    if uses.traits.patterns == "none":
        return [[()]]
    indices = tuple(range(len(task.pvps)) if uses.patterns == "all" else uses.patterns or [])
    for index in indices:
        task.pvp(index)
    if uses.traits.patterns == "together":
        return [[indices]]
    singles: list[tuple[int, ...]] = [(index,) for index in indices or [0]]
    return [singles] if uses.picks_pattern else [[single] for single in singles]


def _selection_at(shots: int | None, splits: Splits, uses: Uses) -> Selection:
    """How a cell with this many shots picks. With none, it has no training rows to split."""
    if shots != 0 or splits.dev is not None:
        return uses.selection
    if uses.picks_pattern or uses.variants[0].values:
        raise FlagpromptError("a cell with 0 shots can pick among candidates only on a dev file")
    return Selection()


def _holdouts(splits: Splits, selection: Selection, seed: int) -> list[Holdout]:
    if selection.by is None:
        return []
    assert selection.splits and selection.train_share
    if selection.by == "cross-validation":
        return cross_validation(splits, selection.splits, seed)
    if selection.by == "multi-splits":
        return multi_splits(splits, selection.splits, selection.train_share, seed)
    return [(splits, splits.dev or [])]


def _as_json(value: Any) -> Any:
    """The value as a report can hold it. A function or a class is known by its name, and another object by its text."""

    def named(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else getattr(other, "__name__", None) or str(other)

    return json.loads(json.dumps(value, default=named, skipkeys=True))
