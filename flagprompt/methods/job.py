"""All that a method is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flagprompt.cloze import CollateStrategy
from flagprompt.errors import FlagpromptError
from flagprompt.models import Model
from flagprompt.options import DEFAULT_MODEL, AutoOptions, PromptOptions, TrainingOptions
from flagprompt.predictors.base import Predictor
from flagprompt.tasks import Example, Task


@dataclass(frozen=True)
class Job:
    task: Task
    model: str | Path | None
    train: Sequence[Example]
    dev: Sequence[Example] | None
    unlabeled: Sequence[Example]
    prompt: PromptOptions
    auto: AutoOptions
    options: TrainingOptions

    def model_to_train(self) -> str | Path:
        if self.auto != AutoOptions():
            raise FlagpromptError("--fast and --embedding-model are for the method auto")
        return self.model or DEFAULT_MODEL

    def train_one(self, model: Model, strategy: CollateStrategy) -> Predictor:
        """Train one model on the labelled rows."""
        from flagprompt.training import Trainer

        if self.unlabeled and not self.prompt.calibrate:
            raise FlagpromptError(
                "this method uses unlabeled rows only to calibrate; add --calibrate, or leave them out"
            )
        calibration = (self.unlabeled or self.train) if self.prompt.calibrate else ()
        trainer = Trainer(self.options)
        return trainer.train(model, self.train, self.dev, collate_fn=strategy, calibration_dataset=calibration)
