"""The engine: all that differs between one process and many."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError
from flagprompt.models import Model
from flagprompt.parallel.ranks import Ranks
from flagprompt.training.objective_checks import loss_through_scores, needs_checking
from flagprompt.training.objectives import Objective
from flagprompt.training.schedule import Schedule

# What an engine keeps for each trained tensor.
STATE_KEYS = ("weight", "exp_avg", "exp_avg_sq", "step")


class StepResult(NamedTuple):
    loss: float  # NaN if it, or its gradient, is not finite
    skipped: bool = False  # fp16 overflowed, so the weights stayed as they were


class ModelWithLoss(nn.Module):
    """A model with its objective: one module whose forward call gives the loss."""

    def __init__(self, model: Model, objective: Objective) -> None:
        super().__init__()
        self.model, self.objective = model, objective
        self._is_checked = not needs_checking(objective)

    def forward(self, batch: Batch) -> tuple[Tensor, int | Tensor]:
        if self._is_checked:
            return self.objective(self.model, batch)
        self._is_checked = True
        return loss_through_scores(self.objective, self.model, batch)

    def changing_tensors(self) -> dict[str, Tensor]:
        """What training changes, by the names that checkpoints use."""
        parts = {"model": self.model.network, "objective": self.objective}
        named = {name: each for prefix, part in parts.items() for name, each in part.named_parameters(prefix)}
        trained: dict[str, Tensor] = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
        return trained | dict(self.objective.named_buffers("objective"))

    def optimizer(self, schedule: Schedule) -> torch.optim.AdamW:
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not trainable:
            raise FlagpromptError("every parameter is frozen, so there is nothing to train")
        groups: dict[float, list[Tensor]] = {}
        for parameter in trainable:
            # ZeRO stage 3 has emptied the parameter by now, and kept its shape apart.
            is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1
            groups.setdefault(schedule.weight_decay if is_matrix else 0.0, []).append(parameter)
        return torch.optim.AdamW(
            [{"params": parameters, "weight_decay": decay} for decay, parameters in groups.items()],
            betas=schedule.adam_betas,
            eps=schedule.adam_epsilon,
            fused=True,
        )


class Engine(ABC):
    """Its state is read and written as whole tensors, so that a checkpoint suits any engine on any number of ranks.

    On many ranks, every method must be called by all of them.
    """

    ranks: Ranks
    tensors: dict[str, Tensor]
    # The best weights so far, in host memory. Each rank keeps those that it owns.
    best: dict[str, Tensor]

    @abstractmethod
    def step(self, batch: Batch, lr: float, seed: int) -> StepResult:
        """One optimizer step on the whole batch, however it must be split. `seed` decides the dropout."""

    @abstractmethod
    def read(self, name: str, key: str) -> Tensor | None:
        """One of a tensor's STATE_KEYS, or None if it has no such state."""

    @abstractmethod
    def write(self, name: str, key: str, value: Tensor) -> None: ...

    @abstractmethod
    def get_counters(self) -> dict[str, Any]:
        """The rest of its state, such as fp16's loss scale, in JSON's types."""

    @abstractmethod
    def set_counters(self, counters: dict[str, Any]) -> None:
        """They may come from another kind of engine."""

    @abstractmethod
    def finish(self) -> None:
        """Free what only training needed, and leave the whole trained weights in rank 0's model."""

    def owners(self) -> dict[str, int]:
        """Which rank stores each tensor. Like tensors go round the ranks together, which evens out their shares."""
        by_kind = sorted(self.tensors, key=lambda name: name.split(".")[::-1][:3])
        return {name: position % self.ranks.size for position, name in enumerate(by_kind)}

    def remember_best(self) -> None:
        for name, owner in self.owners().items():
            weight = self.read(name, "weight")
            if owner == self.ranks.rank and weight is not None:
                self.best[name] = weight.to("cpu", copy=True)

    def return_to_best(self) -> None:
        for name, owner in self.owners().items():
            self.write(name, "weight", self.ranks.share(self.best.get(name), owner))


class PlainState:
    """Weights and Adam's state where PyTorch keeps them."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    def read(self, parameter: Tensor, key: str) -> Tensor | None:
        return parameter.detach() if key == "weight" else self._optimizer.state.get(parameter, {}).get(key)

    def write(self, parameter: Tensor, key: str, value: Tensor) -> None:
        if key == "weight":
            parameter.detach().copy_(value)
        else:
            self._optimizer.state[parameter][key] = value.to(parameter.device, copy=True)
