"""Finds a task by its built-in name, or loads a task file."""

import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from flagprompt.errors import FlagpromptError, located, unknown
from flagprompt.io.text_files import read_toml
from flagprompt.tasks.task import Task

_BUILTIN = Path(__file__).with_name("builtin")


def builtin_tasks() -> list[str]:
    """List the tasks that come with the package.

    Returns:
        Their names, as `load_task` takes them.

    Examples:
        >>> "rte" in builtin_tasks()
        True
    """
    return sorted(path.stem for path in _BUILTIN.glob("*.toml"))


def load_task(task: str | Path | Task) -> Task:
    """Get a built-in task, or read a task file.

    Args:
        task: A built-in name, such as `rte` or `SST-2`, or the path of a TOML file. A `Task` is passed through.

    Returns:
        The task.

    Raises:
        FlagpromptError: If there is no such task, or the file is at fault.

    Examples:
        >>> load_task("SST-2").pvps[0].pattern
        '{sentence} It was {mask}.'
    """
    if isinstance(task, Task):
        return task
    path = Path(task)
    is_file = path.suffix.lower() == ".toml" or isinstance(task, Path)
    if not is_file:
        return msgspec.convert(_builtin_definition(str(task)), Task)
    with located(path):
        try:
            return msgspec.convert(_with_parent({"name": path.stem, **read_toml(path)}), Task)
        except msgspec.ValidationError as error:
            raise FlagpromptError(str(error).replace("`$.", "`")) from None


def _builtin_definition(name: str) -> dict[str, Any]:
    stem = re.sub(r"[-_ ]", "", name.lower())
    if stem not in builtin_tasks():
        raise FlagpromptError(f"{unknown('task', name, builtin_tasks())}, or a .toml file")
    return _with_parent(tomllib.loads((_BUILTIN / f"{stem}.toml").read_text(encoding="utf-8")))


def _with_parent(definition: dict[str, Any]) -> dict[str, Any]:
    """Fill in the keys of the built-in task that this one extends. Its own PVPs come first."""
    if "extends" not in definition:
        return definition
    parent = _builtin_definition(str(definition.pop("extends")))
    own = definition.get("pvps", [])
    return {**parent, **definition, "pvps": own + parent["pvps"] if isinstance(own, list) else own}
