"""The engine for a launcher's ranks, on DeepSpeed."""

import math
from typing import Any

import torch
from torch import Tensor, distributed as dist, nn

from flagprompt.cloze import Batch
from flagprompt.models import Hardware
from flagprompt.models.activations import set_checkpointing
from flagprompt.models.batching import TokenBudget, out_of_memory_on_ranks
from flagprompt.options import TrainingOptions
from flagprompt.parallel import backend
from flagprompt.parallel.scoring import balance_tokens
from flagprompt.parallel.shards import Shards
from flagprompt.training.engine import ADAM_MOMENTS, Engine, ModelWithLoss, PlainState, StepResult
from flagprompt.training.random_state import set_seed
from flagprompt.training.schedule import Schedule


class DeepSpeedEngine(Engine):
    """Data-parallel training with ZeRO, over copies of the model that may each be tensor-parallel.

    Every rank is given the whole batch, so each works out its own rows and all others' with no communication.
    """

    def __init__(self, with_loss: ModelWithLoss, schedule: Schedule, options: TrainingOptions, shards: Shards) -> None:
        self._with_loss, self._shards, self._max_norm = with_loss, shards, schedule.max_grad_norm
        set_seed(options.seed, shards.hardware.device)  # a new head's weights are drawn as the model loads
        shards.load(with_loss.objective, make_optimizer=lambda: with_loss.optimizer(schedule, backend.ndim))
        set_checkpointing(with_loss.model.network, options.checkpoint_activations)
        with_loss.train()
        self.ranks, self.tensors, self.best = shards.ranks, with_loss.changing_tensors(), {}
        self._engine = shards.engine
        self._adam = self._engine.basic_optimizer
        self._plain = PlainState(self._adam)
        self._zero = backend.zero_state(self._engine, shards.topology, ADAM_MOMENTS)
        self._budget = TokenBudget.for_hardware(shards.hardware, options.micro_batch_size)

    def step(self, batch: Batch, lr: float, seed: int) -> StepResult:
        data = self._shards.topology.data
        # Ranks that share a copy of the model need the same dropout.
        set_seed((seed + data.rank) % 2**32, self._shards.hardware.device)
        try:
            totals = self._accumulate(batch)
        except torch.OutOfMemoryError:
            raise out_of_memory_on_ranks() from None
        dist.all_reduce(totals, group=data.handle)
        loss, count = totals.tolist()
        if not math.isfinite(loss):
            return StepResult(math.nan)

        # The gradients are divided by the number of rows, and should be divided by the objective's count. Under ZeRO
        # they can be rescaled only inside Adam's step, after clipping, so the clipping norm is scaled inversely.
        factor = len(batch) / (count or len(batch))
        backend.set_clipping(self._engine, self._max_norm / factor)
        for group in self._adam.param_groups:
            group["lr"] = lr
        with self._adam.register_step_pre_hook(lambda adam, *_: _scale_gradients(adam, factor)):
            self._engine.step()
        if self._engine.fp16_enabled():
            return StepResult(loss / (count or 1), skipped=not self._engine.was_step_applied())
        return StepResult(loss / (count or 1) if backend.had_finite_gradients(self._engine) else math.nan)

    def _accumulate(self, batch: Batch) -> Tensor:
        """Accumulate the gradients of this rank's rows. Returns their summed loss and its count, [2]."""
        data = self._shards.topology.data
        shapes = [self._with_loss.model.shape(batch, record) for record in batch.records]
        plans = [
            [[share[position] for position in group] for group in self._budget.plan([shapes[index] for index in share])]
            for share in balance_tokens(shapes, data.size)
        ]
        passes, mine = max(map(len, plans)), plans[data.rank]
        shortest = min(range(len(batch)), key=lambda index: shapes[index].tokens)
        totals = torch.zeros(2, dtype=torch.float64, device=self._shards.hardware.device)
        for number in range(passes):
            # Passes are collective, so a rank that has run out of rows repeats one with a weight of 0.
            weight, indices = (1, mine[number]) if number < len(mine) else (0, [shortest])
            self._engine.set_gradient_accumulation_boundary(number == passes - 1)
            loss, count = self._forward(batch.of(batch.records[index] for index in indices))
            # DeepSpeed averages the gradients over the ranks, and multiplying by their number makes that a sum.
            self._engine.backward(loss * (weight * data.size / len(batch)), scale_wrt_gas=False)
            totals[0] += weight * loss.detach()
            totals[1] += weight * count
        backend.average_gradients(self._engine)
        return totals

    def _forward(self, batch: Batch) -> tuple[Tensor, int | Tensor]:
        counts = []

        def work() -> Tensor:
            loss, count = self._with_loss(batch)
            counts.append(count)
            return loss

        return self._engine(work), counts[0]

    def _state(self, tensor: Tensor) -> PlainState | backend.ZeroState:
        return self._zero if self._zero is not None and tensor.requires_grad else self._plain

    def _whole(self, tensor: Any, value: Tensor | None) -> Tensor | None:
        split = self._shards.splits.get(tensor)
        return value if split is None or value is None or value.dim() == 0 else split.join(value)

    def read(self, name: str, key: str) -> Tensor | None:
        tensor = self.tensors[name]
        return self._whole(tensor, self._state(tensor).read(tensor, key))

    def write(self, name: str, key: str, value: Tensor) -> None:
        tensor: Any = self.tensors[name]
        split = self._shards.splits.get(tensor)
        self._state(tensor).write(tensor, key, value if split is None or value.dim() == 0 else split.shard(value))

    def get_counters(self) -> dict[str, Any]:
        return {"loss_scaler": backend.get_loss_scaler_state(self._engine)}

    def set_counters(self, counters: dict[str, Any]) -> None:
        backend.set_loss_scaler_state(self._engine, counters.get("loss_scaler", {}))

    def finish(self) -> None:
        model, objective = self._with_loss.model, self._with_loss.objective
        self.best.clear()
        for state in self._adam.state.values():
            state.clear()
        self._with_loss.eval()
        network = model.read_network() if self.ranks.is_main else None
        for name, parameter in model.network.named_parameters():
            if model.adapter is not None and not parameter.requires_grad:
                continue  # a frozen weight is read from its file, at full precision
            weight = self._final_weight(parameter)
            if network is not None:
                network.get_parameter(name).data = weight
        own = {name: self._final_weight(parameter) for name, parameter in objective.named_parameters()}
        self._engine.destroy()
        # The objective gets new parameters, as DeepSpeed's attributes on the old ones would mislead a later training.
        for name, weight in own.items():
            parent, _, attribute = name.rpartition(".")
            is_trained = objective.get_parameter(name).requires_grad
            setattr(objective.get_submodule(parent), attribute, nn.Parameter(weight, is_trained))
        model.hold(network, Hardware(torch.device("cpu"), "fp32"), is_whole=True)

    def _final_weight(self, parameter: Tensor) -> Tensor:
        if parameter.requires_grad:
            weight = self._state(parameter).read(parameter, "weight")
        else:
            with backend.gathered(parameter):
                weight = parameter.clone()
        whole = self._whole(parameter, weight)
        assert whole is not None
        return whole.to("cpu", torch.float32, copy=True)


def _scale_gradients(adam: torch.optim.Optimizer, factor: float) -> None:
    if factor != 1:
        for parameter in (each for group in adam.param_groups for each in group["params"]):
            if parameter.grad is not None:
                parameter.grad *= factor
