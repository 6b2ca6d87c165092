"""The libraries that an export needs: flagprompt's own dependencies, less those that run torch models."""

import re
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from flagprompt.errors import FlagpromptError, listing
from flagprompt.utils.storage import Output

_NAMES = ("requirements.txt", "requirements-flagprompt.txt")
_HEADER = "# Written by flagprompt export, which replaces this file when it exports here again.\n"
_EXTRAS = {"onnx", "plots", "serve"}
_ONLY_WITH_TORCH = {"accelerate", "deepspeed", "hjson", "onnxscript", "peft", "psutil", "torch"}
_BROUGHT_BY_TORCH = {"jinja2"}  # for chat templates


def runtime_requirements() -> str:
    """A requirements file for `predict`, `evaluate`, `suggest` and `serve`, at the versions that are installed."""
    lines = []
    for declared in {*(requires("flagprompt") or []), *_BROUGHT_BY_TORCH}:
        name, extra = re.split(r"[^\w.-]", declared)[0], re.search(r"extra == .(\w+)", declared)
        if name not in _ONLY_WITH_TORCH and (extra is None or extra[1] in _EXTRAS):
            try:
                lines.append(f"{name}=={version(name).partition('+')[0]}\n")
            except PackageNotFoundError:  # an extra that isn't installed here
                lines.append(declared.partition(";")[0] + "\n")
    return _HEADER + "".join(sorted(set(lines)))


def requirements_file(folder: Path) -> Output:
    """A project's own requirements.txt is never replaced: the export's then takes another name."""
    for path in (folder / name for name in _NAMES):
        if not path.exists() or (path.is_file() and path.read_bytes().startswith(_HEADER.strip().encode())):
            return Output(path, overwrite=True)
    raise FlagpromptError(f"{folder} has {listing(_NAMES)}, and no export wrote them; use another folder")
