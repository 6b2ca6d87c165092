"""Atomic writes, folder locks, and the checks on every output that a user names."""

import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from flagprompt.errors import FlagpromptError

_PARTIAL, _LOCK = ".flagprompt-partial-", ".lock"
# A run's manifest, tensors, weights and checkpoints, in whichever folder they lie.
_RUN_FILE = re.compile(
    r"/(flagprompt\.json$|[a-z]+-[0-9a-f]{12}\.safetensors$|model-[0-9a-f]{12}(/|$)|checkpoints/(step-\d{8}|teachers)/)"
)


@dataclass(frozen=True)
class Output:
    """A file or a folder that a user asked for. Making one checks it, so make it before the work starts.

    Nothing that exists is replaced without `overwrite`. Even with it, a run's own file is never replaced, nor is
    one of the `inputs`: files, folders of files, or - for standard input. A folder that is empty counts as new.
    """

    path: Path
    overwrite: bool = False
    inputs: Iterable[str | Path | None] = ()
    is_folder: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(self.inputs))
        self.check()

    def check(self) -> None:
        path, target = self.path, _resolved(self.path)
        if _is_runs_own(path):
            raise FlagpromptError(f"{path} is a run's own file; write to another")
        if path.exists() and path.is_dir() != self.is_folder:
            raise FlagpromptError(f"{path} is a folder" if path.is_dir() else f"{path} is a file, not a folder")
        if path.exists() and any(os.path.samestat(path.stat(), read) for read in _statuses(self.inputs)):
            raise FlagpromptError(f"{path} is the input file; write to another")
        if _is_stream(path):
            return
        if target.is_symlink() or path.is_block_device() or path.is_socket():
            raise FlagpromptError(f"{path} is not a file that can be written")
        if (path.is_file() or _holds_anything(path)) and not self.overwrite:
            raise FlagpromptError(f"{path} is already there; use another name, or replace it with --overwrite")
        folder = target if target.is_dir() else next(parent for parent in target.parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise FlagpromptError(f"{path} can't be written: {folder} is not a writable folder")

    def writing(self) -> AbstractContextManager[Path]:
        """As `atomic`, with the checks made again at the last moment: the file may have appeared meanwhile."""
        return _staged(self.path, self._commit)

    def _commit(self, partial: Path, path: Path) -> None:
        self.check()
        if _is_stream(path) or (path.exists() and path.stat().st_nlink > 1):
            _copy_into(partial, path)  # a rename would take the pipe's place, or part the file from its other names
        else:
            _rename(partial, path)


def atomic(destination: Path) -> AbstractContextManager[Path]:
    """Yield a path at which to write a file or a folder. It becomes `destination` once it is safely on disk.

    New files get the umask's mode, a replaced file keeps its own, and a symbolic link is written through.
    """
    return _staged(destination, _rename)


@contextmanager
def _staged(destination: Path, commit: Callable[[Path, Path], None]) -> Iterator[Path]:
    with scratch(Path(tempfile.gettempdir()) if _is_stream(destination) else _resolved(destination).parent) as folder:
        partial, usual = folder / f"new{destination.suffix}", folder / "usual"
        usual.touch()  # shows what the umask gives, which can't be read without changing it
        yield partial
        for path in [partial, *partial.rglob("*")]:
            if path.is_file() and not path.is_symlink():
                flush(path)
                _take_permissions(path, usual)  # safetensors writes 0600
        commit(partial, destination)


def _rename(partial: Path, destination: Path) -> None:
    if destination.exists():
        _take_permissions(partial, destination)
    partial.replace(_resolved(destination))


def _copy_into(partial: Path, destination: Path) -> None:
    is_file = destination.is_file()
    with partial.open("rb") as source, destination.open("rb+" if is_file else "wb") as file:
        if is_file and hasattr(os, "posix_fallocate") and (size := partial.stat().st_size):
            os.posix_fallocate(file.fileno(), 0, size)  # a full disk shows before the old content is touched
        shutil.copyfileobj(source, file)
        if is_file:
            file.truncate()


def _take_permissions(path: Path, model: Path) -> None:
    status = model.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.chown(path, owner, group)
    with suppress(OSError):  # some file systems have no modes
        path.chmod(stat.S_IMODE(status.st_mode))


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links


def _is_stream(path: Path) -> bool:
    """A pipe or a terminal holds nothing that a write could lose."""
    return path.is_fifo() or path.is_char_device()


def _is_runs_own(path: Path) -> bool:
    return any(_RUN_FILE.search(name.as_posix()) for name in (path.absolute(), _resolved(path)))


def _holds_anything(path: Path) -> bool:
    return path.is_dir() and any(each.name != _LOCK and not each.name.startswith(_PARTIAL) for each in path.iterdir())


def _statuses(inputs: Iterable[str | Path | None]) -> Iterator[os.stat_result]:
    for path in map(Path, filter(None, inputs)):
        inside = list(path.rglob("*")) if path.is_dir() else []
        # A run's folder may hold the user's files too, which no command reads.
        for file in [path, *(filter(_is_runs_own, inside) if path / "flagprompt.json" in inside else inside)]:
            with suppress(OSError):  # such as a hub name, which is no file
                yield os.fstat(0) if str(file) == "-" else file.stat()


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A private folder for work in progress. Its lock keeps `sweep` away, and the system frees it if the job dies."""
    from filelock import FileLock

    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        while True:
            folder = parent / scratch_name()
            stack.callback(_delete, folder)
            folder.mkdir(mode=0o700)
            try:
                stack.enter_context(FileLock(folder / _LOCK))
            except NotImplementedError:  # on a file system with no locks, a sweep deletes no folder either
                break
            except FileExistsError, FileNotFoundError:  # a sweep took the folder before it was locked
                continue
            if (folder / _LOCK).exists():
                break
        yield folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other jobs out of a folder. The system frees the lock if the process dies."""
    from filelock import FileLock, Timeout

    if folder.exists() and not folder.is_dir():
        raise FlagpromptError(f"{folder} is a file, not a folder")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / _LOCK).is_dir() or ((folder / _LOCK).exists() and (folder / _LOCK).stat().st_size):
        raise FlagpromptError(f"{folder} has a .lock that is not a run's; use another folder")
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise FlagpromptError(f"another job is writing to {folder}") from None
    try:
        sweep(folder)
        yield
    finally:
        if is_new and [path.name for path in folder.iterdir()] == [_LOCK]:
            discard(folder)
        lock.release()


def flush(path: Path) -> None:
    """Make sure that a file's content is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def scratch_name() -> str:
    """A new name for a temporary file or folder, of the form that `sweep` deletes."""
    return f"{_PARTIAL}{uuid.uuid4().hex}"


def discard(path: Path) -> None:
    """Delete a folder so that a kill leaves it whole or gone, never half there."""
    if path.exists():
        _delete(path.replace(path.with_name(scratch_name())))


def sweep(folder: Path) -> None:
    """Delete what killed jobs left in a folder, and nothing that a live one is writing."""
    from filelock import FileLock

    for path in list(folder.glob(f"{_PARTIAL}*")):
        with suppress(OSError, NotImplementedError):  # it is locked, another user's, or gone already
            if path.is_dir():
                with FileLock(path / _LOCK, blocking=False):
                    path = path.replace(path.with_name(scratch_name()))
            _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)  # a sweep may be deleting it too
    else:
        path.unlink(missing_ok=True)
