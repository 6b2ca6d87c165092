"""Sums an experiment's results up as tables of text, whatever markup they will get."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import sqrt
from statistics import fmean, stdev, variance
from typing import Any, NamedTuple

from flagprompt.experiments.cells import Result

_NAMES = ("task", "model", "method", "shots")
_ALWAYS_SHOWN = ("Task", "Model", "Method", "Shots", "Metric", "Mean", "Runs")
_NONE = "-"


class TextTable(NamedTuple):
    """Rows of plain text under a header."""

    header: list[str]
    rows: list[list[str]]


def grouped(results: Iterable[Result], *names: str) -> dict[tuple[Any, ...], list[Result]]:
    """The results, grouped by their values for these keys."""
    groups = defaultdict(list)
    for result in results:
        groups[tuple(result[name] for name in names)].append(result)
    return groups


def described(values: Mapping[str, Any]) -> str:
    """A candidate's values, such as `pattern=1, lr=1e-05`."""
    return ", ".join(f"{name}={value}" for name, value in values.items())


def scores(results: Sequence[Result]) -> TextTable:
    """A row for each task, model, method and number of shots. Its figures are over the seeds and the patterns."""
    rows = []
    for group in grouped(results, *_NAMES).values():
        done = [result for result in group if result["status"] == "done"]
        others = [f"{len(each)} {status}" for (status,), each in grouped(group, "status").items() if status != "done"]
        metrics = list(done[0]["metrics"] if done else group[0]["majority"])
        # The baseline is over the same cells as the mean, since the seeds may have different evaluation files.
        majority = [_percent(fmean(each["majority"][name] for each in done or group)) for name in group[0]["majority"]]
        by_split = [each["splits"] for each in done if each.get("splits")]
        rows.append(
            _names(group[0])
            | {"Metric": _joined(metrics)}
            | _figures(done)
            | {
                "SD splits": _joined(_pooled(by_split, name) for name in metrics),
                "Majority": _joined(majority),
                "Log-loss": _mean(done, "log_loss"),
                "ECE": _mean(done, "calibration_error"),
                "Runs": ", ".join([str(len(done)), *others]),
            }
        )
    return _table(rows)


def stages(results: Sequence[Result]) -> TextTable:
    """For PET, a row for each teacher, for their ensemble and for the student. `Kept` counts the cells that kept it."""
    rows = []
    for group in grouped(_stage_results(results), *_NAMES, "name").values():
        stage = {"Stage": group[0]["name"], "Metric": _joined(group[0]["metrics"])}
        counts = {"Kept": str(sum(each["kept"] for each in group)), "Runs": str(len(group))}
        rows.append(_names(group[0]) | stage | _figures(group) | counts)
    return _table(rows)


def picks(results: Sequence[Result]) -> TextTable:
    """A row for each cell that picked among candidates."""
    return _table(
        [
            _names(each)
            | {"Pattern": _NONE if "pattern" in each["picked"] else each["pattern"] or _NONE, "Seed": str(each["seed"])}
            | {"Picked": described(each["picked"]), "By": f"{each['picked_by']}, {each['picked_on']}"}
            | {"Dev score": _figure(each["picked_on"], each["dev_metrics"][each["picked_on"]])}
            for each in results
            if each.get("picked")
        ]
    )


def _stage_results(results: Iterable[Result]) -> Iterator[Result]:
    """A result for each stage of each cell. Under multi-splits, that is the mean over the splits."""
    for result in results:
        found = [stage for split in result.get("splits") or [result] for stage in split.get("stages", [])]
        for (name,), each in grouped((stage for stage in found if stage["metrics"]), "name").items():
            metrics = {metric: fmean(stage["metrics"][metric] for stage in each) for metric in each[0]["metrics"]}
            yield result | {"name": name, "metrics": metrics, "kept": all(stage["kept"] for stage in each)}


def _figures(done: Sequence[Result]) -> dict[str, str]:
    """The mean and the two sources of spread: within a pattern, and between the patterns' own means."""
    metrics, by_pattern = list(done[0]["metrics"] if done else []), list(grouped(done, "pattern").values())

    def between(name: str) -> str:
        means = [fmean(each["metrics"][name] for each in group) for group in by_pattern]
        return _percent(stdev(means)) if len(means) > 1 else ""

    return {
        "Mean": _joined(_percent(fmean(each["metrics"][name] for each in done)) for name in metrics),
        "SD seeds": _joined(_pooled(by_pattern, name) for name in metrics),
        "SD patterns": _joined(map(between, metrics)),
    }


def _pooled(groups: Iterable[Sequence[Result]], metric: str) -> str:
    """The pooled standard deviation within the groups. For one group, that is its sample standard deviation."""
    samples = [[each["metrics"][metric] for each in group] for group in groups if len(group) > 1]
    return _percent(sqrt(fmean(map(variance, samples), [len(each) - 1 for each in samples]))) if samples else ""


def _mean(done: Iterable[Result], name: str) -> str:
    values = [each[name] for each in done if each.get(name) is not None]
    return f"{fmean(values):.3f}" if values else _NONE


def _names(result: Result) -> dict[str, str]:
    shots = "all" if result["shots"] is None else str(result["shots"])
    return {"Task": result["task"], "Model": result["model"], "Method": result["method"], "Shots": shots}


def _figure(name: str, value: float) -> str:
    return f"{value:.3f}" if name == "loss" else _percent(value)


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _joined(texts: Iterable[str]) -> str:
    return " / ".join(filter(None, texts)) or _NONE


def _table(rows: Sequence[Mapping[str, str]]) -> TextTable:
    """The rows, less any column that has nothing in it."""
    columns = rows[0] if rows else []
    header = [name for name in columns if name in _ALWAYS_SHOWN or any(row[name] != _NONE for row in rows)]
    return TextTable(header, [[row[name] for name in header] for row in rows])
