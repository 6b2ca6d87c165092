"""The Job that `fit` hands to a method, with the steps that methods share."""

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
from flagprompt.options import (
    DEFAULT_MODEL,
    LAUNCHER_OPTIONS,
    AutoOptions,
    MethodOptions,
    PromptOptions,
    TrainingOptions,
)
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
from flagprompt.utils.hub import pinned
from flagprompt.utils.reporting import log

# These options don't change the result, so a resumed job may change them.
_NOT_IN_A_RECIPE = {"device", "device_map", "max_memory", *LAUNCHER_OPTIONS}
_NOT_IN_A_RECIPE |= {"checkpoint_activations", "log_interval", "save_interval", "keep_checkpoints", "tensorboard"}
_NOT_IN_A_RECIPE |= {"report_to", "save_dir", "resume", "overwrite"}


@dataclass(frozen=True)
class Job:
    """The task, rows and options of one call to `fit`. A method is a function from a job to a predictor.

    Attributes:
        task: The task to learn.
        model: The model's name or folder, with any revision as NAME@REVISION, or None if the method is to choose.
        train: The training rows.
        dev: The dev rows, or None.
        unlabeled: The unlabeled rows, if any.
        prompt: The options for patterns, calibration and length.
        auto: The models that auto may use.
        settings: Settings that belong to particular methods.
        options: How to train, and where to write the run.
        report_on: Rows on which a method measures its stages, such as PET's teachers. They must decide nothing.

    Examples:
        >>> from flagprompt import Job, LabelLoss, fit, load_task
        >>> def unweighted(job: Job):
        ...     model, strategy = job.one_cloze()
        ...     return job.train_one(model, strategy, LabelLoss())
        >>> task = load_task("examples/tickets/task.toml")
        >>> fit(task, task.read("examples/tickets/train.csv"), method=unweighted, steps=2).training["kept_step"]
        2
    """

    task: Task
    model: str | Path | None
    train: Sequence[Example]
    dev: Sequence[Example] | None
    unlabeled: Sequence[Example]
    prompt: PromptOptions
    auto: AutoOptions
    settings: MethodOptions
    options: TrainingOptions
    report_on: Sequence[Example] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", pinned(self.model, self.prompt.revision))

    def changed_options(self) -> dict[str, Any]:
        """Return the options of all four groups that are not at their defaults, by name."""
        return self.prompt.changed() | self.auto.changed() | self.settings.changed() | self.options.changed()

    def cloze_model(self) -> ClozeModel:
        """Return a new copy of the job's model, or of the default one. Its weights load when they are first needed."""
        return ClozeModel.from_pretrained(self.model or DEFAULT_MODEL, input_form=self.prompt.input_form)

    def pvps(self, model: Model) -> list[PVP]:
        """Pick the pattern-verbalizer pairs (PVPs) to use. A task that has none gets default ones.

        Args:
            model: The model that will read them. Default patterns differ for clozes and for instructions.

        Returns:
            The PVPs that the `pattern` option names, or else all, each with any demonstrations that were asked for.
        """
        task = with_written_pvps(self.task, model.tokenizer.form)
        pvps = [task.pvp(index) for index in self.prompt.pattern or range(len(task.pvps) or 1)]
        if not (count := self.settings.demonstrations):
            return pvps
        drawn = (DemonstrationPool(task, pvp, self.train).draw(count, self.options.seed) for pvp in pvps)
        return [structs.replace(pvp, demonstrations=each) for pvp, each in zip(pvps, drawn, strict=True)]

    def one_cloze(self) -> tuple[ClozeModel, CollateStrategy]:
        """Prepare to train through one pattern: the one that the `pattern` option names, or else the first.

        Returns:
            A new model, and the collate strategy for that pattern.

        Raises:
            FlagpromptError: If several patterns were asked for.
        """
        if len(self.prompt.pattern) > 1:
            raise FlagpromptError("this method trains through one pattern; give --pattern once")
        model = self.cloze_model()
        return model, collate_strategy(self.task, model.tokenizer, self.pvps(model)[0], self.prompt.max_length)

    def train_one(self, model: Model, strategy: CollateStrategy, objective: Objective | None = None) -> Predictor:
        """Train one model on the job's rows, with its options, and write the run if there is a `save_dir`.

        Args:
            model: The model, which is trained in place.
            strategy: What turns rows into its input.
            objective: The loss. By default, the cross-entropy of the labels.

        Returns:
            The trained predictor, calibrated if `calibrate` is on.
        """
        calibration = (self.unlabeled or self.train) if self.prompt.calibrate else ()
        trainer = Trainer(self.options, objective=objective)
        return trainer.train(model, self.train, self.dev, collate_fn=strategy, calibration_dataset=calibration)

    def recipe(self, method: str, models: Sequence[Model]) -> dict[str, Any]:
        """Describe all that decides the result, for a method that is not one call of `train_one`.

        Args:
            method: The method's name.
            models: The pretrained models that it starts from.

        Returns:
            The options, and hashes of the task, rows and models, in JSON's types. The run stores them as its settings.
        """
        data = {"training_rows": self.train, "dev_rows": self.dev, "unlabeled_rows": self.unlabeled}
        config, given = Config.load(self.options.deepspeed_config), self.changed_options()
        settled = replace(self.options, **config.as_options(self.options) | self.options.changed())
        given |= settled.changed() | {"scheduler": config.scheduler(settled)}
        options = {name: value for name, value in given.items() if name not in _NOT_IN_A_RECIPE and value is not None}
        own = {"method": method, "model": [model.identity for model in models], "task": task_digest(self.task)}
        own["model_files"] = [model.checksum for model in models]
        return plain(own | options | describe_rows(data))

    def store(self, recipe: dict[str, Any], make: Callable[[], Predictor]) -> Predictor:
        """Run a method that trains no weights: lock the run folder, make the predictor, evaluate it and write it.

        Args:
            recipe: What `recipe` returned. It is compared with the settings of any run that the folder holds.
            make: Builds the predictor. It is called only once the folder is known to be free for it.

        Returns:
            The predictor, with its dev figures in `training`.
        """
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
