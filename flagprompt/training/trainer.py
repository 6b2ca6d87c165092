"""The Trainer: prepares a training, runs the loop, and stores the result."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from flagprompt.cloze import Batch, CollateStrategy
from flagprompt.errors import FlagpromptError, unknown
from flagprompt.models import Hardware, Model
from flagprompt.options import ScoringOptions, TrainingOptions
from flagprompt.predictors import ModelPredictor, Predictor, calibrate, load_run
from flagprompt.predictors.calibration import check_calibratable
from flagprompt.predictors.run_folder import locked, write_run
from flagprompt.reporting import counted, log
from flagprompt.tasks import Example, Metric
from flagprompt.tasks.examples import labelled_rows
from flagprompt.training.checkpoints import Checkpoints, Progress
from flagprompt.training.engine import Trainee
from flagprompt.training.local_engine import LocalEngine
from flagprompt.training.loop import Loop
from flagprompt.training.objectives import LabelLoss, Objective
from flagprompt.training.rows import training_rows
from flagprompt.training.schedule import Schedule
from flagprompt.training.settings import describe, digest, starting_point


class Trainer:
    def __init__(
        self,
        options: TrainingOptions | None = None,
        *,
        objective: Objective | None = None,
        metrics: Mapping[str, Metric] | None = None,
        **settings: Any,
    ) -> None:
        """Any field of TrainingOptions can be given by name. `metrics` are reported beside the task's."""
        known = [spec.name for spec in fields(TrainingOptions)]
        for name in settings.keys() - known:
            raise unknown("option", name, known)
        self.options = replace(options or TrainingOptions(), **settings)
        if self.options.resume and self.options.save_dir is None:
            raise FlagpromptError("resume needs a save_dir to resume from")
        self.objective, self.metrics = objective, dict(metrics or {})

    def train(
        self,
        model: Model,
        train_dataset: Sequence[Example],
        valid_dataset: Sequence[Example] | None = None,
        *,
        collate_fn: CollateStrategy,
        calibration_dataset: Sequence[Example] = (),
    ) -> Predictor:
        """Train `model` in place, and write the run to `save_dir` if there is one.

        With a `valid_dataset`, the weights that do best on it are kept. All that can fail early does, before any load.
        """
        options, task = self.options, collate_fn.task
        hardware = Hardware.choose(options)
        self._check(model, collate_fn, valid_dataset is not None)
        if calibration_dataset:
            check_calibratable(task)
        rows = training_rows(task, train_dataset)
        records = collate_fn(rows)
        dev = [] if valid_dataset is None else labelled_rows(valid_dataset)
        collate_fn.encode(dev)
        schedule = Schedule.plan(options, len(rows), model.family.learning_rate)
        trainee = Trainee(model, self.objective or self._usual_objective(records))
        data = {"training_rows": rows, "dev_rows": dev, "calibration_rows": calibration_dataset}
        settings = describe(trainee, collate_fn, schedule, options, data)
        scoring = ScoringOptions(precision=options.precision, device=options.device)

        folder = None if options.save_dir is None else Path(options.save_dir)
        with nullcontext() if folder is None else locked(folder):
            checkpoints, start = None, Progress(settings=settings)
            if folder is not None:
                checkpoints = Checkpoints(folder, options.keep_checkpoints)
                found = starting_point(folder, checkpoints, settings, options)
                if found == "finished":
                    log.info("%s holds this run, finished", folder)
                    return load_run(folder, scoring)
                start = found

            _announce(model, records, schedule, hardware)
            predictor = ModelPredictor(task=task, options=scoring, model=model, strategy=collate_fn)
            predictor.trained_rows = frozenset(row.digest() for row in rows)
            engine = LocalEngine(trainee, options)
            model.trained_as = digest(settings)
            evaluate = (lambda: predictor.evaluate(dev, self.metrics)) if dev else None
            loop = Loop(engine, schedule, options, start, checkpoints, evaluate)
            try:
                evaluation = loop.run(records)
            finally:
                engine.finish()
            if calibration_dataset:
                calibrate(predictor, calibration_dataset)
                evaluation = None if evaluate is None else evaluate()
            predictor.training = {
                "settings": settings,
                "hardware": f"{hardware.device.type}, {hardware.precision}",
                "kept_step": start.best_step or start.step,
                "skipped_steps": start.skipped_steps,
                "dev": None if evaluation is None else asdict(evaluation),
                "history": start.history,
            }
            if folder is not None:
                write_run(predictor, folder)
                log.info("saved the run in %s", folder)
        return predictor

    def _check(self, model: Model, strategy: CollateStrategy, has_dev: bool) -> None:
        if not isinstance(strategy, CollateStrategy) or strategy.tokenizer.form != model.tokenizer.form:
            raise FlagpromptError(
                "collate_fn must be a strategy for this model: collate_strategy(task, model.tokenizer)"
            )
        figures = [*strategy.task.metric_names, *self.metrics, "loss", "last"]
        if self.options.best_metric is not None:
            if self.options.best_metric not in figures:
                raise unknown("best_metric", self.options.best_metric, figures)
            if not has_dev:
                raise FlagpromptError("best_metric needs dev rows to be measured on")

    def _usual_objective(self, records: Batch) -> Objective:
        return (
            LabelLoss.balanced(records.records)
            if self.options.balance and records.kind == "single-label"
            else LabelLoss()
        )


def _announce(model: Model, records: Batch, schedule: Schedule, hardware: Hardware) -> None:
    log.info(
        "training %s on %s: %s of %d, learning rate %g, %s on %s",
        model.source.name,
        counted(len(records), "row"),
        counted(schedule.steps, "step"),
        min(schedule.batch_size, len(records)),
        schedule.lr,
        hardware.precision,
        hardware.device,
    )
    if cut := sum(bool(record.cut) for record in records.records):
        log.warning("%d of %s had to be cut to fit", cut, counted(len(records), "training row"))
