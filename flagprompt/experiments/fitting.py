"""Runs one cell: scores its candidates on held-out rows, picks one, and only then reads the evaluation rows."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.experiments.cells import Cell, Fit, Result
from flagprompt.experiments.folder import ExperimentFolder
from flagprompt.experiments.identities import weights_of
from flagprompt.experiments.summary import described
from flagprompt.io.cells import as_text
from flagprompt.methods import fit
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.analysis import analyse
from flagprompt.predictors.base import Predictor
from flagprompt.tasks import Example, Prediction
from flagprompt.utils.hub import split_revision
from flagprompt.utils.launch import current_launch
from flagprompt.utils.memory import release
from flagprompt.utils.reporting import log
from flagprompt.utils.storage import discard

Figures = dict[str, Any]

_MOST_BYTES_IN_A_TITLE = 200  # a file name may have 255


@dataclass
class CellRunner:
    """Runs a cell on all the ranks. What it finishes is kept in the folder, so a stopped cell goes on from there."""

    cell: Cell
    key: str  # rank 0's, since the ranks' own may differ
    folder: ExperimentFolder
    ranks: Ranks
    keep_weights: bool
    tensorboard: bool
    _seconds: float = 0
    _other_models: dict[str, str | None] = field(default_factory=dict)  # those that no key covers, with their hashes
    _predictions: list[dict[str, Any]] = field(default_factory=list)
    _place: str = ""  # the candidate at hand, for an error

    def run(self) -> Result:
        """The cell's result, which is also stored. A failure is returned as a result, and is not stored."""
        try:
            number, picking = self._pick() if self.cell.selection.by else (0, {})
            finals, runs = self.cell.candidates[number].finals, self._runs(number)
            splits = [self._evaluate(each, run) for each, run in zip(finals, runs, strict=True)]
        except Exception as error:  # one cell's fault, even in a user's own method, must not cost the others
            if current_launch() is not None and not isinstance(error, FlagpromptError):
                raise  # the other ranks may be waiting in mid-pass
            cause = str(error) if isinstance(error, FlagpromptError) else f"{type(error).__name__}: {first_line(error)}"
            log.warning("%s failed: %s", self.cell.title, self._place + cause)
            return self.cell.result("failed", key=self.key, error=self._place + cause)
        result = self.cell.result(
            "done",
            **_combined(splits) | picking,
            predictions=self.folder.predictions(self.key).relative_to(self.folder.path).as_posix(),
            hardware=finals[0].hardware,
            seconds=round(self._seconds, 1),
            key=self.key,
        )
        self.ranks.on_main(lambda: self._store(result, runs))
        return result

    def _pick(self) -> tuple[int, Figures]:
        """The best candidate's number, and what the result says of them all. A tie goes to the lower loss."""
        cell, metric = self.cell, str(self.cell.selection.metric)
        best, entries = 0, list[Figures]()
        for number, candidate in enumerate(cell.candidates):
            self._place = f"with {described(candidate.values)}: " if candidate.values else ""
            scores = [self._trial(number, split) for split in range(len(candidate.trials))]
            entries.append({"options": candidate.values, "dev": _mean(scores), "splits": scores})
            log.info("%s%s %.4f on the held-out rows", self._place, metric, entries[-1]["dev"][metric])
            best = max(best, number, key=lambda each: _rank(entries[each]["dev"], metric))
            # Only the best one's weights are needed again. A job that was stopped may have got further than this.
            for beaten in {*range(number + 1)} - {best}:
                self._discard(self._runs(beaten))
        self._place = ""
        if len(entries) > 1:
            log.info("picked %s", described(entries[best]["options"]))
        return best, {"picked": entries[best]["options"], "dev_metrics": entries[best]["dev"], "candidates": entries}

    def _trial(self, number: int, split: int) -> Figures:
        """A candidate's metrics and loss on one split's held-out rows."""
        candidate, is_alone = self.cell.candidates[number], len(self.cell.candidates) == 1
        trial, run = candidate.trials[split], self._run(number, split)
        key = self.ranks.on_main(lambda: str(trial.key))
        if (stored := self.ranks.on_main(lambda: self.folder.stored("trials", key))) is None:
            where = f", split {split + 1} of {len(candidate.trials)}" * (len(candidate.trials) > 1)
            log.info("candidate %d of %d%s", number + 1, len(self.cell.candidates), where)
            start, is_final = time.perf_counter(), candidate.refit is None
            predictor = self._fit(trial, run, may_report=is_alone and is_final)
            evaluation = predictor.evaluate(trial.held_out)
            stored = {"key": key, "dev": evaluation.metrics | {"loss": evaluation.loss}}
            stored |= {"seconds": time.perf_counter() - start, "other_models": _other_models(predictor, trial)}
            # PET's teachers are measured as they are trained, so the picked candidate must be trained again.
            if not is_final or (self._has_stages and not is_alone):
                self._discard([run])
            self.ranks.on_main(lambda: self.folder.store("trials", key, stored))
        self._seconds += stored["seconds"]
        self._other_models |= stored["other_models"]
        return stored["dev"]

    def _evaluate(self, final: Fit, run: Path) -> Figures:
        start, rows = time.perf_counter(), final.splits.evaluation
        predictor = self._fit(final, run, may_report=True)
        task, training = final.splits.task, dict[str, Any](predictor.training or {})
        predictions = predictor.predict(rows)
        evaluation = predictor.evaluate(rows, predictions=predictions)
        labelled, dev = [row for row in final.splits.train if row.label is not None], training.get("dev")
        figures = {
            "metrics": evaluation.metrics,
            "log_loss": None if task.is_regression else evaluation.loss,
            "calibration_error": analyse(task, rows, predictions, mistakes=0).calibration_error,
            "training_metrics": predictor.evaluate(labelled).metrics if labelled else {},
            "dev_metrics": dev["metrics"] | {"loss": dev["loss"]} if dev else {},
            "stages": [
                {"name": each["name"], "pattern": each["pattern"], "metrics": each["reported"] or {}}
                | {"kept": each["name"] == training.get("kept_stage")}
                for each in training.get("stages", [])
            ],
        }
        split = {"split": len(self._predictions) // len(rows) + 1} if self.cell.selection.by == "multi-splits" else {}
        self._predictions += [split | _prediction(*each) for each in enumerate(zip(rows, predictions, strict=True))]
        self._other_models |= _other_models(predictor, final)
        self._seconds += time.perf_counter() - start
        return figures

    def _fit(self, each: Fit, run: Path, may_report: bool) -> Predictor:
        """Train, go on from the checkpoint in `run`, or load the run if it is finished."""
        release()  # the fit before may have left its model in a reference cycle
        splits, takes = each.splits, self.cell.traits.options
        more: dict[str, Any] = {}
        if "resume" in takes or self.keep_weights:
            more = {"save_dir": run, "resume": "resume" in takes, "overwrite": True}
        if self.tensorboard and "tensorboard" in takes:
            more["tensorboard"] = self.folder.path / "tensorboard" / run.name
        given: dict[str, Any] = each.groups(**more) | {"dev": splits.dev, "unlabeled": splits.unlabeled}
        if may_report and self._has_stages:
            given["report_on"] = splits.evaluation
        return fit(splits.task, splits.train, method=each.method, model=self.cell.model, **given)

    @property
    def _has_stages(self) -> bool:
        is_built_in = isinstance(self.cell.candidates[0].finals[0].method, str)
        return is_built_in and self.cell.traits.has_stages

    def _runs(self, number: int) -> list[Path]:
        """The run folders of a candidate's final fits."""
        candidate = self.cell.candidates[number]
        if candidate.refit is not None:
            return [self._run(number, None)]
        return [self._run(number, split) for split in range(len(candidate.trials))]

    def _run(self, number: int, split: int | None) -> Path:
        """A fit's run folder. Its name is also that of its run in TensorBoard and the other trackers."""
        title = self.cell.title.replace(self.cell.names["model"], Path(self.cell.names["model"]).name, 1)
        words = [title.encode()[:_MOST_BYTES_IN_A_TITLE].decode(errors="ignore")]
        words += [f"candidate {number + 1}"] * (len(self.cell.candidates) > 1)
        words += [f"split {split + 1}"] if split is not None and self.cell.selection.by != "dev" else []
        return self.folder.unfinished(self.key) / re.sub(r"[^\w.+]+", "-", " ".join([*words, self.key[:6]]))

    def _discard(self, runs: Sequence[Path]) -> None:
        self.ranks.on_main(lambda: [*map(discard, runs)])

    def _store(self, result: Result, runs: Sequence[Path]) -> None:
        self.folder.store_predictions(self.key, self._predictions)
        self.folder.store("cells", self.key, result | {"other_models": self._other_models})
        if self.keep_weights:
            self.folder.keep_runs(self.key, runs)
        discard(self.folder.unfinished(self.key))


def _rank(dev: Figures, metric: str) -> tuple[float, ...]:
    figures = (-dev["loss"] if metric == "loss" else dev[metric], -dev["loss"])
    return tuple(-math.inf if math.isnan(figure) else figure for figure in figures)


def _mean(splits: Sequence[Mapping[str, Any]]) -> Figures:
    """The mean of each figure that all the splits have."""
    names = [name for name in splits[0] if all(each.get(name) is not None for each in splits)]
    return {name: fmean(each[name] for each in splits) for name in names}


def _combined(splits: Sequence[Figures]) -> Figures:
    """One model's figures as they are. Of several, as multi-splits has, the means and then each one's own."""
    if len(splits) == 1:
        return splits[0]
    means = {name: _mean([each[name] for each in splits]) for name in ("metrics", "training_metrics")}
    losses = _mean([{name: each[name] for name in ("log_loss", "calibration_error")} for each in splits])
    return means | losses | {"splits": list(splits)}


def _other_models(predictor: Predictor, each: Fit) -> dict[str, str | None]:
    names = {part.model.source.name for part in predictor.parts}
    return {name: weights_of(name) for name in names - {split_revision(name)[0] for name in each.keyed_models}}


def _prediction(number: int, pair: tuple[Example, Prediction]) -> dict[str, Any]:
    row, prediction = pair
    shares = {as_text(label): share for label, share in prediction.probabilities.items()}
    return {
        "row": number,
        "place": row.place,
        "id": row.id,
        "label": row.label,
        "predicted": prediction.label,
        "probabilities": shares,
    }
