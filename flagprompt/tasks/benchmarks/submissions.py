"""Predictions in the formats that the GLUE and SuperGLUE leaderboards take."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

from flagprompt.errors import FlagpromptError
from flagprompt.io.cells import as_text
from flagprompt.tasks.data.predictions import PredictedRow
from flagprompt.tasks.examples import Example
from flagprompt.tasks.task import Task

Benchmark = Literal["glue", "superglue"]
SUFFIXES = {"glue": ".tsv", "superglue": ".jsonl"}


def submission_lines(benchmark: Benchmark, task: Task, results: Iterable[PredictedRow]) -> Iterator[str]:
    if not (task.is_single_label or (task.is_regression if benchmark == "glue" else task.is_choice)):
        raise FlagpromptError(f"{benchmark} has no {task.kind} task")
    if benchmark == "glue":
        return _glue(results)
    return (json.dumps(line, ensure_ascii=False) + "\n" for line in _superglue(task, results))


def _glue(results: Iterable[PredictedRow]) -> Iterator[str]:
    yield "index\tprediction\n"
    for position, (example, prediction) in enumerate(results):
        label = f"{prediction.forced:.3f}" if isinstance(prediction.forced, float) else as_text(prediction.forced)
        yield f"{_index(example, position, 'index', 'idx')}\t{label}\n"


def _superglue(task: Task, results: Iterable[PredictedRow]) -> Iterator[dict[str, Any]]:
    if task.reader == "multirc":
        for passage, of_passage in groupby(results, lambda result: result[0].id["passage"]):
            questions = [
                {
                    "idx": question,
                    "answers": [{"idx": row.id["answer"], "label": guess.forced} for row, guess in answers],
                }
                for question, answers in groupby(of_passage, lambda result: result[0].id["question"])
            ]
            yield {"idx": passage, "passage": {"questions": questions}}
        return
    for position, (example, prediction) in enumerate(results):
        label = prediction.forced
        if isinstance(label, bool):  # WSC's are capitalised, and BoolQ's and WiC's are not
            label = str(label) if task.reader == "wsc" else as_text(label)
        yield {
            "idx": example.id["query"] if task.reader == "record" else _index(example, position, "idx"),
            "label": label,
        }


def _index(example: Example, position: int, *columns: str) -> int:
    """The row's own number if it has one."""
    cells = (as_text(example.cells.get(name)).strip() for name in columns)
    return int(next(filter(str.isdecimal, cells), position))
