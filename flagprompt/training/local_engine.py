"""Training on one device."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import set_seed

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError
from flagprompt.models import Hardware
from flagprompt.models.batching import Budget
from flagprompt.options import TrainingOptions
from flagprompt.training.activations import set_checkpointing
from flagprompt.training.engine import Engine, StepResult, Trainee


class LocalEngine(Engine):
    """Weights stay in fp32. A lower precision applies to the forward and backward passes."""

    def __init__(self, trainee: Trainee, options: TrainingOptions) -> None:
        self._trainee, self._options = trainee, options
        hardware = Hardware.choose(options)
        set_seed(options.seed)  # for a new head
        trainee.model.materialize(hardware, trainable=True)
        set_checkpointing(trainee.model.network, options.checkpoint_activations)
        trainee.to(hardware.device).train()
        self._trained = {name: tensor for name, tensor in trainee.named_parameters() if tensor.requires_grad}
        if not self._trained:
            raise FlagpromptError("every parameter is frozen, so there is nothing to train")
        self._optimizer = torch.optim.AdamW(trainee.parameter_groups(options.weight_decay), fused=True)
        self._scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self._budget = Budget.for_device(hardware.device, options.micro_batch_size)

    def step(self, batch: Batch, lr: float, seed: int) -> StepResult:
        while (totals := self._accumulate(batch, seed)) is None:
            pass
        loss, count = totals
        self._scaler.unscale_(self._optimizer)
        gradients = [tensor.grad for tensor in self._trained.values() if tensor.grad is not None]
        if count not in (0, len(batch)):
            torch._foreach_mul_(gradients, len(batch) / count)
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        is_finite = bool(norm.isfinite())
        if not is_finite and not self._scaler.is_enabled():
            return StepResult(float("nan"))
        if 0 < self._options.max_grad_norm < norm:
            torch._foreach_mul_(gradients, self._options.max_grad_norm / norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return StepResult(loss / (count or 1), skipped=not is_finite)

    def _accumulate(self, batch: Batch, seed: int) -> tuple[float, float] | None:
        """Sum the gradients of the loss per row. None if memory ran out, after making room for another try."""
        set_seed(seed)
        shapes = [self._trainee.model.shape(batch, record) for record in batch.records]
        losses, counts = [], []
        for indices in self._budget.plan(shapes):
            try:
                loss, count = self._trainee(batch.of(batch.records[index] for index in indices))
                self._scaler.scale(loss / len(batch)).backward()
            except torch.OutOfMemoryError:
                self._optimizer.zero_grad()
                self._budget.shrink([shapes[index] for index in indices])
                return None
            losses.append(loss.detach())
            counts.append(count)
        return float(sum(losses)), float(sum(counts))

    def _state(self) -> dict[str, Tensor]:
        return {**self._trained, **dict(self._trainee.objective.named_buffers("objective"))}

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._state().items()}

    @torch.no_grad()
    def set_weights(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in self._state().items():
            tensor.copy_(weights[name])

    def save(self, folder: Path) -> None:
        save_file({name: tensor.contiguous() for name, tensor in self._state().items()}, folder / "weights.safetensors")
        moments = {
            f"{name}/{key}": value.contiguous()
            for name, tensor in self._trained.items()
            for key, value in self._optimizer.state.get(tensor, {}).items()
        }
        save_file(moments, folder / "optimizer.safetensors")
        (folder / "engine.json").write_text(
            json.dumps({"scaler": self._scaler.state_dict(), "tokens": self._budget.tokens})
        )

    def load(self, folder: Path) -> None:
        self.set_weights(load_file(folder / "weights.safetensors"))
        for path, value in load_file(folder / "optimizer.safetensors").items():
            name, _, key = path.rpartition("/")
            self._optimizer.state[self._trained[name]][key] = value.to(self._trained[name].device, copy=True)
        extras = json.loads((folder / "engine.json").read_text())
        if extras["scaler"]:
            self._scaler.load_state_dict(extras["scaler"])
        self._budget.tokens = min(self._budget.tokens, extras["tokens"])

    def finish(self) -> None:
        self._optimizer.zero_grad()
        self._optimizer.state.clear()
        set_checkpointing(self._trainee.model.network, False)
        self._trainee.eval()
