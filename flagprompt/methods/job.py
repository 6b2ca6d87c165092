"""All that a method is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import structs

from flagprompt.cloze import CollateStrategy, collate_strategy
from flagprompt.cloze.default_patterns import with_written_pvps
from flagprompt.cloze.demonstrations import DemonstrationPool
from flagprompt.errors import FlagpromptError
from flagprompt.models import ClozeModel, Model
from flagprompt.options import DEFAULT_MODEL, AutoOptions, MethodOptions, PromptOptions, TrainingOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.predictors.base import Predictor
from flagprompt.predictors.runs.save import write_run
from flagprompt.tasks import PVP, Example, Task
from flagprompt.tasks.examples import labelled_rows
from flagprompt.utils.reporting import log

if TYPE_CHECKING:
    from flagprompt.training import Objective

# These say where and how often, and a requeued job may change them.
_NOT_IN_A_RECIPE = {"device", "model_parallel_size", "deepspeed_config", "rank_timeout", "micro_batch_size"}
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
        from flagprompt.training import Trainer

        calibration = (self.unlabeled or self.train) if self.prompt.calibrate else ()
        trainer = Trainer(self.options, objective=objective)
        return trainer.train(model, self.train, self.dev, collate_fn=strategy, calibration_dataset=calibration)

    def recipe(self, method: str, models: Sequence[Model]) -> dict[str, Any]:
        """All that decides the result of a method that is more than one training."""
        from flagprompt.training.settings import digest, plain, rows_digest

        data = {"training_rows": self.train, "dev_rows": self.dev, "unlabeled_rows": self.unlabeled}
        options = {name: value for name, value in self.changed_options().items() if name not in _NOT_IN_A_RECIPE}
        own = {"method": method, "model": [model.identity for model in models], "task": digest(self.task)}
        return plain(own | options | {name: rows_digest(rows) for name, rows in data.items() if rows})

    def store(self, recipe: dict[str, Any], make: Callable[[], Predictor]) -> Predictor:
        """For a method that trains no weights: hold the run folder, make the predictor, and write it."""
        from flagprompt.training.workspace import open_workspace

        dev, ranks = [] if self.dev is None else labelled_rows(self.dev), Ranks.join(self.options)
        with open_workspace(ranks, recipe, self.options) as workspace:
            predictor = make()
            evaluation = asdict(predictor.evaluate(dev)) if dev else None
            predictor.training = {"settings": recipe, **(predictor.training or {}), "dev": evaluation}
            if workspace.folder is not None and workspace.checkpoints is not None:
                write_run(predictor, workspace.folder, ranks)
                ranks.on_main(workspace.checkpoints.clear)  # those of a run that this one replaced
                log.info("saved the run in %s", workspace.folder)
        return predictor
