"""`flagprompt tasks`."""

from typing import Annotated

import typer

from flagprompt.io.cells import as_text
from flagprompt.tasks import Task, builtin_tasks, load_task
from flagprompt.utils.reporting import aligned


def tasks(name: Annotated[str | None, typer.Argument(help="A task to describe in full.")] = None) -> None:
    """List the built-in tasks, or describe one with its PVPs."""
    if name is not None:
        _describe(load_task(name))
        return
    rows = [("task", "kind", "labels", "PVPs", "metrics", "description")]
    for task in map(load_task, builtin_tasks()):
        labels, metrics = str(len(task.labels) or "-"), ", ".join(task.metric_names)
        rows.append((task.name, _kind(task), labels, str(len(task.pvps)), metrics, task.description))
    print(aligned(rows))


def _kind(task: Task) -> str:
    return task.kind + (", pair" if task.is_pair else "")


def _describe(task: Task) -> None:
    print(f"{task.name}: {task.description}" if task.description else task.name)
    print(f"kind:    {_kind(task)}")
    print(f"fields:  {', '.join(task.fields)}")
    if task.range is not None:
        print(f"range:   {task.range[0]:g} to {task.range[1]:g}")
    elif task.labels:
        print(f"labels:  {', '.join(map(as_text, task.labels))}")
    print(f"metrics: {', '.join(task.metric_names)}")
    for index, pvp in enumerate(task.pvps):
        print(f"\npattern {index}" + (f" ({pvp.source})" if pvp.source else "") + f": {pvp.pattern!r}")
        if pvp.verbalizer:
            for label, phrases in zip(task.outcomes, pvp.phrases(task.outcomes), strict=True):
                print(f"  {as_text(label)}: {', '.join(phrases)}")
