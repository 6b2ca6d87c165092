"""Flags that commands share, and flags built from the option classes."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import Field, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from flagprompt.cli.headings import DATA, CommandWithHeadings, heading_of
from flagprompt.errors import FlagpromptError, listing
from flagprompt.options import DEFAULT_MODEL, Options, ScoringOptions
from flagprompt.utils.launch import current_launch
from flagprompt.utils.reporting import as_flag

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
TrainFiles = Annotated[
    list[Path],
    typer.Option("--train", metavar="FILE", help="Rows, some or all with a label. Repeat it for several files."),
]
UnlabeledFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--unlabeled", metavar="FILE", help="Rows with no labels. Repeat it for several files.", rich_help_panel=DATA
    ),
]
# It stays text, since a Path would drop the ./ that marks a folder.
_RUN = typer.Option("--run", metavar="RUN", help="A run's folder, or its OWNER/NAME on the hub.")
Run = Annotated[str, _RUN]
RunFolder = Annotated[str | None, _RUN]
LabelNames = Annotated[
    str | None, typer.Option("--labels", metavar="A,B,C", help="Sort rows into these labels, with no examples.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it is already there.")]


class Without(frozenset[str]):
    """In `Annotated[OptionClass, Without(names)]`, the options that a command has no use for, and so doesn't offer."""


class StrictCommand(CommandWithHeadings):
    """Refuses a repeated flag that takes one value, where Typer would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, times in Counter(given).items():
            if times > 1 and not flag.multiple:
                raise FlagpromptError(
                    f"{'/'.join(flag.opts + flag.secondary_opts)} is given {times} times; give it once"
                )
        return super().parse_args(ctx, args)


def refuse(names: Iterable[str], reason: str) -> None:
    """Raise if there are any `names`, which are options that were given where they could have no effect."""
    if flags := listing(map(as_flag, sorted(names))):
        raise FlagpromptError(f"{reason}; leave out {flags}")


def check_timeout(options: ScoringOptions) -> None:
    """Refuse --rank-timeout in a single process."""
    if current_launch() is None:
        refuse(options.changed().keys() & {"rank_timeout"}, "without a launcher there are no ranks to wait for")


def with_option_groups[T](command: Callable[..., T]) -> Callable[..., T]:
    """Wrap a command so that each of its dataclass parameters becomes one flag for each field.

    Typer reads the wrapper's signature. The wrapper builds the dataclasses from the flags, and calls the command.
    """
    own = inspect.signature(command, eval_str=True).parameters.values()
    kinds = {
        one.name: get_args(one.annotation) if get_origin(one.annotation) is Annotated else (one.annotation,)
        for one in own
    }
    groups = {name: _builder(*kind) for name, kind in kinds.items() if is_dataclass(kind[0])}
    flags = {name: inspect.signature(build).parameters for name, build in groups.items()}

    @wraps(command, updated=())
    def run(**values: Any) -> T:
        for name, build in groups.items():
            values[name] = build(**{flag: values.pop(flag) for flag in flags[name]})
        return command(**values)

    return _with_signature(
        run, [each for one in own for each in (flags[one.name].values() if one.name in groups else [one])]
    )


def _builder(group: Any, without: Collection[str] = ()) -> Callable[..., Any]:
    """A function that takes a dataclass's flags and builds it."""
    if not issubclass(group, Options):
        return with_option_groups(group)
    flags = [
        _flag(spec) for spec in fields(group) if spec.metadata.get("flag") is not False and spec.name not in without
    ]
    return _with_signature(lambda **values: group.picked(values), flags)


def _with_signature[T](function: Callable[..., T], parameters: list[inspect.Parameter]) -> Callable[..., T]:
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


def _flag(spec: Field[Any]) -> inspect.Parameter:
    """The Typer parameter for one field of an option class."""
    kind: Any = spec.metadata.get("flag", spec.type)
    default, metavar = spec.default, None
    if get_origin(kind) is tuple:  # a flag that is repeated, and takes one item each time
        item = str if get_origin(get_args(kind)[0]) is Literal else get_args(kind)[0]
        kind, default, metavar = list[item] | None, None, f"<{item.__name__}>"  # type: ignore[valid-type]
    # A switch that is off by default needs no --no- form.
    names = [as_flag(spec.name)] if default is False else []
    option = typer.Option(
        *names,
        help=spec.metadata["help"],
        metavar=metavar,
        show_default=bool(default),
        rich_help_panel=heading_of(spec.name),
    )
    return inspect.Parameter(
        spec.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )
