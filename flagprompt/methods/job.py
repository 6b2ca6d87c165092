"""All that a method is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flagprompt.cloze import CollateStrategy
from flagprompt.errors import FlagpromptError
from flagprompt.models import Model
from flagprompt.options import PromptOptions, TrainingOptions
from flagprompt.predictors import Predictor
from flagprompt.tasks import Example, Task
from flagprompt.training import Trainer


@dataclass(frozen=True)
class Job:
    task: Task
    model: str | Path
    train: Sequence[Example]
    dev: Sequence[Example] | None
    unlabeled: Sequence[Example]
    prompt: PromptOptions
    options: TrainingOptions

    def train_one(self, model: Model, strategy: CollateStrategy) -> Predictor:
        """Train one model on the labelled rows."""
        if self.unlabeled and not self.prompt.calibrate:
            raise FlagpromptError(
                "this method uses unlabeled rows only to calibrate; add --calibrate, or leave them out"
            )
        calibration = (self.unlabeled or self.train) if self.prompt.calibrate else ()
        trainer = Trainer(self.options)
        return trainer.train(model, self.train, self.dev, collate_fn=strategy, calibration_dataset=calibration)
