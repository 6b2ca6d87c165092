"""All that a method is given."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from flagprompt.cloze import CollateStrategy, collate_strategy
from flagprompt.cloze.default_patterns import with_written_pvps
from flagprompt.cloze.demonstrations import DemonstrationPool
from flagprompt.errors import FlagpromptError
from flagprompt.models import ClozeModel, Model
from flagprompt.options import DEFAULT_MODEL, AutoOptions, MethodOptions, PromptOptions, TrainingOptions
from flagprompt.parallel.config import Config
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.runs.load import load_run
from flagprompt.predictors.runs.save import write_run
from flagprompt.tasks import PVP, Example, Task
from flagprompt.tasks.examples import labelled_rows
from flagprompt.training import Objective, Trainer
from flagprompt.training.dev_set import DevSet
from flagprompt.training.settings import FORMAT, describe_rows, plain, task_digest
from flagprompt.training.workspace import open_workspace
from flagprompt.utils.reporting import log

# These say where and how often, and a requeued job may change them.
_NOT_IN_A_RECIPE = {"device", "model_parallel_size", "deepspeed_config", "rank_timeout"}
_NOT_IN_A_RECIPE |= {"checkpoint_activations", "log_interval", "save_interval", "keep_checkpoints", "tensorboard"}
_NOT_IN_A_RECIPE |= {"save_dir", "resume", "overwrite"}


@dataclass(frozen=True)
class Job:
    task: Task
    model: str | Path | None
    train: Sequence[Example]
    dev: Sequence[Example] | None
    unlabeled: Sequence[Example]
    prompt: PromptOptions
    auto: AutoOptions
    settings: MethodOptions
    options: TrainingOptions

    def changed_options(self) -> dict[str, Any]:
        return self.prompt.changed() | self.auto.changed() | self.settings.changed() | self.options.changed()

    def cloze_model(self) -> ClozeModel:
        return ClozeModel.from_pretrained(self.model or DEFAULT_MODEL, input_form=self.prompt.input_form)

    def pvps(self, model: Model) -> list[PVP]:
        """Those asked for, or else all, each with its demonstrations. A task with none gets written ones."""
        task = with_written_pvps(self.task, model.tokenizer.form)
        pvps = [task.pvp(index) for index in self.prompt.pattern or range(len(task.pvps) or 1)]
        if not (count := self.settings.demonstrations):
            return pvps
        drawn = (DemonstrationPool(task, pvp, self.train).draw(count, self.options.seed) for pvp in pvps)
        return [structs.replace(pvp, demonstrations=each) for pvp, each in zip(pvps, drawn, strict=True)]

    def one_cloze(self) -> tuple[ClozeModel, CollateStrategy]:
        """The model, and its strategy for the one pattern asked for, or else the first."""
        if len(self.prompt.pattern) > 1:
            raise FlagpromptError("this method trains through one pattern; give --pattern once")
        model = self.cloze_model()
        return model, collate_strategy(self.task, model.tokenizer, self.pvps(model)[0], self.prompt.max_length)

    def train_one(self, model: Model, strategy: CollateStrategy, objective: Objective | None = None) -> Predictor:
        """Train one model on the labelled rows."""
        calibration = (self.unlabeled or self.train) if self.prompt.calibrate else ()
        trainer = Trainer(self.options, objective=objective)
        return trainer.train(model, self.train, self.dev, collate_fn=strategy, calibration_dataset=calibration)

    def recipe(self, method: str, models: Sequence[Model]) -> dict[str, Any]:
        """All that decides the result of a method that is more than one training."""
        data = {"training_rows": self.train, "dev_rows": self.dev, "unlabeled_rows": self.unlabeled}
        config, given = Config.load(self.options.deepspeed_config), self.changed_options()
        settled = replace(self.options, **config.as_options(self.options) | self.options.changed())
        given |= settled.changed() | {"scheduler": config.scheduler(settled)}
        options = {name: value for name, value in given.items() if name not in _NOT_IN_A_RECIPE and value is not None}
        own = {"method": method, "model": [model.identity for model in models], "task": task_digest(self.task)}
        own["model_files"] = [model.checksum for model in models]
        return plain(own | options | describe_rows(data))

    def store(self, recipe: dict[str, Any], make: Callable[[], Predictor]) -> Predictor:
        """For a method that trains no weights: hold the run folder, make the predictor, and write it."""
        dev, ranks = [] if self.dev is None else labelled_rows(self.dev), Ranks.join(self.options)
        with open_workspace(ranks, recipe, self.options) as workspace:
            if workspace.start is None:
                log.info("%s holds this run, finished", workspace.folder)
                return load_run(str(workspace.folder), self.options.for_scoring())
            predictor = make()
            DevSet(predictor, dev, {}).report_overlap(picks_step=False)
            evaluation = asdict(predictor.evaluate(dev)) if dev else None
            predictor.training = {"format": FORMAT, "settings": recipe, **(predictor.training or {}), "dev": evaluation}
            if workspace.folder is not None and workspace.checkpoints is not None:
                write_run(predictor, workspace.folder, ranks)
                ranks.on_main(workspace.checkpoints.clear)  # those of a run that this one replaced
                log.info("saved the run in %s", workspace.folder)
        return predictor
