"""Locks the run folder for a training, and decides whether to start, to resume, or to refuse what it holds."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from msgspec import structs

from flagprompt.errors import FlagpromptError, listing
from flagprompt.options import TrainingOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.runs.manifest import MANIFEST, read_manifest
from flagprompt.training.checkpoints import Checkpoints, Progress
from flagprompt.training.settings import UNKNOWN, differences
from flagprompt.training.stopping import Stopped
from flagprompt.utils.launch import current_launch
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import locked, scratch_name

_SECONDS_TO_APPEAR = 5  # network file systems show a new file late
_SECONDS_BETWEEN_TRIES = 0.25
_MOST_HEARTBEATS = 3  # a job that touches the folder more often than this is training, not just saving and stopping
_MAY_CHANGE = ["micro_batch_size"]  # on resuming, as a smaller one is how a job that ran out of memory goes on
_REPLACE = "use another folder, or replace it with --overwrite"

_locks_kept: list[int] = []  # file descriptors


@dataclass(frozen=True)
class Workspace:
    """A locked run folder, and the state that training starts from. With no `save_dir`, the first two are None."""

    folder: Path | None
    checkpoints: Checkpoints | None
    start: Progress | None  # None if the folder holds this training, finished


def wait_for_last_save(options: TrainingOptions) -> None:
    """With `resume`, wait for a stopping job to finish its save and free the folder. One that trains on is an error.

    This comes before the ranks connect, because the old job still holds their port and their devices.
    """
    while _locks_kept:  # this program caught its own stop, and goes on
        os.close(_locks_kept.pop())
    if not options.resume or options.save_dir is None or not _is_locked(folder := Path(options.save_dir)):
        return
    log.info("waiting for the job that holds %s to stop", folder)
    deadline, times = time.monotonic() + options.rank_timeout, set()
    while _is_locked(folder):
        with suppress(OSError):
            times.add(folder.stat().st_mtime_ns)
        if len(times) > _MOST_HEARTBEATS or time.monotonic() > deadline:
            raise FlagpromptError(f"another job is writing to {folder}")
        time.sleep(_SECONDS_BETWEEN_TRIES)


def _is_locked(folder: Path) -> bool:
    try:
        with FileLock(folder / ".lock", blocking=False) if (folder / ".lock").exists() else nullcontext():
            return False
    except Timeout:
        return True


@contextmanager
def open_workspace(ranks: Ranks, settings: dict[str, Any], options: TrainingOptions) -> Iterator[Workspace]:
    """Hold the run folder for the block, after checking that all ranks see it and have the same settings."""
    differing = {
        name for other in ranks.gather(settings) for name in other | settings if other.get(name) != settings.get(name)
    }
    if differing:
        raise FlagpromptError(f"the ranks were given different settings: {listing(sorted(differing))}")
    if options.save_dir is None:
        yield Workspace(None, None, Progress(settings=settings))
        return
    folder = Path(options.save_dir)
    with ranks.main_holds(lambda: _locked_until_exit_if_stopped(folder)):
        _check_shared(ranks, folder)
        checkpoints = Checkpoints(folder, options.keep_checkpoints)
        ranks.on_main(checkpoints.sweep)
        start = ranks.on_main(lambda: _starting_point(folder, checkpoints, settings, options))
        yield Workspace(folder, checkpoints, start)


@contextmanager
def _locked_until_exit_if_stopped(folder: Path) -> Iterator[None]:
    """Lock the folder. A stopped launched job keeps the lock until it exits, as the next job needs its port."""
    try:
        with locked(folder):
            yield
    except Stopped:
        if current_launch() is not None:
            import fcntl  # launched jobs run on Linux

            with suppress(OSError):
                _locks_kept.append(os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666))
                fcntl.flock(_locks_kept[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        raise


def _check_shared(ranks: Ranks, folder: Path) -> None:
    if ranks.size == 1:
        return
    name = ranks.on_main(scratch_name)
    ranks.on_main((folder / name).touch)
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not (is_seen := any(folder.glob(name))) and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(ranks.gather(is_seen)) if not sees]
    ranks.on_main((folder / name).unlink)
    if blind:
        raise FlagpromptError(
            f"rank {listing(blind)} doesn't see rank 0's {folder}; all nodes must share the run folder"
        )


def _starting_point(
    folder: Path, checkpoints: Checkpoints, settings: dict[str, Any], options: TrainingOptions
) -> Progress | None:
    """The state to start from, or None if the run is finished. Nothing is replaced without `overwrite`."""
    fresh = Progress(settings=settings)
    if options.overwrite and not options.resume:
        return fresh
    changed = None
    if (folder / MANIFEST).exists():
        training = read_manifest(folder).training or {}
        changed = differences(training.get("settings", {}), training.get("format", 1), settings)
        if not changed and options.resume:
            return None
        if not changed:
            raise FlagpromptError(f"{folder} already holds this run; {_REPLACE}")
    if (latest := checkpoints.latest()) is not None:
        unlike = differences(latest.settings, latest.format, settings)
        # A finished run with another micro-batch size is another run, so its checkpoints aren't resumed either.
        is_of_finished_run = changed == _MAY_CHANGE and not (options.overwrite and not unlike)
        if unlike in ([], _MAY_CHANGE) and not is_of_finished_run:
            if options.resume:
                return structs.replace(latest, settings=settings)
            raise FlagpromptError(
                f"{folder} holds this training, stopped after step {latest.step}; go on with --resume, "
                "or start again with --overwrite"
            )
        changed = changed or unlike
    if changed is None or options.overwrite:
        return fresh
    if unknown := [name for name in changed if settings.get(name) == UNKNOWN]:
        raise FlagpromptError(
            f"{folder} holds a run that can't be compared with this one, whose {listing(unknown)} holds something "
            f"that can't be pickled, such as an open file; {_REPLACE}"
        )
    raise FlagpromptError(f"{folder} holds a run with other settings ({listing(changed, 6)}); {_REPLACE}")
