"""One training loop, what it minimises, and the engines that carry it out."""

from flagprompt.training.objectives import LabelLoss, Objective
from flagprompt.training.trainer import Trainer

__all__ = ["LabelLoss", "Objective", "Trainer"]
