"""The schema of an experiment file. The attributes of these classes are its keys."""

import inspect
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from flagprompt.errors import FlagpromptError, located, unknown
from flagprompt.io.text_files import read_toml
from flagprompt.methods import Method
from flagprompt.options import AutoOptions, FileOptions, MethodOptions, PromptOptions, TrainingOptions
from flagprompt.tasks import Task

_Count = Annotated[int, Meta(ge=1)]
_Natural = Annotated[int, Meta(ge=0)]
Patterns = Annotated[list[_Natural], Meta(min_length=1)] | Literal["all"]

_GROUPS = (FileOptions, PromptOptions, AutoOptions, MethodOptions, TrainingOptions)
_SET_BY_THE_GRID = {"pattern", "seed", "save_dir", "resume", "overwrite", "tensorboard"}
_OPTIONS = {name for group in _GROUPS for name in group.names()} - _SET_BY_THE_GRID


class Selection(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """How a cell picks among its candidates. A key that is None is left to a wider table, or to the default."""

    by: Literal["dev", "cross-validation", "multi-splits"] | None = None
    metric: str | None = None
    splits: Annotated[int, Meta(ge=2)] | None = None
    train_share: Annotated[float, Meta(gt=0, lt=1)] | None = None

    def given(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)


class Settings(Struct, kw_only=True, forbid_unknown_fields=True):
    """The keys that the experiment, each task and each method may have. Of these three, the later one wins."""

    options: dict[str, Any] = {}
    candidates: dict[str, Any] = {}  # for each option, the values to pick among
    selection: Selection = msgspec.field(default_factory=Selection)

    def __post_init__(self) -> None:
        for name, values in self.candidates.items():
            if name in self.options:
                raise FlagpromptError(f"{name} is in both options and candidates; leave it out of one")
            if name in FileOptions.names():
                raise FlagpromptError(f"{name} says how a task's files are read, so it can't have candidates")
            self.candidates[name] = _candidate_list(name, values)

    def check_names(self, own: frozenset[str] = frozenset()) -> None:
        """Raise if an option is neither flagprompt's nor among a user's method's `own`."""
        for name in (self.options.keys() | self.candidates.keys() - {"pattern"}) - _OPTIONS - own:
            raise unknown("option", name, sorted(_OPTIONS | own))


class TaskEntry(Settings, kw_only=True):
    """One of `[[tasks]]`. Paths are relative to the experiment file, and may hold $VARIABLES and `{seed}`."""

    task: str | Task
    evaluation: str
    train: str | None = None
    dev: str | None = None
    unlabeled: str | None = None
    name: str | None = None
    patterns: Patterns | None = None
    shots: list[_Natural] | None = None
    methods: Annotated[list[str], Meta(min_length=1)] | None = None  # by name; the default is all


class MethodEntry(Settings, kw_only=True):
    """A method with options of its own. `name` is what the reports call it."""

    method: str
    name: str | None = None

    def own_options(self, function: Method | None) -> frozenset[str]:
        """The options that are keyword arguments of a user's `function`. It must need no others."""
        try:
            signature = inspect.signature(function)  # type: ignore[arg-type]
        except TypeError, ValueError:  # a built-in method, or a function that is written in C
            return frozenset()
        given, parameters = self.options.keys() | self.candidates.keys(), list(signature.parameters.values())
        own = {each.name for each in parameters[1:] if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            own |= given - _OPTIONS - _SET_BY_THE_GRID
        self.check_names(frozenset(own))
        try:
            signature.bind("job", **dict.fromkeys(own & given))
        except TypeError as error:
            raise FlagpromptError(
                f"the method {self.name} can't be called with a job and its options: {error}"
            ) from None
        return frozenset(own & given)


class Experiment(Settings, kw_only=True):
    """A whole experiment file. docs/experiments.md describes each key."""

    tasks: Annotated[list[TaskEntry], Meta(min_length=1)]
    methods: Annotated[list[str | MethodEntry], Meta(min_length=1)]
    models: list[str] = []
    patterns: Patterns | None = None
    shots: list[_Natural] = []  # with none, a training file is used whole
    seeds: Annotated[list[_Natural], Meta(min_length=1)] = msgspec.field(default_factory=lambda: [0])
    dev_from_train: bool = False  # as many rows again as the shots, to pick on
    most_evaluation_rows: _Count | None = None
    most_unlabeled_rows: _Count | None = None
    tensorboard: bool = False

    def check(self, own_methods: Mapping[str, Method]) -> None:
        """Raise if a method or an option has a wrong name, or stands in the wrong place."""
        names = [entry.name for entry in self.method_entries]
        if len(set(names)) < len(names):
            raise FlagpromptError("two methods have one name; give each entry a name of its own")
        for name in (name for task in self.tasks for name in task.methods or [] if name not in names):
            raise unknown("method of this experiment", name, names)
        for owner in (self, *self.tasks):
            owner.check_names()
        for method in self.method_entries:
            own = method.own_options(own_methods.get(method.method))
            method.check_names(own)
            for name in method.options.keys() & FileOptions.names() - own:
                raise FlagpromptError(f"{name} says how a task's files are read; move it from {method.name} to a task")
            if not any(method.name in (task.methods or names) for task in self.tasks):
                raise FlagpromptError(f"no task lists the method {method.name}")

    @property
    def method_entries(self) -> list[MethodEntry]:
        entries = [MethodEntry(method=entry) if isinstance(entry, str) else entry for entry in self.methods]
        return [msgspec.structs.replace(entry, name=entry.name or entry.method) for entry in entries]

    def methods_of(self, task: TaskEntry) -> list[MethodEntry]:
        return [entry for entry in self.method_entries if task.methods is None or entry.name in task.methods]

    def shots_of(self, task: TaskEntry) -> list[int]:
        return self.shots if task.shots is None else task.shots


def load_experiment(
    source: str | Path | Mapping[str, Any], own_methods: Mapping[str, Method] | None = None
) -> tuple[Experiment, Path]:
    """The experiment in a file or a mapping, and the folder that its paths are relative to."""
    with located("the experiment" if isinstance(source, Mapping) else source):
        if isinstance(source, Mapping):
            content, folder = _as_in_a_file(source), Path()
        else:
            content, folder = read_toml(Path(source)), Path(source).parent
        try:
            experiment = msgspec.convert(content, Experiment)
        except msgspec.ValidationError as error:
            raise FlagpromptError(str(error).replace("`$.", "`")) from None
        experiment.check(own_methods or {})
    return experiment, folder


def _as_in_a_file(value: Any) -> Any:
    """Paths become text, and sequences lists. Options' values stay as they are, since a user's method may take any."""
    if isinstance(value, Mapping):
        return {
            name: dict(each) if name in ("options", "candidates") and isinstance(each, Mapping) else _as_in_a_file(each)
            for name, each in value.items()
        }
    if isinstance(value, list | tuple | range | set):
        return [_as_in_a_file(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return fspath(value) if isinstance(value, PathLike) else value


def _candidate_list(name: str, values: Any) -> Any:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    values = list(values) if isinstance(values, tuple | range) else values
    if name == "pattern":
        try:
            values = msgspec.convert(values, Patterns)
        except msgspec.ValidationError:
            raise FlagpromptError(
                f'the candidates for pattern must be "all" or a list of indices, not {values!r}'
            ) from None
    elif not (isinstance(values, list) and values):
        raise FlagpromptError(f"the candidates for {name} must be a list of its values, not {values!r}")
    if values != "all" and len(set(map(repr, values))) < len(values):
        raise FlagpromptError(f"the candidates for {name} have a value twice")
    return values
