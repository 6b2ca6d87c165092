"""A task's splits on the Hugging Face hub, as rows in the benchmark's own format."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, first_line, require
from flagprompt.io.cells import Row, Table
from flagprompt.tasks.definition import TaskDefinition
from flagprompt.tasks.examples import label_key
from flagprompt.utils.hub import bound_timeout

_Cells = dict[str, Any]


def hub_split(path: str | Path) -> str | None:
    """`hub:validation` stands for a split, wherever a file could."""
    return str(path).removeprefix("hub:") if str(path).startswith("hub:") else None


def read_hub(task: TaskDefinition, split: str) -> Table:
    if task.hub is None:
        raise FlagpromptError(f"the task {task.name} names no data set on the hub")
    datasets = require("datasets", "hub")
    bound_timeout()
    try:
        data = datasets.load_dataset(task.hub.path, task.hub.name, split=split)
    except Exception as error:  # the network's, the hub's and Arrow's share no base
        raise FlagpromptError(f"{task.hub.path} can't be loaded: {first_line(error)}") from None
    # The hub numbers the labels in its own order. Where the task doesn't know their names, it has the same numbers.
    names = getattr(data.features.get("label"), "names", [])
    known = set(map(label_key, [*task.labels, *task.label_aliases]))
    named = dict(enumerate(names)) if known.issuperset(map(label_key, names)) else {}
    reshape = _RESHAPES.get(task.reader or "", dict)

    def rows() -> Iterator[Row]:
        for number, cells in enumerate(data, 1):
            label = {"label": named.get(cells["label"], cells["label"])} if "label" in cells else {}
            try:
                yield Row(f"row {number}", reshape(cells | label))
            except KeyError as error:
                raise FlagpromptError(f"row {number} has no {error}") from None

    return Table(f"{task.hub.path} on the hub", [name for row in islice(rows(), 1) for name in row.cells], rows)


def _multirc(row: _Cells) -> _Cells:
    answer = {"text": row["answer"], "idx": row["idx"]["answer"], "label": row["label"]}
    question = {"question": row["question"], "idx": row["idx"]["question"], "answers": [answer]}
    return {"idx": row["idx"]["paragraph"], "passage": {"text": row["paragraph"], "questions": [question]}}


def _record(row: _Cells) -> _Cells:
    # Here the spans' ends are exclusive.
    spans = zip(row["entity_spans"]["start"], row["entity_spans"]["end"], strict=True)
    passage = {"text": row["passage"], "entities": [{"start": start, "end": end - 1} for start, end in spans]}
    query = {"query": row["query"], "idx": row["idx"]["query"], "answers": [{"text": text} for text in row["answers"]]}
    return {"idx": row["idx"]["passage"], "passage": passage, "qas": [query]}


def _wsc(row: _Cells) -> _Cells:
    return row | {"target": {name: cell for name, cell in row.items() if name.startswith("span")}}


_RESHAPES: dict[str, Callable[[_Cells], _Cells]] = {"multirc": _multirc, "record": _record, "wsc": _wsc}
