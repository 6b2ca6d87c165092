"""Loads a model onto the ranks, with its weights sharded by tensor parallelism, by ZeRO stage 3, or by both."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from flagprompt.errors import FlagpromptError, located
from flagprompt.models import Hardware, Model
from flagprompt.models.activations import layers_of
from flagprompt.models.quantization import is_quantized
from flagprompt.options import ScoringOptions
from flagprompt.parallel.config import Config, with_buffer_sizes
from flagprompt.parallel.ranks import Ranks, topology
from flagprompt.parallel.tensor import Split, split_network


class _Root(nn.Module):
    """The module that DeepSpeed wraps. Stage 3's hooks track a forward pass only if it starts here."""

    def __init__(self, *content: nn.Module) -> None:
        super().__init__()
        self.content = nn.ModuleList(content)

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


def check_shardable(model: Model, options: ScoringOptions, stage: int) -> None:
    """Raise unless the model can be split as the options ask, and partitioned at this ZeRO stage."""
    size = options.model_parallel_size or 1
    if model.is_in_nf4(options.quantization) and (size > 1 or stage == 3):
        raise FlagpromptError(
            "nf4 weights can't be sharded, so each rank holds them all; leave out model_parallel_size and ZeRO's "
            "stage 3, or the quantization"
        )
    if size == 1:
        return
    if model.adapter is not None and model.adapter.kind == "ia3":
        raise FlagpromptError("ia3 doesn't work with model_parallel_size; use lora, or ZeRO stage 3")
    with located(model.source.name):
        model.family.tensor_plan(size)


class Shards:
    """One rank's share of a model. Making it checks all that can be checked before `load` reads the weights.

    `max_grad_norm` is given for training, and only then.
    """

    def __init__(
        self, model: Model, options: ScoringOptions, config: Config, max_grad_norm: float | None = None
    ) -> None:
        self.model, self.options, self.hardware = model, options, Hardware.choose(options)
        self.is_training = max_grad_norm is not None
        self._is_stored_in_fp32 = self.hardware.precision == "fp32"
        size = options.model_parallel_size or 1
        self.ranks = Ranks.join(options)
        self.topology = topology(size, options.rank_timeout)
        self._config = config.for_engine(self.hardware.precision, size, self.topology.data.size, max_grad_norm or 0)
        self._is_stage_3 = self._config["zero_optimization"]["stage"] == 3
        check_shardable(model, options, self._config["zero_optimization"]["stage"])
        if self.is_training or options.deepspeed_config is not None:
            from flagprompt.parallel.backend import check_config

            with located(config.name):
                check_config(self._config, self.topology)
        self.splits: dict[nn.Parameter, Split] = {}
        self.engine: Any = None
        self._in_lockstep = self._is_busy = False

    def load(self, *companions: nn.Module, make_optimizer: Callable[[], torch.optim.Optimizer] | None = None) -> None:
        """Read this rank's share of the weights. `companions` are modules that train with it, as an objective does.

        Each tensor goes from the memory-mapped file to its shard before the next is read, to keep the peak memory low.
        """
        network = self.model.whole_network()
        if self.topology.tensor.size > 1:
            self.splits = split_network(network, self.model.family, self.topology.tensor)
        self.model.hold(network, self.hardware, is_whole=False, placement=self)
        if not (self.is_training or self._is_stage_3):
            for parameter in self.splits:
                parameter.data = self.splits[parameter].shard(parameter.data)
            self.hardware.place(network, narrow=True)
            return

        from flagprompt.parallel.backend import Partitioner, mark_tensor_parallel, protect_recomputed, start_engine

        device, dtype = self.hardware.device, self.hardware.dtype
        config = with_buffer_sizes(self._config, network.num_parameters())
        partition = Partitioner(config, self.topology, dtype)
        self.hardware.quantize(network)
        root = _Root(network, *companions)
        for parameter in (each for each in root.parameters() if not is_quantized(each)):
            split = self.splits.get(parameter)
            # Always a copy: the file stays mapped for as long as any tensor points into it.
            parameter.data = (split.shard(parameter.data) if split else parameter.data).to(
                device, dtype, copy=not split
            )
            mark_tensor_parallel(parameter, split is not None)
            if self._is_stage_3:
                partition(parameter)
        for buffer in root.buffers():
            buffer.data = buffer.data.to(device, copy=True)
        if self._is_stage_3 and getattr(self.options, "checkpoint_activations", False):
            protect_recomputed(layers_of(network), are_shared=hasattr(network.config, "num_hidden_groups"))
        optimizer = None if make_optimizer is None else make_optimizer()
        self.engine = start_engine(root, optimizer, config, self.topology)

    def reuse_for(self, options: ScoringOptions) -> bool:
        """Score with these options from now on, if that needs no new shards. Returns whether it does so.

        Shards in fp32 serve every precision through autocast, as an ensemble whose patterns differ in precision needs.
        Stage 3 can't do that, since its engine is built for one precision.
        """
        if options == self.options:
            return True
        differs_only_in_precision = replace(options, precision=self.options.precision) == self.options
        if not (differs_only_in_precision and self._is_stored_in_fp32) or self._is_stage_3:
            return False
        self.options, self.hardware = options, Hardware.choose(options)
        self.model.hold(self.model.network, self.hardware, is_whole=False, placement=self)
        return True

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        """Run one forward pass. In `lockstep`, it first tells the idle ranks that another pass is coming."""
        if self._is_busy:
            self._anyone_busy()
        return self.engine.module(work) if self._in_lockstep else work()

    @contextmanager
    def lockstep(self, one_pass: Callable[[], object]) -> Iterator[None]:
        """Let the ranks make different numbers of forward passes inside the block.

        Under stage 3 a pass gathers weights from every rank, so one that is done repeats `one_pass` until all are.
        """
        self._in_lockstep = self._is_busy = self._is_stage_3
        try:
            yield
            self._is_busy = False
            while self._in_lockstep and self._anyone_busy():
                one_pass()
        finally:
            self._in_lockstep = self._is_busy = False

    def _anyone_busy(self) -> bool:
        return self.ranks.any(self._is_busy, self.topology.data.handle)
