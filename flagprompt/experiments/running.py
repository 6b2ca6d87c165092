"""Runs an experiment's cells, one after the other. Each result is stored as it comes, so a rerun goes on from there."""

import re
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.experiments.definition import load_experiment
from flagprompt.experiments.folder import ExperimentFolder
from flagprompt.experiments.grid import Cell, Grid
from flagprompt.experiments.identities import weights_of
from flagprompt.experiments.plots import plots
from flagprompt.experiments.reports import Result, tables
from flagprompt.methods import Method, fit
from flagprompt.options import ScoringOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.runs.manifest import MANIFEST
from flagprompt.utils.launch import current_launch, joining
from flagprompt.utils.memory import release
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import discard, locked

_CHECKPOINT_OPTIONS = {"save_interval", "keep_checkpoints"}


@joining()
def run_experiment(
    source: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    methods: Mapping[str, Method] | None = None,
    dry_run: bool = False,
    keep_weights: bool = False,
    overwrite: bool = False,
) -> list[Result]:
    """Fit and evaluate each cell of a grid, unless `out` already holds its result.

    Args:
        source: An experiment file, or a mapping of what one would hold.
        out: The folder for the results and the reports.
        methods: Functions of your own, from a `Job` to a predictor, by the names that the experiment gives them.
        dry_run: Check everything, and only list the cells.
        keep_weights: Keep each cell's run folder. A finished cell that has none runs again.
        overwrite: Replace files in `out` that have a report's name, but that this experiment didn't write.

    Returns:
        For each cell, its names, `status`, `metrics` and `error`, as in results.json.

    Raises:
        FlagpromptError: A file or a setting is at fault, or something in `out` would be lost. A failed cell raises
            nothing.

    Examples:
        >>> from flagprompt import run_experiment
        >>> files = {"train": "examples/tickets/train.csv", "evaluation": "examples/tickets/test.csv"}
        >>> tasks = [{"task": "examples/tickets/task.toml", **files}]
        >>> results = run_experiment({"tasks": tasks, "methods": ["auto"], "shots": [2, 4]}, "results")
        >>> [(result["shots"], result["status"]) for result in results]
        [(2, 'done'), (4, 'done')]
    """
    experiment, base = load_experiment(source)
    grid = Grid(experiment, base, methods or {})
    inputs = {*grid.inputs, *([] if isinstance(source, Mapping) else [Path(source)])}
    folder = ExperimentFolder(Path(out), overwrite, list(inputs))

    def stored_results() -> list[Result]:
        results = _stored_results(grid.cells, folder, keep_weights)
        folder.check(results)
        return results

    if dry_run:
        return stored_results()
    ranks = Ranks.join(ScoringOptions.picked(experiment.options))
    results = ranks.on_main(stored_results)
    with ranks.main_holds(lambda: locked(folder.path)):
        ranks.on_main(folder.open)
        try:
            for number, cell in enumerate(grid.cells):
                if results[number]["status"] != "done":
                    log.info("cell %d of %d: %s", number + 1, len(results), _title(cell))
                    agreed = replace(cell, key=results[number]["key"])  # the ranks' own keys may differ
                    results[number] = _run(agreed, folder, ranks, keep_weights, experiment.tensorboard)
        finally:  # so that no report from before is left standing
            if ranks.is_main:
                folder.write_reports(tables(results) | plots(results))
    return results


def _stored_results(cells: list[Cell], folder: ExperimentFolder, needs_weights: bool) -> list[Result]:
    """Each cell's stored result, or a note that it is still to run."""
    weights_now, results = cache(weights_of), []
    for cell in cells:
        stored = folder.stored(cell.key) or {}
        others = stored.pop("other_models", {})
        is_valid = (
            stored.get("key") == cell.key
            and all(weights is not None and weights == weights_now(name) for name, weights in others.items())
            and (not needs_weights or (folder.run(cell.key) / MANIFEST).exists())
        )
        results.append(stored | cell.names if is_valid else _result(cell, status="to run"))
    return results


def _run(cell: Cell, folder: ExperimentFolder, ranks: Ranks, keep_weights: bool, tensorboard: bool) -> Result:
    """Fit and evaluate one cell, and store its result. A failure is returned as a result, and is not stored."""
    run, splits, start = folder.run(cell.key), cell.splits, time.perf_counter()
    keep_weights = keep_weights or ranks.on_main((run / MANIFEST).exists)  # as an earlier call was told to
    more: dict[str, Any] = {}
    if keep_weights or current_launch() is not None or cell.options.keys() & _CHECKPOINT_OPTIONS:
        more = {"save_dir": run, "resume": "resume" in cell.uses.takes, "overwrite": True}
    if tensorboard and "tensorboard" in cell.uses.takes:
        more["tensorboard"] = folder.path / "tensorboard" / re.sub(r"[^\w.+-]+", "-", f"{_title(cell)} {cell.key[:6]}")
    if cell.method == "zero-shot" and not cell.uses.train:
        more["seed"] = None  # the seed has chosen the files, and zero-shot would refuse it
    try:
        given: dict[str, Any] = cell.groups(**more) | {"dev": splits.dev, "unlabeled": splits.unlabeled}
        predictor = fit(splits.task, splits.train, method=cell.method, model=cell.model, **given)
        others = {part.model.source.name for part in predictor.parts}.difference(cell.keyed_models)
        labelled = [row for row in splits.train if row.label is not None]
        result = _result(
            cell,
            status="done",
            metrics=predictor.evaluate(splits.evaluation).metrics,
            training_metrics=predictor.evaluate(labelled).metrics if labelled else {},
            seconds=round(time.perf_counter() - start, 1),
        )
    except Exception as error:  # one cell's fault, even in a user's own method, must not cost the others
        if current_launch() is not None and not isinstance(error, FlagpromptError):
            raise  # the other ranks may be waiting in mid-pass
        cause = str(error) if isinstance(error, FlagpromptError) else f"{type(error).__name__}: {first_line(error)}"
        log.warning("%s failed: %s", _title(cell), cause)
        return _result(cell, status="failed", error=cause)
    else:
        del predictor
        ranks.on_main(lambda: _store(result, others, folder, keep_weights))
        return result
    finally:
        release()


def _store(result: Result, other_models: set[str], folder: ExperimentFolder, keep_weights: bool) -> None:
    folder.store(result["key"], result | {"other_models": {name: weights_of(name) for name in other_models}})
    if not keep_weights:
        discard(folder.run(result["key"]))


def _result(cell: Cell, **outcome: Any) -> Result:
    """A cell's row of the reports, with the `outcome` so far."""
    sizes = {"training_rows": len(cell.splits.train), "evaluation_rows": len(cell.splits.evaluation)}
    empty: Result = {"metrics": {}, "training_metrics": {}, "seconds": None, "error": None}
    return cell.names | sizes | empty | {"majority": cell.splits.majority, "key": cell.key} | outcome


def _title(cell: Cell) -> str:
    names = cell.names
    numbered = [f"{name} {names[name]}" for name in ("pattern", "shots", "seed") if names[name] is not None]
    return ", ".join([names["task"], names["model"], names["method"], *numbered])
