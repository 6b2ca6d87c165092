"""The methods beside their papers' results. Each case runs grids from the folder experiments/."""

import os
import sys
import tomllib
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.context import Context
from flagprompt import run_experiment
from flagprompt.experiments.reports import markdown

GRIDS = Path(__file__).with_name("experiments")


def lm_bff(context: Context) -> None:
    _run_grids(context, "sst2", "trec", "rte")


def choice_tasks(context: Context) -> None:
    _run_grids(context, "copa", "wsc")


def superglue(context: Context) -> None:
    _run_grids(context, "superglue-cut", "superglue-cut-passages", "superglue")


def pet(context: Context) -> None:
    _run_grids(context, "pet-200", "pet", "pet-no-labels")


def _run_grids(context: Context, *names: str) -> None:
    for name in context.selected(names):
        grid = tomllib.loads((GRIDS / f"{name}.toml").read_text("utf-8"))
        if context.smoke:
            _shrink(context, grid)
        with patch.dict(os.environ, DATA=str(context.data)):
            results = run_experiment(grid, (context.out or context.scratch) / name, dry_run=context.dry_run)
        if not context.dry_run:
            print(markdown(results))
        for cell in results:
            title = ", ".join(f"{key} {cell[key]}" for key in ("pattern", "seed") if cell[key] is not None)
            shown = cell["error"] or cell["status"]
            if cell["metrics"]:
                shown = f"{_percentages(cell['metrics'])}; on its own rows {_percentages(cell['training_metrics'])}"
            context.report(f"{name}: {cell['task']}, {cell['method']}, {title}", shown)
        if any(cell["status"] == "failed" for cell in results):
            sys.exit(f"error: some cells of {name} failed")


def _percentages(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.1%}" for name, value in metrics.items()) or "none"


def _shrink(context: Context, grid: dict[str, Any]) -> None:
    grid |= {"models": [context.model(name) for name in grid["models"]], "most_evaluation_rows": 4}
    if all("train" in task for task in grid["tasks"]):
        for task in grid["tasks"]:
            task["shots"] = [1]
    if any("unlabeled" in task for task in grid["tasks"]):
        grid["most_unlabeled_rows"] = 16
    methods = [each for each in grid["methods"] if isinstance(each, dict)]
    for options in (owner.get("options", {}) for owner in (grid, *grid["tasks"], *methods)):
        options |= dict.fromkeys(options.keys() & {"steps", "epochs", "student_steps", "batch_size"}, 1)
        options.pop("max_length", None)  # a tiny model's tokens are mostly single letters
