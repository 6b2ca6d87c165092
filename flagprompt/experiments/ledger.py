"""Gathers the results of a job's own cells and of the other shards', and writes the reports from them."""

from contextlib import suppress

from flagprompt.errors import FlagpromptError
from flagprompt.experiments.cells import Cell, Result
from flagprompt.experiments.folder import ExperimentFolder
from flagprompt.experiments.plots import plots
from flagprompt.experiments.reports import reports
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import discard


class Ledger:
    """Every cell's result so far. This job's `share` of them is its own, and it learns the rest from the folder."""

    def __init__(self, cells: list[Cell], share: slice, folder: ExperimentFolder, needs_weights: bool) -> None:
        self._cells, self._own, self._folder = cells, range(len(cells))[share], folder
        self._needs_weights = needs_weights
        self._results: list[Result] = []

    def read(self) -> list[Result]:
        """Check the folder, and give the results of this job's own cells."""
        self._results = [*map(self.stored, self._cells)]
        self._folder.check(self._results)
        return [self._results[number] for number in self._own]

    def stored(self, cell: Cell) -> Result:
        """The cell's stored result, or a note that it is still to run."""
        stored = self._done(cell, str(cell.key))
        if stored is None or (self._needs_weights and not self._folder.has_runs(str(cell.key))):
            return cell.result("to run")
        return stored

    def open(self) -> None:
        """Take the folder into use, and clear what a killed job left of cells that are done."""
        self._folder.open(self._results)
        work = tuple(cell.key.work for cell in self._cells)
        for path in self._folder.unfinished("").glob("[!.]*"):
            if not path.name.startswith(work):
                log.info("%s holds checkpoints that no cell of this grid can use; you may delete it", path)
        for result in (self._results[number] for number in self._own):
            if result["status"] == "done" and self._folder.unfinished(result["key"]).exists():
                with self._folder.lock(result["key"]):
                    discard(self._folder.unfinished(result["key"]))
        self.write_reports()  # so that no report from before is left standing

    def enter(self, number: int, result: Result) -> None:
        """Note the result of one of this job's cells, and bring the reports up to date."""
        self._results[number] = result
        # A report that a user is editing must not stop the cells. The last write raises the error.
        with suppress(FlagpromptError, OSError):
            self.write_reports()

    def write_reports(self, with_plots: bool = False) -> None:
        with self._folder.lock("reports"):
            names = list(self._cells[0].names)
            reported = {repr([each.get(name) for name in names]): each for each in self._folder.reported()}
            for number, cell in enumerate(self._cells):
                if number not in self._own:
                    self._results[number] = self._of_another_shard(cell, reported.get(repr([*cell.names.values()]), {}))
            self._folder.write_reports(reports(self._results) | (plots(self._results) if with_plots else {}))

    def _of_another_shard(self, cell: Cell, reported: Result) -> Result:
        """What that shard last reported of the same work, on whatever machine it has, or else what is stored."""
        if str(reported.get("key")).startswith(cell.key.work):
            if reported["status"] == "failed":
                return reported
            if done := self._done(cell, reported["key"]):
                return done
        return self._done(cell, str(cell.key)) or cell.result("to run")

    def _done(self, cell: Cell, key: str) -> Result | None:
        if (stored := self._folder.stored("cells", key)) is None:
            return None
        return {name: value for name, value in stored.items() if name != "other_models"} | cell.names
