"""Flags that commands share, and flags built from the option classes."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from flagprompt.options import DEFAULT_MODEL, Options

TaskName = Annotated[str | None, typer.Option("--task", metavar="TASK", help="A built-in task's name, or a TOML file.")]
ModelName = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="MODEL", help=f"A hub name or a folder. Default: auto's own picks, or else {DEFAULT_MODEL}."
    ),
]
DataFile = Annotated[
    Path,
    typer.Option(
        "--data", metavar="FILE", help="CSV, TSV, JSON, JSON lines, a workbook, Parquet or text; - is standard input."
    ),
]
UnlabeledFile = Annotated[Path | None, typer.Option("--unlabeled", metavar="FILE", help="Rows with no labels.")]
RunFolder = Annotated[Path | None, typer.Option("--run", metavar="DIR", help="A run folder from `flagprompt train`.")]
LabelNames = Annotated[
    str | None, typer.Option("--labels", metavar="A,B,C", help="Sort rows into these labels, with no examples.")
]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one flag for each field of its parameters that are option classes."""
    own = inspect.signature(command, eval_str=True).parameters.values()
    groups = {
        parameter.name: parameter.annotation
        for parameter in own
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Options)
    }
    flags = {
        name: [spec for spec in fields(group) if spec.metadata.get("flag") is not False]
        for name, group in groups.items()
    }

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            given = {spec.name: values.pop(spec.name) for spec in flags[name]}
            values[name] = group(**{key: value for key, value in given.items() if value is not None})
        command(**values)

    parameters = [parameter for parameter in own if parameter.name not in groups]
    parameters += [_flag(spec) for specs in flags.values() for spec in specs]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _flag(spec: Field[Any]) -> inspect.Parameter:
    kind: Any = spec.metadata.get("flag", spec.type)
    default = spec.default
    if get_origin(kind) is tuple:
        kind, default = list[get_args(kind)[0]] | None, None  # type: ignore[misc]
    # A switch that is off by default needs no --no- form.
    names = [f"--{spec.name.replace('_', '-')}"] if default is False else []
    annotation = Annotated[kind, typer.Option(*names, help=spec.metadata["help"], show_default=bool(default))]
    return inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
