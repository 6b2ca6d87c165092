"""Sends a training's figures to TensorBoard, Weights & Biases and MLflow, through accelerate's trackers."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flagprompt.errors import FlagpromptError, first_line, require
from flagprompt.options import TrainingOptions
from flagprompt.training.callbacks import Callback, TrainingState

_PROJECT = "flagprompt"  # unless WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME names another


def check_trackers(options: TrainingOptions) -> None:
    """Raise if a tracker that the options ask for is not installed. Each has an extra of its own name."""
    for name in _names(options):
        require(name, name)


def _names(options: TrainingOptions) -> list[str]:
    return [*["tensorboard"] * (options.tensorboard is not None), *dict.fromkeys(options.report_to)]


@dataclass
class Tracking(Callback):
    """Logs to the trackers that the options ask for, while it is `open`.

    They get the figures and the `hyperparameters`, and never a row or a pattern, which may quote rows.
    """

    options: TrainingOptions
    hyperparameters: dict[str, Any]
    _trackers: list[Any] = field(default_factory=list)

    @contextmanager
    def open(self, first_step: int) -> Iterator[None]:
        """Start a run in each tracker, and finish it however the block ends."""
        with ExitStack() as stack:
            if names := _names(self.options):
                stack.enter_context(_accelerate_alone())
            for name in names:
                tracker = self._start(name, first_step)
                stack.callback(_finish, tracker)
                self._trackers.append(tracker)
            yield

    def on_log(self, state: TrainingState, figures: Mapping[str, float]) -> None:
        for tracker in self._trackers:
            tracker.log(dict(figures), step=state.step)

    def _start(self, name: str, first_step: int) -> Any:
        from accelerate import tracking

        title = None if self.options.save_dir is None else Path(self.options.save_dir).resolve().name
        # Both services are asked for a run of our own, so that one which the calling program has open stays open.
        if name == "wandb":
            project = os.environ.get("WANDB_PROJECT", _PROJECT)
            own = {"config": self.hyperparameters, "reinit": "create_new", "settings": {"console": "off"}}
            tracker = tracking.WandBTracker(project, name=os.environ.get("WANDB_NAME", title), **own)
        elif name == "mlflow":
            tracker = tracking.MLflowTracker(_PROJECT, run_name=title, nested_run=True)
        else:
            # A resumed run takes some steps again, and purge_step hides their earlier figures.
            tracker = tracking.TensorBoardTracker("", str(self.options.tensorboard), purge_step=first_step)
        tracker.main_process_only = False  # the loop opens trackers on its own main rank
        try:
            tracker.start()
            if name == "mlflow":
                tracker.store_init_configuration(self.hyperparameters)
        except Exception as error:  # each service has errors of its own, for a missing login or an unreachable store
            raise FlagpromptError(f"can't log to {name}: {first_line(error)}") from error
        return tracker


def _finish(tracker: Any) -> None:
    with redirect_stdout(sys.stderr):  # MLflow prints its run's address
        tracker.finish()


@contextmanager
def _accelerate_alone() -> Iterator[None]:
    """The trackers need accelerate's global state. Set it up as for one process, and leave none behind."""
    from accelerate import PartialState
    from accelerate.utils import clear_environment

    with ExitStack() as stack:
        if not PartialState._shared_state:
            with clear_environment():  # a launcher's variables would make it wait for the other ranks
                PartialState(cpu=True)
            stack.callback(PartialState._reset_state)
        yield
