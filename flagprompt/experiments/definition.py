"""The schema of an experiment file. The attributes of these classes are its keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from flagprompt.errors import FlagpromptError, located, unknown
from flagprompt.io.text_files import read_toml
from flagprompt.options import AutoOptions, FileOptions, MethodOptions, PromptOptions, TrainingOptions

_Count = Annotated[int, Meta(ge=1)]
_Patterns = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)] | Literal["all"]

_GROUPS = (FileOptions, PromptOptions, AutoOptions, MethodOptions, TrainingOptions)
_SET_BY_THE_GRID = {"pattern", "seed", "save_dir", "resume", "overwrite", "tensorboard"}
_OPTIONS = {name for group in _GROUPS for name in group.names()} - _SET_BY_THE_GRID


class TaskEntry(Struct, kw_only=True, forbid_unknown_fields=True):
    """One of `[[tasks]]`. Paths are relative to the experiment file, and may hold $VARIABLES and `{seed}`."""

    task: str
    evaluation: str
    train: str | None = None
    dev: str | None = None
    unlabeled: str | None = None
    name: str | None = None
    patterns: _Patterns | None = None
    shots: list[_Count] | None = None
    methods: Annotated[list[str], Meta(min_length=1)] | None = None  # by name; the default is all
    options: dict[str, Any] = {}


class MethodEntry(Struct, kw_only=True, forbid_unknown_fields=True):
    """A method with options of its own. `name` is what the reports call it."""

    method: str
    name: str | None = None
    options: dict[str, Any] = {}


class Experiment(Struct, kw_only=True, forbid_unknown_fields=True):
    """A whole experiment file. docs/experiments.md describes each key."""

    tasks: Annotated[list[TaskEntry], Meta(min_length=1)]
    methods: Annotated[list[str | MethodEntry], Meta(min_length=1)]
    models: list[str] = []
    patterns: _Patterns | None = None
    shots: list[_Count] = []  # with none, a training file is used whole
    seeds: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)] = msgspec.field(default_factory=lambda: [0])
    dev_from_train: bool = False  # as many rows again as the shots, to pick the best step on
    most_evaluation_rows: _Count | None = None
    most_unlabeled_rows: _Count | None = None
    tensorboard: bool = False
    options: dict[str, Any] = {}

    def __post_init__(self) -> None:
        names = [entry.name for entry in self.method_entries]
        if len(set(names)) < len(names):
            raise FlagpromptError("two methods have one name; give each entry a name of its own")
        for name in (name for task in self.tasks for name in task.methods or [] if name not in names):
            raise unknown("method of this experiment", name, names)
        for owner in (self, *self.tasks, *self.method_entries):
            for name in owner.options.keys() - _OPTIONS:  # type: ignore[attr-defined]
                raise unknown("option", name, sorted(_OPTIONS))
        for method in self.method_entries:
            for name in method.options.keys() & FileOptions.names():
                raise FlagpromptError(f"{name} says how a task's files are read; move it from {method.name} to a task")
            if not any(method in self.methods_of(task) for task in self.tasks):
                raise FlagpromptError(f"no task lists the method {method.name}")

    @property
    def method_entries(self) -> list[MethodEntry]:
        entries = [MethodEntry(method=entry) if isinstance(entry, str) else entry for entry in self.methods]
        return [msgspec.structs.replace(entry, name=entry.name or entry.method) for entry in entries]

    def methods_of(self, task: TaskEntry) -> list[MethodEntry]:
        return [entry for entry in self.method_entries if task.methods is None or entry.name in task.methods]

    def shots_of(self, task: TaskEntry) -> list[int]:
        return self.shots if task.shots is None else task.shots


def load_experiment(source: str | Path | Mapping[str, Any]) -> tuple[Experiment, Path]:
    """The experiment in a file or a mapping, and the folder that its paths are relative to."""
    with located("the experiment" if isinstance(source, Mapping) else source):
        try:
            if isinstance(source, Mapping):
                return msgspec.convert(msgspec.to_builtins(source, enc_hook=str), Experiment), Path()
            return msgspec.convert(read_toml(Path(source)), Experiment), Path(source).parent
        except msgspec.ValidationError as error:
            raise FlagpromptError(str(error).replace("`$.", "`")) from None
