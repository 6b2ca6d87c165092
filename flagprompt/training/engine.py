"""The interface of an engine, which holds everything that differs between training in one process and on many."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
# What an engine keeps for each trained tensor: its fp32 value, and Adam's state under PyTorch's names.
STATE_KEYS = ("weight", *ADAM_MOMENTS, "step")


class StepResult(NamedTuple):
    loss: float  # the step's mean loss; NaN if the loss or its gradient is not finite
    skipped: bool = False  # fp16 overflowed, so the weights stayed as they were


class ModelWithLoss(nn.Module):
    """A model and its objective as one module, whose forward call returns the summed loss and its count."""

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
        """The trainable parameters and the objective's buffers, by the names that checkpoints use."""
        parts = {"model": self.model.network, "objective": self.objective}
        named = {name: each for prefix, part in parts.items() for name, each in part.named_parameters(prefix)}
        trained: dict[str, Tensor] = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
        return trained | dict(self.objective.named_buffers("objective"))

    def optimizer(self, schedule: Schedule, ndim: Callable[[Tensor], int] = Tensor.dim) -> torch.optim.AdamW:
        """Fused AdamW that decays only matrices. `ndim` gives a parameter's dimensions before it was partitioned."""
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        if not trainable:
            raise FlagpromptError("every parameter is frozen, so there is nothing to train")
        groups: dict[float, list[Tensor]] = {}
        for parameter in trainable:
            groups.setdefault(schedule.weight_decay if ndim(parameter) > 1 else 0.0, []).append(parameter)
        return torch.optim.AdamW(
            [{"params": parameters, "weight_decay": decay} for decay, parameters in groups.items()],
            betas=schedule.adam_betas,
            eps=schedule.adam_epsilon,
            fused=True,
        )


class Engine(ABC):
    """Takes optimizer steps for the training loop, and owns the weights and the optimizer's state meanwhile.

    A new engine has loaded the model and put it in training mode. Its state is read and written as whole, unsharded
    tensors, so a checkpoint suits any engine on any number of ranks. The methods are collective: every rank must call
    them in the same order.

    Attributes:
        ranks: The processes that train together.
        tensors: The tensors that training changes, by name. Here they may be shards; `read` gives them whole.
        best: The weights that have done best on dev so far, in host memory. Each rank keeps those that it owns.
    """

    ranks: Ranks
    tensors: dict[str, Tensor]
    best: dict[str, Tensor]

    @abstractmethod
    def step(self, batch: Batch, lr: float, seed: int) -> StepResult:
        """Take one AdamW step at the rate `lr`, on the clipped gradient of the batch's mean loss.

        Every rank is given the whole batch, and gets the same result. The mean is over the objective's counts in the
        whole batch, so the split into ranks and micro-batches changes only dropout, which is drawn from `seed`. No
        gradient is left for the next step. After a result whose loss is NaN, the weights must not be saved.
        """

    @abstractmethod
    def read(self, name: str, key: str) -> Tensor | None:
        """Return one of the STATE_KEYS of `tensors[name]`, whole, on every rank.

        It is None if there is no such state, as a buffer has no moments. It may share memory with the live tensor, so
        copy it to keep it past the next step.
        """

    @abstractmethod
    def write(self, name: str, key: str, value: Tensor) -> None:
        """Set one of the STATE_KEYS of `tensors[name]` to a copy of `value`, also before the first step.

        Every rank passes the same whole value, on any device, and keeps its own shard of it.
        """

    @abstractmethod
    def get_counters(self) -> dict[str, Any]:
        """Return the rest of the state that resuming needs, such as fp16's loss scale, in JSON's types."""

    @abstractmethod
    def set_counters(self, counters: dict[str, Any]) -> None:
        """Restore what `get_counters` returned. Another kind of engine may have written it, so any key may be missing.

        A missing counter keeps its starting value, and an unknown one is ignored.
        """

    @abstractmethod
    def finish(self) -> None:
        """Free the gradients, the optimizer's state and `best`. The engine can't be used afterwards.

        The model is left in evaluation mode, and on rank 0 it holds the whole trained weights in fp32.
        """

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Lend the model out for scoring between two steps. At the block's end it is ready to train again."""
        yield

    def owners(self) -> dict[str, int]:
        """Return the rank that stores each tensor in checkpoints and in `best`, which is the same on every rank."""
        # Sorting by the ends of the names puts tensors of one shape together, so round-robin gives even shares.
        by_kind = sorted(self.tensors, key=lambda name: name.split(".")[::-1][:3])
        return {name: position % self.ranks.size for position, name in enumerate(by_kind)}

    def remember_best(self) -> None:
        """Copy the present weights into `best`, in place of those that it held."""
        for name, owner in self.owners().items():
            weight = self.read(name, "weight")
            if owner == self.ranks.rank and weight is not None:
                self.best[name] = weight.to("cpu", copy=True)

    def return_to_best(self) -> None:
        """Set the weights to those in `best`, which must have been filled. Adam's state stays as it is."""
        for name, owner in self.owners().items():
            self.write(name, "weight", self.ranks.share(self.best.get(name), owner))


class PlainState:
    """Reads and writes a parameter's STATE_KEYS in a plain PyTorch optimizer. `backend.ZeroState` does so for ZeRO."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    def read(self, parameter: Tensor, key: str) -> Tensor | None:
        return parameter.detach() if key == "weight" else self._optimizer.state.get(parameter, {}).get(key)

    def write(self, parameter: Tensor, key: str, value: Tensor) -> None:
        if key == "weight":
            parameter.detach().copy_(value)
        else:
            self._optimizer.state[parameter][key] = value.to(parameter.device, copy=True)
