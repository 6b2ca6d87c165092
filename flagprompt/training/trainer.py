"""The Trainer: prepares a training, runs the loop, and stores the result."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from flagprompt.cloze import Batch, CollateStrategy
from flagprompt.errors import FlagpromptError, unknown
from flagprompt.keywords import TrainingKeywords
from flagprompt.models import Hardware, Model, fastpaths
from flagprompt.models.adapters import LEARNING_RATES
from flagprompt.options import TrainingOptions
from flagprompt.parallel.config import Config
from flagprompt.parallel.ranks import Ranks
from flagprompt.parallel.shards import Shards
from flagprompt.parallel.watchdog import watching_ranks
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.calibration import calibrate, check_calibratable
from flagprompt.predictors.runs.load import load_run
from flagprompt.predictors.runs.manifest import read_manifest
from flagprompt.predictors.runs.save import write_run
from flagprompt.predictors.single import TorchScorer
from flagprompt.predictors.training_record import TrainingRecord
from flagprompt.tasks import Example, Metric
from flagprompt.tasks.data.training_rows import training_rows
from flagprompt.tasks.examples import labelled_rows
from flagprompt.training.callbacks import Callback, can_stop
from flagprompt.training.dev_set import DevSet
from flagprompt.training.engine import Engine, ModelWithLoss
from flagprompt.training.format_1 import resumed_settings, with_its_inputs, with_its_length
from flagprompt.training.local_engine import LocalEngine
from flagprompt.training.loop import Loop
from flagprompt.training.objective_checks import check_scores_suffice, needs_checking
from flagprompt.training.objectives import LabelLoss, Objective
from flagprompt.training.option_checks import check_data_options, check_folder_options
from flagprompt.training.random_state import keeping_random_state
from flagprompt.training.schedule import Schedule
from flagprompt.training.settings import FORMAT, describe, describe_stopping, digest
from flagprompt.training.temperature_fit import fit_temperature
from flagprompt.training.tracking import Tracking, check_trackers
from flagprompt.training.workspace import open_workspace, wait_for_last_save
from flagprompt.utils.launch import alone_unless_asked, current_launch
from flagprompt.utils.reporting import counted, log


class EarlierStages(NamedTuple):
    """What a run records of a method's earlier stages, such as PET's teachers, when this training is the last one."""

    recipe: dict[str, Any]  # all that decides the method's result, in place of this training's settings
    labelled: Sequence[Example]  # the rows whose own labels the method saw
    notes: TrainingRecord  # added to the run's training record
    draft: Path | None = None  # where to write the run in place of `save_dir`, if the method checks it first


class Trainer:
    """Fine-tune a model that you have built yourself, in one process or on all of a launcher's ranks.

    `fit` is the shorter way to train with a built-in method. Use a `Trainer` for a loss, metrics, callbacks or
    a collate strategy of your own, or to keep hold of the model.

    Args:
        options: How to train, as an object that several trainers can share.
        objective: The loss. By default it is `LabelLoss`, with class-balanced weights in a single-label task.
        metrics: Your own metrics by name, each a function of the predictions and the examples. They are measured on
            the dev rows beside the task's, and `best_metric` may name one.
        callbacks: Objects that are told of each step, log line and evaluation, and may end the training early.
        **settings: Any field of `TrainingOptions`, such as `steps=100` or `save_dir="run"`. It overrides `options`.

    Raises:
        FlagpromptError: If an option is unknown, is out of range, or could have no effect.

    Examples:
        >>> from flagprompt import ClozeModel, Trainer, collate_strategy, load_task
        >>> task = load_task("examples/tickets/task.toml")
        >>> rows = task.read("examples/tickets/train.csv")
        >>> model = ClozeModel.from_pretrained("FacebookAI/roberta-base")
        >>> trainer = Trainer(steps=2, batch_size=4)
        >>> predictor = trainer.train(model, rows[:24], rows[24:], collate_fn=collate_strategy(task, model.tokenizer))
        >>> predictor.evaluate(rows[24:]).examples
        8
    """

    def __init__(
        self,
        options: TrainingOptions | None = None,
        *,
        objective: Objective | None = None,
        metrics: Mapping[str, Metric] | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Unpack[TrainingKeywords],
    ) -> None:
        for name in settings.keys() - TrainingOptions.names():
            raise unknown("option", name, sorted(TrainingOptions.names()))
        self.objective, self.metrics = objective, dict(metrics or {})
        self.callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        self.options, self._config = TrainingOptions.given(options, settings), None
        self._check_arguments()
        if current_launch() is not None:
            self._config = Config.load(self.options.deepspeed_config)
            settled = self._config.settle(self.options)
            # An explicit model_parallel_size makes the returned predictor score on all the ranks too.
            self.options = replace(settled, model_parallel_size=settled.model_parallel_size or 1)
        if self.options.precision == "int8":
            raise FlagpromptError("int8 is for scoring; train in another precision, and then predict in int8")
        self._hardware = Hardware.choose(self.options)
        check_trackers(self.options)
        if self.options.save_dir is None and self._config is not None:
            raise FlagpromptError("a launched job needs a save_dir")
        check_folder_options(self.options)

    def train(
        self,
        model: Model,
        train_dataset: Any,
        valid_dataset: Any = None,
        *,
        collate_fn: CollateStrategy,
        calibration_dataset: Any = (),
        earlier: EarlierStages | None = None,
    ) -> Predictor:
        """Train a model in place, and write the run to `save_dir` if there is one.

        Args:
            model: A `ClozeModel` or a `HeadModel`.
            train_dataset: The labelled rows, as a list of examples or dictionaries, a data frame or a Hugging Face
                `Dataset`. The other data sets take the same forms.
            valid_dataset: Dev rows. If they are given, the weights that do best on them are kept.
            collate_fn: What turns rows into the model's input, such as `collate_strategy(task, model.tokenizer)`.
            calibration_dataset: Rows on which to correct the label prior after training. They need no labels.
            earlier: For a method such as PET, whose last stage this training is: what the run records of the others.

        Returns:
            A predictor that holds the trained model. Its `training` has the history and the dev figures.

        Raises:
            FlagpromptError: If the rows or options are at fault, or `save_dir` holds a run that may not be replaced.
                These are found before any weights load. A loss that is not finite is an error too.
        """
        if not isinstance(collate_fn, CollateStrategy) or collate_fn.tokenizer.form != model.tokenizer.form:
            raise FlagpromptError(
                "collate_fn must be a strategy for this model: collate_strategy(task, model.tokenizer)"
            )
        options, task = self.options, collate_fn.task
        with alone_unless_asked(options), keeping_random_state(self._hardware.device):
            check_data_options(options, task, valid_dataset is not None, self.metrics)
            rows = training_rows(task, task.examples(train_dataset))
            dev = [] if valid_dataset is None else labelled_rows(task.examples(valid_dataset))
            calibration = task.examples(calibration_dataset, with_labels=False)
            if calibration:
                check_calibratable(task)
            wait_for_last_save(options)
            if (stored := resumed_settings(options)) is not None:
                collate_fn = with_its_inputs(model, collate_fn, stored)
                task = collate_fn.task
            if options.adapter is not None and options.adapter != model.adapter:
                model.adapt(options.adapter)
                collate_fn = collate_fn.with_tokenizer(model.tokenizer)
            model.check_trainable(self._hardware)
            predictor = TorchScorer(task=task, options=options.for_scoring(), model=model, strategy=collate_fn)
            predictor.trained_rows = frozenset(row.folded_digest() for row in (earlier.labelled if earlier else rows))
            self._train(predictor, rows, dev, calibration, earlier, resumes_format_1=stored is not None)
        return predictor

    def _train(
        self,
        predictor: TorchScorer,
        rows: Sequence[Example],
        dev_rows: Sequence[Example],
        calibration: Sequence[Example],
        earlier: EarlierStages | None,
        resumes_format_1: bool,
    ) -> None:
        options, config, model, strategy = self.options, self._config, predictor.model, predictor.strategy
        records = strategy.for_training(rows)
        strategy.encode(dev_rows)  # so that a faulty dev row fails before any weights load
        schedule = self._plan(model, len(records), resumes_format_1)
        objective = LabelLoss.usual(records, options.balance) if self.objective is None else self.objective
        with_loss = ModelWithLoss(model, objective)
        dev = DevSet(predictor, dev_rows, self.metrics) if dev_rows else None
        data = {"training_rows": rows, "dev_rows": dev_rows, "calibration_rows": calibration}
        settings = (
            earlier.recipe if earlier else describe(with_loss, strategy, records, schedule, options, self.metrics, data)
        ) | describe_stopping([callback for callback in self.callbacks if can_stop(callback)])
        shards = None if config is None else Shards(model, options, config, schedule.max_grad_norm)
        schedule.check_learns()

        ranks = Ranks.join(options)
        with watching_ranks(), open_workspace(ranks, settings, options) as workspace:
            folder, state = workspace.folder, workspace.start
            if state is None:
                log.info("%s holds this run, finished", folder)
                self._load_finished(predictor, Path(str(folder)), dev, digest(settings))
                return
            self._log_start(model, records, schedule, ranks)
            if dev is not None:
                dev.report_overlap(picks_step=options.best_metric != "last")
            about = {"model": model.source.name, "task": predictor.task.name, "precision": self._hardware.precision}
            tracking = Tracking(options, about | {"peft": options.peft} | asdict(schedule))
            with ranks.main_holds(lambda: tracking.open(state.step + 1)):
                engine = self._start_engine(with_loss, schedule, shards)
                model.trained_as = digest(settings)
                callbacks = [tracking, *self.callbacks]
                loop = Loop(engine, schedule, options, state, workspace.checkpoints, dev, model, callbacks)
                evaluation = loop.run(records)
            if calibration:
                calibrate(predictor, calibration)
            if state.format > 1:  # an earlier one resumes to the run that it would have given
                labelled = earlier.labelled if earlier else rows
                predictor.temperature = fit_temperature(predictor, labelled, dev.held_out if dev else ())
            if dev is not None and (calibration or predictor.temperature):
                scores = loop.kept_scores if loop.kept_scores and not calibration else dev.score()
                evaluation, _ = dev.evaluate(scores)
            engine.finish()
            if needs_checking(objective):
                ranks.on_main(lambda: check_scores_suffice(objective, model, records))
            predictor.training = {
                "format": FORMAT,
                "settings": settings,
                "hardware": f"{ranks.size} x {self._hardware.device.type}, {self._hardware.precision}",
                "kept_step": state.best_step or state.step,
                "skipped_steps": state.skipped_steps,
                "dev": None if evaluation is None else asdict(evaluation),
                "history": state.history,
                **(earlier.notes if earlier else {}),
            }
            if earlier is not None and earlier.draft is not None:
                write_run(predictor, earlier.draft, ranks)
            elif folder is not None:
                write_run(predictor, folder, ranks)
                log.info("saved the run in %s", folder)

    def _plan(self, model: Model, rows: int, resumes_format_1: bool) -> Schedule:
        options = self.options
        usual_lr = model.family.learning_rate if model.adapter is None else LEARNING_RATES[model.adapter.kind]
        scheduler = None if self._config is None else self._config.scheduler(options)
        schedule = Schedule.plan(options, rows, usual_lr, scheduler)
        if schedule.fitted_loss is not None and resumes_format_1:
            return Schedule.plan(with_its_length(options, schedule.steps_per_epoch), rows, usual_lr, scheduler)
        # A small value of the user's own loss needn't mean that the rows are fitted.
        is_known = self.objective is None or self.objective.is_built_in
        return schedule if is_known else replace(schedule, fitted_loss=None)

    def _load_finished(self, predictor: TorchScorer, folder: Path, dev: DevSet | None, trained_as: str) -> None:
        """Give the caller's model the weights of the finished run in `folder`, as if it had just been trained."""
        finished = load_run(folder, predictor.options)
        model, [stored] = predictor.model, finished.parts
        model.trained_as = trained_as
        model.move_to(folder / str(read_manifest(folder).models[0].folder))
        if self._config is None and model.adapter is None:
            # In place, as the caller may hold the network.
            model.network.load_state_dict(model.read_network().state_dict())
        else:
            model.hold(None, model.hardware, is_whole=True)
        predictor.calibration, predictor.training = stored.calibration, finished.training
        predictor.temperature = finished.temperature
        if dev is not None and self.metrics:  # the user's metrics may have changed since
            predictor.training = {**(finished.training or {}), "dev": asdict(dev.evaluate(dev.score())[0])}

    def _check_arguments(self) -> None:
        if not isinstance(self.objective, Objective | None):
            raise FlagpromptError(f"objective must be an instance of an Objective class, not {self.objective!r}")
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise FlagpromptError(f"each callback must be an instance of a Callback class, not {callback!r}")
        for name, metric in self.metrics.items():
            if not callable(metric) or name in ("loss", "last"):
                raise FlagpromptError(f"metrics maps names other than loss and last to functions; {name!r} doesn't")
        if self.options.balance and self.objective is not None and not self.objective.is_built_in:
            raise FlagpromptError("balance weighs only the usual loss; weigh the labels in your own objective")

    def _start_engine(self, with_loss: ModelWithLoss, schedule: Schedule, shards: Shards | None) -> Engine:
        if shards is None:
            return LocalEngine(with_loss, schedule, self.options)
        if fastpaths.wants_cuda_graphs():
            raise FlagpromptError(f"CUDA graphs don't work under a launcher; unset {fastpaths.GRAPHS_SWITCH}")

        from flagprompt.training.deepspeed_engine import DeepSpeedEngine

        return DeepSpeedEngine(with_loss, schedule, self.options, shards)

    def _log_start(self, model: Model, records: Batch, schedule: Schedule, ranks: Ranks) -> None:
        where = str(self._hardware.device)
        if self._config is not None:
            kind, sharing = self._hardware.device.type, self.options.model_parallel_size or 1
            where = f"{counted(ranks.size, f'{kind} rank')}, {sharing} to a model"
        log.info(
            "training %s on %s: %s%s of %d, learning rate %g, %s on %s",
            model.source.name,
            counted(len(records), "row"),
            "up to " * (schedule.fitted_loss is not None),
            counted(schedule.steps, "step"),
            min(schedule.batch_size, len(records)),
            schedule.lr,
            self._hardware.precision,
            where,
        )
        if cut := sum(bool(record.cut) for record in records.records):
            log.warning("%d of %s had to be cut to fit", cut, counted(len(records), "training row"))
