"""The Trainer: prepares a training, runs the loop, and stores the result."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from flagprompt.cloze import Batch, CollateStrategy
from flagprompt.errors import FlagpromptError, require, unknown
from flagprompt.models import Hardware, Model
from flagprompt.models.adapters import LEARNING_RATES
from flagprompt.options import TrainingOptions
from flagprompt.parallel.config import Config
from flagprompt.parallel.ranks import Ranks
from flagprompt.parallel.shards import Shards
from flagprompt.parallel.watchdog import watching_ranks
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.calibration import calibrate, check_calibratable
from flagprompt.predictors.runs.load import load_run
from flagprompt.predictors.runs.save import write_run
from flagprompt.predictors.single import TorchScorer
from flagprompt.tasks import Example, Metric
from flagprompt.tasks.data.training_rows import training_rows
from flagprompt.tasks.examples import labelled_rows
from flagprompt.training.charts import charting
from flagprompt.training.engine import Engine, ModelWithLoss
from flagprompt.training.local_engine import LocalEngine
from flagprompt.training.loop import Loop
from flagprompt.training.objectives import LabelLoss, Objective
from flagprompt.training.schedule import Schedule
from flagprompt.training.settings import describe, digest
from flagprompt.training.workspace import open_workspace
from flagprompt.utils.launch import current_launch
from flagprompt.utils.reporting import counted, log


class EarlierStages(NamedTuple):
    """What the run should say of itself when a training is the last stage of a method."""

    recipe: dict[str, Any]  # all that decides the method's result, in place of this training's settings
    labelled: Sequence[Example]  # the rows whose own labels the method saw
    notes: dict[str, Any]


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
        for name in settings.keys() - TrainingOptions.names():
            raise unknown("option", name, sorted(TrainingOptions.names()))
        self.objective, self.metrics = objective, dict(metrics or {})
        self.options, self._config = replace(options or TrainingOptions(), **settings), None
        if current_launch() is not None:
            self._config = Config.load(self.options.deepspeed_config)
            self.options = self._config.settle(self.options)
        if self.options.precision == "int8":
            raise FlagpromptError("int8 is for scoring; train in another precision, and then predict in int8")
        self._hardware = Hardware.choose(self.options)
        if self.options.tensorboard is not None:
            require("tensorboard", "tensorboard")
        if self.options.save_dir is None and (self.options.resume or self._config is not None):
            raise FlagpromptError(f"{'resume' if self.options.resume else 'a launched job'} needs a save_dir")

    def train(
        self,
        model: Model,
        train_dataset: Sequence[Example],
        valid_dataset: Sequence[Example] | None = None,
        *,
        collate_fn: CollateStrategy,
        calibration_dataset: Sequence[Example] = (),
        earlier: EarlierStages | None = None,
    ) -> Predictor:
        """Train `model` in place, and write the run to `save_dir` if there is one.

        With a `valid_dataset`, the weights that do best on it are kept. All that can fail early does, before any load.
        """
        options, task = self.options, collate_fn.task
        self._check(model, collate_fn, valid_dataset is not None)
        if options.adapter is not None and options.adapter != model.adapter:
            model.adapt(options.adapter)
            collate_fn = collate_fn.with_tokenizer(model.tokenizer)
        if calibration_dataset:
            check_calibratable(task)
        rows = training_rows(task, train_dataset)
        records = collate_fn.for_training(rows)
        dev = [] if valid_dataset is None else labelled_rows(valid_dataset)
        collate_fn.encode(dev)
        usual_lr = model.family.learning_rate if model.adapter is None else LEARNING_RATES[model.adapter.kind]
        schedule = Schedule.plan(options, len(rows), usual_lr)
        with_loss = ModelWithLoss(model, self.objective or LabelLoss.usual(records, options.balance))
        data = {"training_rows": rows, "dev_rows": dev, "calibration_rows": calibration_dataset}
        settings = earlier.recipe if earlier else describe(with_loss, collate_fn, schedule, options, data)
        shards = None if self._config is None else Shards(model, options, self._config, schedule.max_grad_norm)
        predictor = TorchScorer(task=task, options=options.for_scoring(), model=model, strategy=collate_fn)
        predictor.trained_rows = frozenset(row.folded_digest() for row in (earlier.labelled if earlier else rows))
        evaluate = partial(predictor.evaluate, dev, self.metrics) if dev else None

        ranks = Ranks.join(options)
        with watching_ranks(), open_workspace(ranks, settings, options) as workspace:
            folder, state = workspace.folder, workspace.start
            if state is None:
                log.info("%s holds this run, finished", folder)
                return load_run(str(folder), predictor.options)
            self._announce(model, records, schedule, ranks)
            engine = self._start_engine(with_loss, schedule, shards)
            model.trained_as = digest(settings)
            with charting(options.tensorboard, state.step) as chart:
                evaluation = Loop(engine, schedule, options, state, workspace.checkpoints, evaluate, chart).run(records)
            if calibration_dataset:
                calibrate(predictor, calibration_dataset)
                evaluation = None if evaluate is None else evaluate()
            engine.finish()
            predictor.training = {
                "settings": settings,
                "hardware": f"{ranks.size} x {self._hardware.device.type}, {self._hardware.precision}",
                "kept_step": state.best_step or state.step,
                "skipped_steps": state.skipped_steps,
                "dev": None if evaluation is None else asdict(evaluation),
                "history": state.history,
                **(earlier.notes if earlier else {}),
            }
            if folder is not None:
                write_run(predictor, folder, ranks)
                log.info("saved the run in %s", folder)
        return predictor

    def _start_engine(self, with_loss: ModelWithLoss, schedule: Schedule, shards: Shards | None) -> Engine:
        if shards is None:
            return LocalEngine(with_loss, schedule, self.options)

        from flagprompt.training.deepspeed_engine import DeepSpeedEngine

        return DeepSpeedEngine(with_loss, schedule, self.options, shards)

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

    def _announce(self, model: Model, records: Batch, schedule: Schedule, ranks: Ranks) -> None:
        where = str(self._hardware.device)
        if self._config is not None:
            kind, sharing = self._hardware.device.type, self.options.model_parallel_size or 1
            where = f"{counted(ranks.size, f'{kind} rank')}, {sharing} to a model"
        log.info(
            "training %s on %s: %s of %d, learning rate %g, %s on %s",
            model.source.name,
            counted(len(records), "row"),
            counted(schedule.steps, "step"),
            min(schedule.batch_size, len(records)),
            schedule.lr,
            self._hardware.precision,
            where,
        )
        if cut := sum(bool(record.cut) for record in records.records):
            log.warning("%d of %s had to be cut to fit", cut, counted(len(records), "training row"))
