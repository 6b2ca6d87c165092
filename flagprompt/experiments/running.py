"""Runs an experiment's cells, one after the other. Each result is stored as it comes, so a rerun goes on from there."""

import json
import re
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.experiments.definition import load_experiment
from flagprompt.experiments.grid import Cell, lay_out
from flagprompt.experiments.plots import draw_plots
from flagprompt.experiments.reports import Result, write_reports
from flagprompt.methods import Method, fit
from flagprompt.methods.catalog import METHODS
from flagprompt.options import ScoringOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.runs.manifest import MANIFEST
from flagprompt.predictors.runs.save import locked
from flagprompt.utils.launch import current_launch
from flagprompt.utils.memory import release
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import atomic, discard, sweep


def run_experiment(
    source: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    methods: Mapping[str, Method] | None = None,
    dry_run: bool = False,
    keep_weights: bool = False,
) -> list[Result]:
    """`source` is an experiment file, or what one would hold. It may name `methods` of your own."""
    experiment, folder = load_experiment(source)
    cells, out = lay_out(experiment, folder, methods or {}), Path(out)

    def known() -> list[Result]:
        return [_stored(cell, out, keep_weights) or _described(cell, status="to run") for cell in cells]

    if dry_run:
        return known()
    ranks = Ranks.join(ScoringOptions.picked(experiment.options))
    with ranks.main_holds(lambda: locked(out)):
        for name in ("cells", "runs"):
            ranks.on_main(partial(sweep, out / name))
        results = ranks.on_main(known)
        try:
            for number, cell in enumerate(cells):
                if results[number]["status"] != "done":
                    log.info("cell %d of %d: %s", number + 1, len(cells), _title(cell))
                    results[number] = _run(cell, out, ranks, keep_weights, experiment.tensorboard)
        finally:  # so that no report from before is left standing
            if ranks.is_main:
                write_reports(results, out)
                draw_plots(results, out)
    return results


def _run(cell: Cell, out: Path, ranks: Ranks, keep_weights: bool, tensorboard: bool) -> Result:
    run, splits, start = out / "runs" / cell.key, cell.splits, time.perf_counter()
    takes = METHODS[cell.method].options if isinstance(cell.method, str) else {"resume", "tensorboard"}
    more: dict[str, Any] = {}
    if keep_weights or current_launch() is not None:
        more = {"save_dir": run, "resume": "resume" in takes}
    if tensorboard and "tensorboard" in takes:
        more["tensorboard"] = out / "tensorboard" / re.sub(r"[^\w.+-]+", "-", f"{_title(cell)} {cell.key[:6]}")
    try:
        given: dict[str, Any] = cell.groups(**more) | {"dev": splits.dev, "unlabeled": splits.unlabeled}
        predictor = fit(cell.task, splits.train, method=cell.method, model=cell.model, **given)
        labelled = [row for row in splits.train if row.label is not None]
        result = _described(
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
        return _described(cell, status="failed", error=cause)
    else:
        del predictor
        ranks.on_main(lambda: _store(cell, result, out, keep_weights))
        return result
    finally:
        release()


def _store(cell: Cell, result: Result, out: Path, keep_weights: bool) -> None:
    with atomic(out / "cells" / f"{cell.key}.json") as path:
        path.write_text(json.dumps(result), encoding="utf-8")
    if not keep_weights:
        discard(out / "runs" / cell.key)


def _stored(cell: Cell, out: Path, needs_weights: bool) -> Result | None:
    file = out / "cells" / f"{cell.key}.json"
    if not file.exists() or (needs_weights and not (out / "runs" / cell.key / MANIFEST).exists()):
        return None
    return json.loads(file.read_bytes()) | cell.names


def _described(cell: Cell, **outcome: Any) -> Result:
    sizes = {"training_rows": len(cell.splits.train), "evaluation_rows": len(cell.splits.evaluation)}
    empty: Result = {"metrics": {}, "training_metrics": {}, "seconds": None, "error": None}
    return cell.names | sizes | empty | {"majority": cell.majority, "key": cell.key} | outcome


def _title(cell: Cell) -> str:
    names = cell.names
    numbered = [f"{name} {names[name]}" for name in ("pattern", "shots", "seed") if names[name] is not None]
    return ", ".join([names["task"], names["model"], names["method"], *numbered])
