"""An experiment's folder: its stored cells, and its reports, which replace only what an experiment wrote there."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError
from flagprompt.experiments.reports import Result
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import Output, atomic, sweep

_REPORTS = ("results.json", "results.csv", "results.md", "learning-curves.png", "patterns.png")
_SUBFOLDERS = ("cells", "runs", "tensorboard")
# The hash of each report ever written here, by which one that a user made or edited is told apart.
_RECORD = ".flagprompt-reports"


@dataclass(frozen=True)
class ExperimentFolder:
    """The output folder. `inputs` are the experiment's own files, which are never replaced."""

    path: Path
    overwrite: bool
    inputs: Sequence[Path]

    def check(self, planned: Sequence[Result]) -> None:
        """Raise if this experiment can't be written here without a loss."""
        for path in (self.path, *(self.path / name for name in _SUBFOLDERS)):
            if path.exists() and not path.is_dir():
                raise FlagpromptError(f"{path} is a file, not a folder")
        earlier, is_recorded = self._reported(), (self.path / _RECORD).exists()
        for name in _REPORTS:
            self._output(name, is_kept_aside=bool(earlier) and not is_recorded)
        if self.overwrite:
            return
        if earlier and all(_values(earlier, name).isdisjoint(_values(planned, name)) for name in ("task", "key")):
            raise FlagpromptError(
                f"{self.path} holds the reports of an experiment on other tasks; "
                "use another folder, or replace them with --overwrite"
            )
        entries = [entry for name in _SUBFOLDERS for entry in (self.path / name).glob("[!.]*")]
        if entries and not (is_recorded or any(re.fullmatch("[0-9a-f]{16}", entry.stem) for entry in entries)):
            raise FlagpromptError(
                f"{entries[0].parent} is already there, and no experiment made it; "
                "use another folder, or write into it with --overwrite"
            )

    def open(self) -> None:
        """Clear what a killed job left, and mark the folder as an experiment's. The caller holds its lock."""
        for name in ("cells", "runs"):
            sweep(self.path / name)
        if not (self.path / _RECORD).exists():
            if self._reported():
                self._keep_aside()
            (self.path / _RECORD).touch()

    def run(self, key: str) -> Path:
        return self.path / "runs" / key

    def stored(self, key: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, ValueError):  # a damaged cell runs again
            if isinstance(content := json.loads(self._cell(key).read_bytes()), dict):
                return content
        return None

    def store(self, key: str, content: Mapping[str, Any]) -> None:
        with atomic(self._cell(key)) as partial:
            partial.write_text(json.dumps(content), encoding="utf-8")

    def write_reports(self, contents: Mapping[str, bytes]) -> None:
        """Write the reports, by name. Any other report that an earlier call wrote is out of date, and is deleted."""
        self._record(contents.values())  # first, so that a kill leaves no report unknown
        for name in _REPORTS:
            if name in contents:
                with self._output(name).writing() as partial:
                    partial.write_bytes(contents[name])
            elif self._is_as_written(name):
                (self.path / name).unlink()

    def _cell(self, key: str) -> Path:
        return self.path / "cells" / f"{key}.json"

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

    def _reported(self) -> list[Result]:
        """The cells in results.json, if that is an experiment's."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            results = json.loads((self.path / "results.json").read_bytes())
            if all(result.keys() >= {"task", "key", "status", "training_metrics"} for result in results):
                return list(results)
        return []

    def _keep_aside(self) -> None:
        """Back up the reports of a folder that has no record of their hashes, since they may have been edited."""
        reports = {name: (self.path / name).read_bytes() for name in _REPORTS if (self.path / name).is_file()}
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
