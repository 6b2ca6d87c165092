"""Runs an experiment's cells, or a shard of them. Each result is stored as it comes, so a rerun goes on from there."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, listing
from flagprompt.experiments.cells import Result
from flagprompt.experiments.definition import load_experiment
from flagprompt.experiments.fitting import CellRunner
from flagprompt.experiments.folder import ExperimentFolder
from flagprompt.experiments.grid import Grid
from flagprompt.experiments.ledger import Ledger
from flagprompt.methods import Method
from flagprompt.options import ScoringOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.training.stopping import Stopped
from flagprompt.utils.launch import joining
from flagprompt.utils.memory import release
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import locked


@joining()
def run_experiment(
    source: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    methods: Mapping[str, Method] | None = None,
    shard: tuple[int, int] | None = None,
    dry_run: bool = False,
    keep_weights: bool = False,
    overwrite: bool = False,
) -> list[Result]:
    """Fit and evaluate each cell of a grid, unless `out` already holds its result.

    Args:
        source: An experiment file, or a mapping of what one would hold. In a mapping, a task may be a `Task`.
        out: The folder for the results and the reports.
        methods: Functions of your own, from a `Job` to a predictor, by the names that the experiment gives them. A
            function's other parameters are set by the `options` and `candidates` of its entry in the experiment.
        shard: `(I, N)` runs only every Nth cell, from the Ith on, where I is from 1 to N. Shards may run at the same
            time. The reports in `out` cover them all.
        dry_run: Check everything, and only list the cells.
        keep_weights: Keep each cell's run folder. A finished cell that has none runs again.
        overwrite: Replace files in `out` that have a report's name, but that this experiment didn't write.

    Returns:
        For each cell, or each of this shard's, its names, `status`, `metrics` and the rest of its entry in
        results.json.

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
    share = _share_of(shard)
    experiment, base = load_experiment(source, methods)
    grid = Grid(experiment, base, methods or {})
    if shard is not None and grid.unknown_methods:
        raise FlagpromptError(
            f"the method {listing(grid.unknown_methods)} holds something that can't be compared, so one shard can't "
            "tell whether another's results are of the same code; run it with no shards"
        )
    inputs = {*grid.inputs, *([] if isinstance(source, Mapping) else [Path(source)])}
    folder = ExperimentFolder(Path(out), overwrite, list(inputs))
    ledger = Ledger(grid.cells, share, folder, keep_weights)
    if dry_run:
        return ledger.read()
    ranks = Ranks.join(ScoringOptions.picked(experiment.options))
    if len(set(map(str, ranks.gather(shard)))) > 1:
        raise FlagpromptError("the ranks of one job were given different shards; start each shard as a job of its own")
    results = ranks.on_main(ledger.read)
    with ranks.main_holds(lambda: locked(folder.path) if shard is None else nullcontext()):
        ranks.on_main(ledger.open)
        try:
            for place, (number, cell) in enumerate(list(enumerate(grid.cells))[share]):
                if results[place]["status"] == "done":
                    continue
                key = results[place]["key"]
                # Another shard may hold the same cell under another name, or a requeued job's earlier self may.
                with ranks.main_holds(partial(folder.lock, key)):
                    results[place] = ranks.on_main(partial(ledger.stored, cell))
                    if results[place]["status"] != "done":
                        log.info("cell %d of %d: %s", number + 1, len(grid.cells), cell.title)
                        runner = CellRunner(cell, key, folder, ranks, keep_weights, experiment.tensorboard)
                        results[place] = runner.run()
                ranks.on_main(partial(ledger.enter, number, results[place]))
        except Stopped:
            log.info("the experiment is stopped; the same command goes on with it, and needs no --resume")
            raise
        finally:
            release()
            if ranks.is_main:
                ledger.write_reports(with_plots=True)
    return results


def _share_of(shard: tuple[int, int] | None) -> slice:
    match shard:
        case None:
            return slice(None)
        case (int(index), int(count)) if 1 <= index <= count:
            return slice(index - 1, None, count)
    raise FlagpromptError(f"a shard is two whole numbers I and N, with I from 1 to N; got {shard!r}")
