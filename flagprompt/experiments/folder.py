"""An experiment's folder: its stored cells, and its reports, which replace only what an experiment wrote there."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from flagprompt.errors import FlagpromptError
from flagprompt.experiments.cells import Result
from flagprompt.experiments.identities import weights_of
from flagprompt.predictors.runs.manifest import MANIFEST
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import Output, atomic, discard, sweep

_FIRST_REPORTS = ("results.json", "results.csv", "results.md", "learning-curves.png", "patterns.png")  # of 0.1.0
_REPORTS = (*_FIRST_REPORTS, "results.tex")
_SUBFOLDERS = ("cells", "trials", "predictions", "unfinished", "runs", "tensorboard")
_LOCKS = ".flagprompt-locks"
# The hash of each report ever written here, by which one that a user made or edited is told apart.
_RECORD = ".flagprompt-reports"


@dataclass(frozen=True)
class ExperimentFolder:
    """The output folder, which several shards may share. `inputs` are the experiment's files, never to be replaced."""

    path: Path
    overwrite: bool
    inputs: Sequence[Path]
    _weights_of: Callable[[str], str | None] = field(default_factory=lambda: cache(weights_of), init=False)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Wait for the lock on the reports or on a cell. The system frees it if the process dies."""
        (self.path / _LOCKS).mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / _LOCKS / name)
        try:
            lock.acquire(blocking=name == "reports")
        except Timeout:
            log.info("waiting for the job that is running the cell %s", name)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def check(self, planned: Sequence[Result]) -> None:
        """Raise if this experiment can't be written here without a loss. A folder that is refused is left as it was."""
        try:
            self._check(planned)
        except FlagpromptError:
            if not (self.path / _LOCKS).is_dir():
                raise
            with self.lock("reports"):  # another shard may have been half way through writing them
                self._check(planned)

    def _check(self, planned: Sequence[Result]) -> None:
        for path in (self.path, *(self.path / name for name in _SUBFOLDERS)):
            if path.exists() and not path.is_dir():
                raise FlagpromptError(f"{path} is a file, not a folder")
        earlier, is_recorded = self.reported(), (self.path / _RECORD).exists()
        for name in _REPORTS:
            self._output(name, is_kept_aside=bool(earlier) and not is_recorded and name in _FIRST_REPORTS)
        if self.overwrite:
            return
        if earlier and all(_values(earlier, name).isdisjoint(_values(planned, name)) for name in ("task", "key")):
            raise FlagpromptError(
                f"{self.path} holds the reports of an experiment on other tasks; "
                "use another folder, or replace them with --overwrite"
            )
        entries = [entry for name in _SUBFOLDERS for entry in (self.path / name).glob("[!.]*")]
        if entries and not (is_recorded or any(re.fullmatch("[0-9a-f]{16,}", entry.stem) for entry in entries)):
            raise FlagpromptError(
                f"{entries[0].parent} is already there, and no experiment made it; "
                "use another folder, or write into it with --overwrite"
            )

    def open(self, planned: Sequence[Result]) -> None:
        """Clear what a killed job left, and mark the folder as an experiment's."""
        with self.lock("reports"):
            self._check(planned)
            for name in ("", *_SUBFOLDERS):
                sweep(self.path / name)
            if not (self.path / _RECORD).exists():
                if self.reported():
                    self._keep_aside()
                (self.path / _RECORD).touch()

    def stored(self, kind: Literal["cells", "trials"], key: str) -> dict[str, Any] | None:
        """What was stored under the key, unless it is damaged, or a model that the key doesn't cover has changed."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            content = json.loads((self.path / kind / f"{key}.json").read_bytes())
            others = content["other_models"].items()
            if content["key"] == key and all(known and known == self._weights_of(name) for name, known in others):
                return content
        return None

    def store(self, kind: Literal["cells", "trials"], key: str, content: Mapping[str, Any]) -> None:
        with atomic(self.path / kind / f"{key}.json") as partial:
            partial.write_text(json.dumps(content), encoding="utf-8")

    def predictions(self, key: str) -> Path:
        return self.path / "predictions" / f"{key}.jsonl"

    def store_predictions(self, key: str, rows: Iterable[Mapping[str, Any]]) -> None:
        with atomic(self.predictions(key)) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")

    def unfinished(self, key: str) -> Path:
        """Where a cell's runs and checkpoints are until it is done."""
        return self.path / "unfinished" / key

    def has_runs(self, key: str) -> bool:
        return any((self.path / "runs" / key / name / MANIFEST).exists() for name in ("", "split-1"))

    def keep_runs(self, key: str, runs: Sequence[Path]) -> None:
        """Move a finished cell's run, or its run for each split, to `runs`, and leave their checkpoints behind."""
        if self.has_runs(key) or not all((run / MANIFEST).exists() for run in runs):  # a user's method may write none
            return
        for run in runs:
            discard(run / "checkpoints")
        with atomic(self.path / "runs" / key) as partial:
            for number, run in enumerate(runs, 1):
                place = partial / f"split-{number}" if len(runs) > 1 else partial
                place.parent.mkdir(exist_ok=True)
                shutil.move(run, place)

    def write_reports(self, contents: Mapping[str, bytes]) -> None:
        """Write the reports, by name. Any other report that an earlier call wrote is out of date, and is deleted.

        The caller holds the lock on the reports.
        """
        self._record(contents.values())  # first, so that a kill leaves no report unknown
        for name in _REPORTS:
            if name in contents:
                with self._output(name).writing() as partial:
                    partial.write_bytes(contents[name])
            elif self._is_as_written(name):
                (self.path / name).unlink()

    def _output(self, name: str, is_kept_aside: bool = False) -> Output:
        return Output(self.path / name, self.overwrite or is_kept_aside or self._is_as_written(name), self.inputs)

    def _is_as_written(self, name: str) -> bool:
        report = self.path / name
        return report.is_file() and _hash(report.read_bytes()) in self._recorded()

    def _recorded(self) -> set[str]:
        record = self.path / _RECORD
        return set(record.read_text(encoding="ascii").split()) if record.exists() else set()

    def _record(self, contents: Iterable[bytes]) -> None:
        hashes = self._recorded().union(map(_hash, contents))
        with atomic(self.path / _RECORD) as partial:
            partial.write_text("\n".join(sorted(hashes)), encoding="ascii")

    def reported(self) -> list[Result]:
        """The cells in results.json, if that is an experiment's."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            results = json.loads((self.path / "results.json").read_bytes())
            if all(result.keys() >= {"task", "key", "status", "training_metrics"} for result in results):
                return list(results)
        return []

    def _keep_aside(self) -> None:
        """Back up the reports of a folder that has no record of their hashes, since they may have been edited."""
        reports = {name: (self.path / name).read_bytes() for name in _FIRST_REPORTS if (self.path / name).is_file()}
        copies = self.path / f"earlier-reports-{_hash(b''.join(reports.values()))[:8]}"
        if not copies.exists():
            with atomic(copies) as partial:
                partial.mkdir()
                for name in reports:
                    shutil.copy2(self.path / name, partial)
        self._record(reports.values())
        log.info("the reports that were here are kept in %s", copies)


def _values(results: Sequence[Result], name: str) -> set[Any]:
    return {result[name] for result in results}


def _hash(content: bytes) -> str:
    return sha256(content).hexdigest()
