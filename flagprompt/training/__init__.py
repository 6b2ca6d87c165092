"""Fine-tuning: the Trainer, its loop and losses, and the engines that take its steps in one process or on many."""

from flagprompt.training.callbacks import Callback, TrainingState
from flagprompt.training.objectives import LabelLoss, Objective
from flagprompt.training.trainer import Trainer

__all__ = ["Callback", "LabelLoss", "Objective", "Trainer", "TrainingState"]
