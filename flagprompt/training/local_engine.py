"""The engine for one process, in plain PyTorch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from flagprompt.cloze import Batch
from flagprompt.cloze.records import sent
from flagprompt.errors import FlagpromptError
from flagprompt.models import Hardware, fastpaths
from flagprompt.models.activations import set_checkpointing
from flagprompt.models.batching import TokenBudget
from flagprompt.models.fastpaths.replayed_body import ReplayedBody
from flagprompt.options import TrainingOptions
from flagprompt.parallel.ranks import Ranks
from flagprompt.training.engine import Engine, ModelWithLoss, PlainState, StepResult
from flagprompt.training.random_state import set_seed
from flagprompt.training.schedule import Schedule


class LocalEngine(Engine):
    """Mixed-precision training with gradient accumulation. The weights stay in fp32, and the passes use autocast."""

    def __init__(self, with_loss: ModelWithLoss, schedule: Schedule, options: TrainingOptions) -> None:
        self._with_loss, self._max_norm = with_loss, schedule.max_grad_norm
        self._hardware = hardware = Hardware.choose(options)
        set_seed(options.seed, hardware.device)  # a new head's weights are drawn as the model loads
        with_loss.model.materialize(hardware, trainable=True)
        set_checkpointing(with_loss.model.network, options.checkpoint_activations)
        with_loss.to(hardware.device).train()
        self.ranks, self.tensors, self.best = Ranks(), with_loss.changing_tensors(), {}
        self._optimizer = with_loss.optimizer(schedule)
        self._state = PlainState(self._optimizer)
        self._scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self._budget = TokenBudget.for_hardware(hardware, options.micro_batch_size)
        # A batch touches few rows of the word embeddings. On a CPU, it is faster to add sparse gradients to one dense
        # gradient that is kept between steps than to allocate a dense one in every pass.
        self._embeddings = with_loss.model.network.get_input_embeddings().weight
        self._sparse_layers = [
            module
            for module in with_loss.modules()
            if type(module) is nn.Embedding
            and module.weight is self._embeddings
            and self._embeddings.requires_grad
            and self._embeddings.is_cpu
        ]
        self._replayed = self._replayed_body(options) if fastpaths.wants_cuda_graphs() else None
        self._clear_gradients()

    def _replayed_body(self, options: TrainingOptions) -> ReplayedBody:
        network = self._with_loss.model.network
        obstacles = {
            "this type of model or adapter": not ReplayedBody.suits(network),
            "checkpoint_activations or quantization": options.checkpoint_activations or options.quantization == "nf4",
            # A replay runs no Python, so it would skip any hook that such an objective puts on a layer.
            "an objective of your own": not self._with_loss.objective.is_built_in,
            f"the device {self._hardware.device}": self._hardware.device.type != "cuda",
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise FlagpromptError(f"CUDA graphs don't work with {obstacle}; unset {fastpaths.GRAPHS_SWITCH}")
        return ReplayedBody(network)

    def step(self, batch: Batch, lr: float, seed: int) -> StepResult:
        for tensor in self.tensors.values():
            if not tensor.requires_grad:  # if a callback has frozen it, a gradient of zeros would let AdamW move it
                tensor.grad = None
        with self._adding_word_gradients_in_place():
            while (totals := self._accumulate(batch, seed)) is None:
                pass
        loss, count = totals
        self._scaler.unscale_(self._optimizer)
        gradients = [tensor.grad for tensor in self.tensors.values() if tensor.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True).to(loss.device)
        divisor = count / len(batch)
        if self._max_norm:
            divisor = torch.maximum(divisor, norm / self._max_norm)
        # Fused AdamW divides the gradients by grad_scale, and skips the step on found_inf, as it does for GradScaler.
        # Clipping this way saves the pass over every gradient that clip_grad_norm_ would make.
        not_finite = ~norm.isfinite()
        vars(self._optimizer).update(grad_scale=divisor, found_inf=not_finite.float())
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._scaler.update()
        self._clear_gradients()
        mean, skipped = torch.stack([loss / count, not_finite]).tolist()
        return StepResult(math.nan) if skipped and not self._scaler.is_enabled() else StepResult(mean, bool(skipped))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        yield
        # Scoring may have set the model to another precision.
        self._with_loss.model.materialize(self._hardware, trainable=True)

    def _clear_gradients(self) -> None:
        kept = self._embeddings.grad
        self._optimizer.zero_grad(set_to_none=self._replayed is None)
        if self._sparse_layers:
            self._embeddings.grad = torch.zeros_like(self._embeddings) if kept is None else kept.zero_()

    @contextmanager
    def _adding_word_gradients_in_place(self) -> Iterator[None]:
        for layer in self._sparse_layers:
            layer.sparse = True
        try:
            yield
        finally:
            for layer in self._sparse_layers:
                layer.sparse = False

    def _accumulate(self, batch: Batch, seed: int) -> tuple[Tensor, Tensor] | None:
        """Accumulate the gradients of the summed loss over `len(batch)`, and return that sum and its count.

        If memory runs out, it clears the gradients, makes the micro-batches smaller, and returns None.
        """
        set_seed(seed, self._hardware.device)
        shapes = [self._with_loss.model.shape(batch, record) for record in batch.records]
        losses, counts = [], []
        for indices in self._budget.plan(shapes):
            try:
                loss, count = self._forward_and_backward(batch.of(batch.records[each] for each in indices), len(batch))
            except torch.OutOfMemoryError:
                if self._replayed is None:
                    self._budget.shrink([shapes[index] for index in indices])
                self._replayed = None  # its recordings hold memory
                self._clear_gradients()
                return None
            losses.append(loss)
            counts.append(count)
        total = sent(torch.as_tensor(sum(counts), dtype=torch.float32), self._hardware.device)
        return torch.stack(losses).float().sum(), total.masked_fill(total == 0, len(batch))

    def _forward_and_backward(self, micro_batch: Batch, batch_size: int) -> tuple[Tensor, int | Tensor]:
        with nullcontext() if self._replayed is None else self._replayed.patched():
            loss, count = self._with_loss(micro_batch)
        self._scaler.scale(loss / batch_size).backward()
        return loss.detach(), count

    def read(self, name: str, key: str) -> Tensor | None:
        return self._state.read(self.tensors[name], key)

    def write(self, name: str, key: str, value: Tensor) -> None:
        self._state.write(self.tensors[name], key, value)

    def get_counters(self) -> dict[str, Any]:
        return {"scaler": self._scaler.state_dict(), "tokens": self._budget.tokens}

    def set_counters(self, counters: dict[str, Any]) -> None:
        if counters.get("scaler"):
            self._scaler.load_state_dict(counters["scaler"])
        self._budget.tokens = min(self._budget.tokens, counters.get("tokens", self._budget.tokens))

    def finish(self) -> None:
        self._replayed = None
        self._optimizer.zero_grad()
        self._optimizer.state.clear()
        self.best.clear()
        set_checkpointing(self._with_loss.model.network, False)
        self._with_loss.eval()
