"""Tells whether a method's code or a model's weights have changed since a result was stored."""

import inspect
import marshal
import re
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import flagprompt
from flagprompt.errors import FlagpromptError
from flagprompt.models.loading import fingerprint
from flagprompt.utils.hub import fetch


@cache
def own_code() -> str:
    """Of this package, less its commands and reports, and of the libraries that do its arithmetic."""
    root = Path(flagprompt.__file__).parent
    files = sorted(
        path for path in root.rglob("*.py") if path.parent.name != "cli" and path.stem not in ("reports", "plots")
    )
    libraries = " ".join(version(name) for name in ("torch", "transformers", "peft"))
    return sha256(b"".join([libraries.encode(), *(path.read_bytes() for path in files)])).hexdigest()[:16]


def code_of(method: Any) -> list[str]:
    """The whole file that defines a function, since a loss is often a class beside it, and the values bound to it."""
    if isinstance(method, partial):
        return [*code_of(method.func), _described([method.args, method.keywords])]
    function = method if inspect.isfunction(method) else type(method).__call__
    parts = [function.__qualname__, _described(getattr(method, "__dict__", {})), _described(function.__defaults__)]
    parts += [_described(cell.cell_contents) for cell in function.__closure__ or ()]
    with suppress(OSError):
        return [*parts, Path(function.__code__.co_filename).read_text(encoding="utf-8")]
    # Code typed into a notebook has no file, so the classes and functions that it names stand in.
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    members = [function, *named, *(member for each in named if inspect.isclass(each) for member in vars(each).values())]
    return parts + [
        marshal.dumps(each.__code__, 2).hex() if inspect.isfunction(each) else _described(each) for each in members
    ]


def _described(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def weights_of(name: str) -> str | None:
    """The hub's revision or a folder's fingerprint, with no download of weights. None if it can't be found."""
    try:
        source = fetch(name, weights=False)
        return source.revision or fingerprint(source.folder)
    except (FlagpromptError, OSError):
        return None
