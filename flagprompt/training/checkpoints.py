"""Checkpoints for resuming, in a run folder's `checkpoints/`.

Each is a folder with `progress.json` and safetensors files. Every tensor is stored unsharded, by the one rank that owns
it, so a checkpoint can be resumed on any number of ranks.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.training.engine import STATE_KEYS, Engine
from flagprompt.training.settings import FORMAT
from flagprompt.utils.storage import atomic, discard, flush, sweep

_BYTES_IN_A_FILE = 2**27  # about as much as a rank holds in host memory while it saves


class Progress(msgspec.Struct, kw_only=True):
    """The loop's state after a step. It is stored as `progress.json`."""

    settings: dict[str, Any]
    format: int = FORMAT
    step: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    fitted_in_a_row: int = 0  # steps whose loss was below the schedule's `fitted_loss`
    recent_losses: list[float] = []  # since the last log line
    history: list[dict[str, Any]] = []
    best_step: int | None = None
    best_rank: tuple[float, float] | None = None  # the best step's dev metric and negated loss; higher is better
    engine: dict[str, Any] = {}  # its counters
    files: list[str] = []  # the checkpoint's safetensors files


class Checkpoints:
    """The checkpoints of one run folder, of which the latest `keep` stay."""

    def __init__(self, run_folder: Path, keep: int) -> None:
        self._folder, self._keep = run_folder / "checkpoints", keep
        if self._folder.exists() and not self._folder.is_dir():
            raise FlagpromptError(
                f"{self._folder} is a file, where training would keep a folder; use another run folder"
            )

    def _all(self) -> list[Path]:
        """Oldest first. The folder may hold other programs' checkpoints too."""
        return sorted(filter(_is_checkpoint, self._folder.glob("step-*")))

    def _path(self, progress: Progress) -> Path:
        """The folder for this step. It gets a suffix where another program's checkpoint has the usual name."""
        usual, other = (self._folder / f"step-{progress.step:08d}{end}" for end in ("", "-flagprompt"))
        return other if other.exists() or (os.path.lexists(usual) and not _is_checkpoint(usual)) else usual

    def show_life(self) -> None:
        """A heartbeat: touch the run folder, to tell a job that waits for it that this one is still training."""
        with suppress(OSError):
            os.utime(self._folder.parent)

    def latest(self) -> Progress | None:
        if not (found := self._all()):
            return None
        with _reading(found[-1]):
            progress = msgspec.json.decode((found[-1] / "progress.json").read_bytes(), type=Progress)
        if progress.format > FORMAT:
            raise FlagpromptError(f"{found[-1]} has format {progress.format}, and this flagprompt reads up to {FORMAT}")
        return progress

    def restore(self, engine: Engine, progress: Progress) -> None:
        folder, owners = self._path(progress), engine.owners()
        with _reading(folder):
            file_of: dict[str, Path] = {}
            for name in progress.files:
                with safe_open(folder / Path(name).name, "pt") as file:
                    file_of |= dict.fromkeys(file.keys(), folder / Path(name).name)
            if lacking := [name for name in owners if f"{name}/weight" not in file_of]:
                # As with IA3 on Phi-3, which format 2 didn't give to attention.
                raise FlagpromptError(f"{folder} didn't train {lacking[0]}; start again with --overwrite")
            for name, owner in owners.items():
                optional = [key for key in STATE_KEYS[1:] if f"{name}/{key}" in file_of]
                keeps_best = progress.best_step is not None and owner == engine.ranks.rank
                for key in ["weight", *optional, *(["best"] if keeps_best else [])]:
                    # The file is opened anew each time, since an open file keeps all that was read from it in memory.
                    with safe_open(file_of[f"{name}/{key}"], "pt") as file:
                        value = file.get_tensor(f"{name}/{key}")
                        if key == "best":
                            engine.best[name] = value.clone()
                        else:
                            engine.write(name, key, value)
        engine.set_counters(progress.engine)

    def save(self, engine: Engine, progress: Progress) -> None:
        ranks = engine.ranks
        with ranks.main_holds(lambda: self._new(progress)) as folder:
            writer = _Writer(folder, ranks.rank)
            for name, owner in engine.owners().items():
                values = {key: engine.read(name, key) for key in STATE_KEYS} | {"best": engine.best.get(name)}
                if owner == ranks.rank:
                    writer.add({f"{name}/{key}": value for key, value in values.items() if value is not None})
            progress.files = [name for names in ranks.everywhere(writer.close) for name in names]
            progress.engine = engine.get_counters()

    @contextmanager
    def _new(self, progress: Progress) -> Iterator[Path]:
        """A folder that becomes the checkpoint once all of it is written."""
        with atomic(self._path(progress)) as partial:
            partial.mkdir()
            yield partial
            (partial / "progress.json").write_bytes(msgspec.json.encode(progress))
        for old in self._all()[: -self._keep]:
            discard(old)

    def sweep(self) -> None:
        """Delete the partial checkpoints that a killed job left."""
        sweep(self._folder)

    def clear(self) -> None:
        for path in self._all():
            discard(path)


def _is_checkpoint(path: Path) -> bool:
    is_named = re.fullmatch(r"step-\d{8}(-flagprompt)?", path.name)
    return bool(is_named) and any(path.glob("rank-*-part-*.safetensors"))


class _Writer:
    """Writes one rank's files. An error is held until `close`, as the other ranks need this one to gather tensors."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._pending: dict[str, Tensor] = {}
        self._names: list[str] = []
        self._failure: Exception | None = None

    def add(self, tensors: dict[str, Tensor]) -> None:
        self._pending |= {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        if sum(tensor.nbytes for tensor in self._pending.values()) >= _BYTES_IN_A_FILE:
            self._write()

    def _write(self) -> None:
        pending, self._pending = self._pending, {}
        if pending and self._failure is None:
            self._names.append(f"rank-{self._rank}-part-{len(self._names)}.safetensors")
            try:
                save_file(pending, self._folder / self._names[-1])
                flush(self._folder / self._names[-1])
            except (OSError, SafetensorError) as error:
                self._failure = error

    def close(self) -> list[str]:
        self._write()
        if self._failure is not None:
            raise FlagpromptError(f"a checkpoint can't be written to {self._folder.parent}: {self._failure}")
        return self._names


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, KeyError, msgspec.DecodeError) as error:
        raise FlagpromptError(
            f"{folder} is damaged ({first_line(error)}); delete it to resume from the one before"
        ) from None
