"""Resume state, in a run folder's `checkpoints/`."""

import re
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.storage import atomic, discard, sweep
from flagprompt.training.engine import Engine

FORMAT = 1


class Progress(msgspec.Struct, kw_only=True):
    """What the loop knows after a step."""

    settings: dict[str, Any]
    format: int = FORMAT
    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    recent_losses: list[float] = []
    history: list[dict[str, Any]] = []
    best_step: int | None = None
    best_rank: tuple[float, float] | None = None


class Checkpoints:
    def __init__(self, run_folder: Path, keep: int) -> None:
        self._folder, self._keep = run_folder / "checkpoints", keep

    def _all(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self._folder.glob("step-*") if re.fullmatch(r"step-\d{8}", path.name)]
        return sorted(found)

    def latest(self) -> Progress | None:
        if not (found := self._all()):
            return None
        try:
            progress = msgspec.json.decode((found[-1] / "progress.json").read_bytes(), type=Progress)
        except (OSError, msgspec.DecodeError) as error:
            raise _damaged(found[-1], error) from None
        if progress.format != FORMAT:
            raise FlagpromptError(
                f"{found[-1]} has format {progress.format}, and this flagprompt reads format {FORMAT}"
            )
        return progress

    def restore(self, engine: Engine, progress: Progress) -> dict[str, Tensor] | None:
        """Load a checkpoint into the engine, and return the best weights up to it."""
        folder = self._path(progress)
        try:
            engine.load(folder)
            return None if progress.best_step is None else load_file(folder / "best.safetensors")
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise _damaged(folder, error) from None

    def save(self, engine: Engine, progress: Progress, best: dict[str, Tensor] | None) -> None:
        sweep(self._folder)
        try:
            with atomic(self._path(progress)) as partial:
                partial.mkdir()
                engine.save(partial)
                if best is not None:
                    save_file(
                        {name: tensor.contiguous() for name, tensor in best.items()}, partial / "best.safetensors"
                    )
                (partial / "progress.json").write_bytes(msgspec.json.encode(progress))
        except (OSError, SafetensorError) as error:
            raise FlagpromptError(f"a checkpoint can't be written to {self._folder}: {error}") from None
        for old in self._all()[: -self._keep]:
            discard(old)

    def clear(self) -> None:
        for path in self._all():
            discard(path)

    def _path(self, progress: Progress) -> Path:
        return self._folder / f"step-{progress.step:08d}"


def _damaged(folder: Path, error: Exception) -> FlagpromptError:
    return FlagpromptError(f"{folder} is damaged ({first_line(error)}); delete it to resume from the one before")
