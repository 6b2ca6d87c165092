"""The engine: all that differs between one process and many."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from flagprompt.cloze import Batch
from flagprompt.models import Model
from flagprompt.training.objectives import Objective


class StepResult(NamedTuple):
    loss: float
    skipped: bool = False  # fp16 overflowed, so the weights stayed as they were


class Trainee(nn.Module):
    """A model with its objective: one module whose forward call gives the loss."""

    def __init__(self, model: Model, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective

    def forward(self, batch: Batch) -> tuple[Tensor, int | Tensor]:
        return self.objective(self.model, batch)

    def parameter_groups(self, weight_decay: float) -> list[dict[str, Any]]:
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in trainable if parameter.dim() > 1], "weight_decay": weight_decay},
            {"params": [parameter for parameter in trainable if parameter.dim() <= 1], "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]


class Engine(ABC):
    @abstractmethod
    def step(self, batch: Batch, lr: float, seed: int) -> StepResult:
        """One optimizer step on the whole batch, however it must be split. `seed` decides the dropout."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """A copy, in host memory, of what training changes."""

    @abstractmethod
    def set_weights(self, weights: dict[str, Tensor]) -> None: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the weights and the optimizer's state."""

    @abstractmethod
    def load(self, folder: Path) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Leave the model ready to predict, and free what only training needed."""
