"""Writes that either happen whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PARTIAL = ".flagprompt-partial-"


@contextmanager
def atomic(destination: Path) -> Iterator[Path]:
    """Yield a path at which to write a file or a folder. It becomes `destination` once it is safely on disk."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(scratch_name() + destination.suffix)
    try:
        yield partial
        for path in [partial, *partial.rglob("*")]:
            if path.is_file():
                flush(path)
        partial.replace(destination)
    finally:
        _delete(partial)


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def scratch_name() -> str:
    """A new name that `sweep` knows for its own."""
    return f"{_PARTIAL}{uuid.uuid4().hex}"


def discard(path: Path) -> None:
    """Delete a folder so that a kill leaves it whole or gone, never half there."""
    if path.exists():
        _delete(path.replace(path.with_name(scratch_name())))


def sweep(folder: Path) -> None:
    """Delete what killed writes left in a folder."""
    for path in folder.glob(f"{_PARTIAL}*"):
        _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
