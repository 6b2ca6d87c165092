"""Callbacks: the user's own code, called as a training goes on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flagprompt.models import Model
from flagprompt.predictors.base import Evaluation


@dataclass(frozen=True)
class TrainingState:
    """Where a training stands. Each method of a `Callback` is given one.

    Attributes:
        step: The steps taken so far, counting those before a resumption.
        steps: The steps that are planned.
        best_step: The step that has done best on the dev rows, or None if there is none yet.
        history: Each logged step's `loss` and `lr`, and each evaluated step's `dev`, from the first step on.
        model: The model being trained, to be read and not changed. Under a launcher, it may be this rank's shard.
        is_main: Whether this is rank 0, or the only process.

    Examples:
        >>> from flagprompt import Callback, TrainingState
        >>> class Percent(Callback):
        ...     def on_step_end(self, state: TrainingState, loss: float) -> None:
        ...         if state.is_main:
        ...             print(f"{state.step / state.steps:.0%}")
        >>> Percent().on_step_end(TrainingState(15, 60, None, [], model=None, is_main=True), loss=0.7)
        25%
    """

    step: int
    steps: int
    best_step: int | None
    history: Sequence[Mapping[str, Any]]
    model: Model
    is_main: bool


class Callback:
    """Watches a training, and may end it early. Subclass it, write the methods that you need, and give it to `Trainer`.

    Under a launcher, every rank calls its own callbacks, so write files only where `state.is_main`.

    Examples:
        >>> from flagprompt import Callback, ClozeModel, Trainer, collate_strategy, load_task
        >>> class StopAfterOne(Callback):
        ...     def should_stop(self, state):
        ...         return state.step == 1
        >>> task = load_task("examples/tickets/task.toml")
        >>> model = ClozeModel.from_pretrained("FacebookAI/roberta-base")
        >>> rows, strategy = task.read("examples/tickets/train.csv"), collate_strategy(task, model.tokenizer)
        >>> Trainer(callbacks=[StopAfterOne()]).train(model, rows, collate_fn=strategy).training["kept_step"]
        1
    """

    def on_train_begin(self, state: TrainingState) -> None:
        """Called before the first step, or the first after a resumption.

        Args:
            state: Where the training stands.
        """

    def on_step_end(self, state: TrainingState, loss: float) -> None:
        """Called after each optimizer step.

        Args:
            state: Where the training stands.
            loss: The step's mean loss, over all ranks.
        """

    def on_log(self, state: TrainingState, figures: Mapping[str, float]) -> None:
        """Called every `log_interval` steps, and after each evaluation.

        Args:
            state: Where the training stands.
            figures: Either `train/loss` and `train/learning_rate`, or `dev/loss` and each metric, as in `dev/accuracy`.
        """

    def on_evaluate(self, state: TrainingState, evaluation: Evaluation) -> None:
        """Called after each evaluation on the dev rows.

        Args:
            state: Where the training stands. Its `best_step` already takes this evaluation into account.
            evaluation: The dev rows' metrics and loss.
        """

    def should_stop(self, state: TrainingState) -> bool:
        """Asked after each step and its evaluation. Decide from `state` alone, so that a resumed run decides the same.

        A callback with this method changes the result, so resuming compares it, as it does an objective.

        Args:
            state: Where the training stands.

        Returns:
            Whether this step is to be the last. The run is then finished as usual, with the best weights on dev.
        """
        return False

    def on_train_end(self, state: TrainingState) -> None:
        """Called after the last step, once the model has the weights that it keeps.

        Args:
            state: Where the training ended.
        """


def can_stop(callback: Callback) -> bool:
    """Whether the callback has a `should_stop` of its own."""
    return getattr(callback.should_stop, "__func__", None) is not Callback.should_stop
