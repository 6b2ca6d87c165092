"""An experiment's learning curves, and its spread over patterns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from flagprompt.errors import FlagpromptError, require
from flagprompt.experiments.reports import Result, grouped
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import atomic

_PANELS_ACROSS = 3


def draw_plots(results: Sequence[Result], out: Path) -> None:
    """Each has a panel for each task, and shows the task's first metric."""
    by_task = grouped((result for result in results if result["status"] == "done"), "task")
    for name, draw in (("learning-curves.png", _learning_curves), ("patterns.png", _spread_over_patterns)):
        (out / name).unlink(missing_ok=True)
        try:
            _draw(by_task, draw, out / name)
        except FlagpromptError as error:
            log.info("%s was not drawn: %s", name, error)


def _draw(by_task: dict[Any, list[Result]], draw: Callable[[Any, list[Result]], None], path: Path) -> None:
    if not by_task:
        return
    across, down = min(len(by_task), _PANELS_ACROSS), -(-len(by_task) // _PANELS_ACROSS)
    with require("matplotlib", "plots").rc_context({"text.parse_math": False, "legend.fontsize": 8}):
        figure = require("matplotlib.figure", "plots").Figure(figsize=(5 * across, 4 * down), layout="constrained")
        for number, ((task,), results) in enumerate(by_task.items(), 1):
            metric = next(iter(results[0]["metrics"]))
            axes = figure.add_subplot(down, across, number, title=task, ylabel=f"{metric}, %")
            draw(axes, results)
            if results[0]["majority"]:
                axes.axhline(100 * results[0]["majority"][metric], color="grey", linestyle=":", label="majority")
            axes.legend()
        with atomic(path) as partial:
            figure.savefig(partial)


def _learning_curves(axes: Any, results: list[Result]) -> None:
    for label, series in _series(results):
        points = sorted((rows, list(map(_value, group))) for (rows,), group in grouped(series, "training_rows").items())
        deviations = [stdev(values) if len(values) > 1 else 0 for _, values in points]
        means = [fmean(values) for _, values in points]
        axes.errorbar([rows for rows, _ in points], means, deviations, marker="o", capsize=3, label=label)
    axes.set(xlabel="training rows")


def _spread_over_patterns(axes: Any, results: list[Result]) -> None:
    """Each method at its most rows."""
    for label, series in _series(results):
        most = max(result["training_rows"] for result in series)
        last = [result for result in series if result["training_rows"] == most]
        axes.scatter([result["pattern"] or "none" for result in last], list(map(_value, last)), alpha=0.7, label=label)
    axes.set(xlabel="pattern")


def _series(results: list[Result]) -> list[tuple[str, list[Result]]]:
    has_several = len(grouped(results, "model")) > 1
    return [
        (f"{method}, {Path(model).name}" if has_several else method, group)
        for (model, method), group in grouped(results, "model", "method").items()
    ]


def _value(result: Result) -> float:
    return 100 * next(iter(result["metrics"].values()))
