"""An experiment's learning curves, and its spread over patterns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Any

from flagprompt.errors import FlagpromptError
from flagprompt.experiments.cells import Result
from flagprompt.experiments.summary import grouped
from flagprompt.utils.plots import drawing
from flagprompt.utils.reporting import log

_PANELS_ACROSS = 3

_Draw = Callable[[Any, list[Result]], Any]  # puts one series on the axes, and gives its handle for the legend


def plots(results: Sequence[Result]) -> dict[str, bytes]:
    """Each picture's content, by its name. It has a panel for each task, and shows the task's first metric."""
    done, pictures = [result for result in results if result["status"] == "done"], {}
    kinds = [("learning-curves.png", "training rows", _learning_curve), ("patterns.png", "pattern", _by_pattern)]
    with TemporaryDirectory() as folder:
        for name, across, draw in kinds if done else []:
            try:
                _draw(done, across, draw, Path(folder, name))
                pictures[name] = Path(folder, name).read_bytes()
            except FlagpromptError as error:
                log.info("%s was not drawn: %s", name, error)
    return pictures


def _draw(done: list[Result], xlabel: str, draw: _Draw, path: Path) -> None:
    by_task = {task: _series(results) for (task,), results in grouped(done, "task").items()}
    across, down = min(len(by_task), _PANELS_ACROSS), -(-len(by_task) // _PANELS_ACROSS)
    names = [*by_task, *(label for series in by_task.values() for label in series)]
    with drawing(path, (5 * across, 4 * down), names) as (figure, shown):
        for number, (task, series) in enumerate(by_task.items(), 1):
            results = [result for group in series.values() for result in group]
            metric = next(iter(results[0]["metrics"]))
            axes = figure.add_subplot(down, across, number, title=shown[task], xlabel=xlabel, ylabel=f"{metric}, %")
            entries = [(draw(axes, group), shown[label]) for label, group in series.items()]
            if results[0]["majority"]:
                majority = fmean(result["majority"][metric] for result in results)
                entries.append((axes.axhline(100 * majority, color="grey", linestyle=":"), "majority"))
            # The legend leaves out a label that starts with an underscore.
            axes.legend([handle for handle, _ in entries], [f" {label}" for _, label in entries], fontsize=8)


def _learning_curve(axes: Any, series: list[Result]) -> Any:
    groups = _by_shots(series)
    values = [list(map(_value, group)) for group in groups]
    deviations = [stdev(each) if len(each) > 1 else 0 for each in values]
    return axes.errorbar([*map(_rows, groups)], [*map(fmean, values)], deviations, marker="o", capsize=3)


def _by_pattern(axes: Any, series: list[Result]) -> Any:
    """Plot a method's result for each pattern, at its largest training set."""
    last = _by_shots(series)[-1]
    return axes.scatter([result["pattern"] or "none" for result in last], list(map(_value, last)), alpha=0.7)


def _series(results: list[Result]) -> dict[str, list[Result]]:
    """The results for each line of a plot, by its label in the legend."""
    models = {result["model"] for result in results}
    are_told_apart = len({Path(model).name for model in models}) == len(models)
    return {
        f"{method}, {Path(model).name if are_told_apart else model}" if len(models) > 1 else method: group
        for (model, method), group in grouped(results, "model", "method").items()
    }


def _by_shots(series: list[Result]) -> list[list[Result]]:
    """The results grouped by shots, fewest first. Row counts would not do, since they differ between folds."""
    return sorted(grouped(series, "shots").values(), key=_rows)


def _rows(results: list[Result]) -> float:
    return fmean(result["training_rows"] for result in results)


def _value(result: Result) -> float:
    return 100 * next(iter(result["metrics"].values()))
