"""The run folder during a training: locked, shared by all ranks, and never silently replaced."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, listing
from flagprompt.options import TrainingOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.runs.manifest import MANIFEST, read_manifest
from flagprompt.predictors.runs.save import locked
from flagprompt.training.checkpoints import Checkpoints, Progress
from flagprompt.utils.storage import scratch_name

_SECONDS_TO_APPEAR = 5  # network file systems show a new file late


@dataclass(frozen=True)
class Workspace:
    folder: Path | None
    checkpoints: Checkpoints | None
    start: Progress | None  # None if the folder holds this training, finished


@contextmanager
def open_workspace(ranks: Ranks, settings: dict[str, Any], options: TrainingOptions) -> Iterator[Workspace]:
    differing = {
        name for other in ranks.gather(settings) for name in other | settings if other.get(name) != settings.get(name)
    }
    if differing:
        raise FlagpromptError(f"the ranks were given different settings: {listing(sorted(differing))}")
    if options.save_dir is None:
        yield Workspace(None, None, Progress(settings=settings))
        return
    folder = Path(options.save_dir)
    with ranks.main_holds(lambda: locked(folder)):
        _check_shared(ranks, folder)
        checkpoints = Checkpoints(folder, options.keep_checkpoints)
        ranks.on_main(checkpoints.sweep)
        yield Workspace(
            folder, checkpoints, ranks.on_main(lambda: _starting_point(folder, checkpoints, settings, options))
        )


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
    """Where training starts in this folder. Other work is replaced only on `overwrite`."""
    fresh = Progress(settings=settings)
    if options.overwrite and not options.resume:
        return fresh
    finished = None
    if (folder / MANIFEST).exists():
        finished = (read_manifest(folder).training or {}).get("settings", {})
    if finished == settings and options.resume:
        return None
    latest = checkpoints.latest()
    if latest is not None and latest.settings == settings and finished != settings:
        if options.resume:
            return latest
        raise FlagpromptError(
            f"{folder} holds this training, stopped after step {latest.step}; go on with --resume, "
            "or start again with --overwrite"
        )
    for other in (finished, None if latest is None else latest.settings):
        if other is not None and other != settings and not options.overwrite:
            changed = [name for name in {**settings, **other} if settings.get(name) != other.get(name)]
            raise FlagpromptError(
                f"{folder} holds a run with other settings ({listing(changed, 6)}); "
                "use another folder, or replace it with --overwrite"
            )
    return fresh
