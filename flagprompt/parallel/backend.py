"""The one module that imports DeepSpeed or uses its private names, for which setup.cfg pins its version."""

import logging
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.parallel.ranks import Topology
from flagprompt.utils.launch import is_main_rank

# DeepSpeed logs and prints to standard output, which is kept for results.
with redirect_stdout(sys.stderr):
    import deepspeed
    from deepspeed import utils
    from deepspeed.runtime import lr_schedules
    from deepspeed.runtime.config import DeepSpeedConfig

if not is_main_rank():
    utils.logger.setLevel(logging.ERROR)
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's own calls
# On a CPU the first collective would compile this for a minute, and hang for good behind a stale build lock.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

_STAGE_0_BUCKET = 2**22  # small enough that the allocator reuses its memory
_SCALER_COUNTERS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class _ModelParallelUnit:
    """The process groups as a Megatron-style `mpu`, which tells DeepSpeed that the model is tensor-parallel."""

    def __init__(self, topology: Topology) -> None:
        for kind, group in (("model", topology.tensor), ("data", topology.data)):
            for name, value in (("rank", group.rank), ("world_size", group.size), ("group", group.handle)):
                setattr(self, f"get_{kind}_parallel_{name}", lambda value=value: value)


def check_config(config: dict[str, Any], topology: Topology) -> None:
    """Run DeepSpeed's own validation, and raise what it finds as a one-line error."""
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
    try:
        DeepSpeedConfig(config, _ModelParallelUnit(topology))
    except Exception as error:  # it uses assertions, pydantic's errors and classes of its own
        if not hasattr(error, "errors"):
            raise FlagpromptError(first_line(error)) from None
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise FlagpromptError(
            f"unknown key {key!r}" if fault["type"] == "extra_forbidden" else f"{key}: {fault['msg']}"
        ) from None


def learning_rates(kind: str, params: dict[str, Any], lr: float) -> Callable[[int], float]:
    """The rate of each optimizer step, counted from 1, under one of DeepSpeed's schedulers."""
    optimizer = torch.optim.SGD([torch.zeros(0)], lr)
    scheduler = getattr(lr_schedules, kind)(optimizer, **params)
    first = optimizer.param_groups[0]["lr"]

    def rate(step: int) -> float:
        if step == 1:
            return first
        scheduler.step(step - 2)  # its engine steps the scheduler after the optimizer, counting from 0
        return optimizer.param_groups[0]["lr"]

    return rate


class Partitioner:
    """Hands parameters to ZeRO stage 3 one at a time, so that no more than one is ever whole."""

    def __init__(self, config: dict[str, Any], topology: Topology, dtype: torch.dtype) -> None:
        self._settings = {
            "config_dict_or_path": config,
            "mpu": _ModelParallelUnit(topology),
            "data_parallel_group": topology.data.handle,
            "dtype": dtype,
        }
        self._first: Any = None

    def __call__(self, parameter: nn.Parameter) -> None:
        if self._first is None:
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), **self._settings)
            self._first = parameter
        else:
            self._first.convert_to_zero_parameters(param_list=[parameter])


def mark_tensor_parallel(parameter: Tensor, is_split: bool) -> None:
    """The gradient norm must count every rank's shard of a split parameter, and a replicated one only once."""
    parameter.tensor_model_parallel = is_split  # type: ignore[attr-defined]


def ndim(parameter: Tensor) -> int:
    """A parameter's number of dimensions, even after stage 3 has replaced its data with an empty tensor."""
    return len(getattr(parameter, "ds_shape", parameter.shape))


def protect_recomputed(layers: list[nn.Module], are_shared: bool) -> None:
    """Make activation checkpointing safe under ZeRO stage 3.

    Stage 3 frees a recomputed layer's weights before their gradients arrive, unless the layer is a leaf module, which
    is gathered whole. A leaf may run only once in a pass, so ALBERT's one shared layer stays gathered instead.
    """
    for layer in layers:
        if are_shared:
            for parameter in layer.parameters():
                parameter.ds_persist = True  # type: ignore[attr-defined]
        else:
            utils.set_z3_leaf_module(layer, True)


def start_engine(
    root: nn.Module, optimizer: torch.optim.Optimizer | None, config: dict[str, Any], topology: Topology
) -> Any:
    """Wrap `root` in a DeepSpeed engine, which only scores if there is no optimizer."""
    with redirect_stdout(sys.stderr):
        engine, *_ = deepspeed.initialize(
            model=root, optimizer=optimizer, config=config, mpu=_ModelParallelUnit(topology)
        )
    # At stage 0 it would copy all gradients into one buffer. `average_gradients` does the job in pieces.
    engine.enable_backward_allreduce = engine.zero_optimization()
    if engine.fp16_enabled() and optimizer is not None:
        _loss_scaler(engine).raise_error_at_min_scale = False  # the loop reports that itself, with no traceback
    return engine


def average_gradients(engine: Any) -> None:
    """All-reduce the gradients after a step's last backward pass. Above stage 0, ZeRO has done that already."""
    if not engine.zero_optimization() and engine.dp_world_size > 1:
        engine.allreduce_gradients(bucket_size=_STAGE_0_BUCKET)


def set_clipping(engine: Any, norm: float) -> None:
    """Change the norm that the next step clips to. DeepSpeed has no public way to do so."""
    engine._config.gradient_clipping = norm
    if engine.zero_optimization():
        engine.optimizer.clip_grad = norm


def had_finite_gradients(engine: Any) -> bool:
    """Whether the last step was applied, with a finite gradient norm. DeepSpeed reports any other norm as -1."""
    return engine.was_step_applied() and 0 <= float(engine.get_global_grad_norm() or 0) < math.inf


def get_loss_scaler_state(engine: Any) -> dict[str, Any]:
    """The counters of fp16's dynamic loss scaling. In other precisions there are none."""
    scaler = _loss_scaler(engine)
    return {name: getattr(scaler, name) for name in _SCALER_COUNTERS if hasattr(scaler, name)}


def set_loss_scaler_state(engine: Any, state: Mapping[str, Any]) -> None:
    for name in get_loss_scaler_state(engine).keys() & state.keys():
        setattr(_loss_scaler(engine), name, state[name])


def _loss_scaler(engine: Any) -> Any:
    return engine.optimizer.loss_scaler if engine.fp16_enabled() else None


@contextmanager
def gathered(parameter: Tensor, to_change: bool = False) -> Iterator[None]:
    """Inside the block, a parameter that stage 3 has partitioned is whole. With `to_change`, rank 0's edits stay."""
    with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0 if to_change else None), torch.no_grad():
        yield


class ZeroState:
    """Reads and writes a parameter's fp32 master weight and Adam's state as whole tensors, which ZeRO partitions."""

    def __init__(self, engine: Any, topology: Topology, moments: Sequence[str]) -> None:
        self._zero, self._group = engine.optimizer, topology.data
        self._is_stage_3 = engine.zero_optimization_stage() == 3
        flat = (
            self._zero.fp32_partitioned_groups_flat if self._is_stage_3 else self._zero.single_partition_of_fp32_groups
        )
        # Adam makes its state in the first step, which is too late to load a checkpoint into.
        self._states = [self._zero.optimizer.state[partition] for partition in flat]
        for state, partition in zip(self._states, flat, strict=True):
            state.update({key: torch.zeros_like(partition) for key in moments}, step=partition.new_zeros(()))
        if not self._is_stage_3:
            self._zero._lazy_init_hp_params_optimizer_state()

    def read(self, parameter: Tensor, key: str) -> Tensor | None:
        if key == "step":
            return self._states[0]["step"].clone()
        if key == "weight":
            return utils.safe_get_full_fp32_param(parameter)
        return utils.safe_get_full_optimizer_state(parameter, key)

    def write(self, parameter: Tensor, key: str, value: Tensor) -> None:
        if key == "step":
            for state in self._states:
                state["step"].clamp_(min=float(value))
            return
        if key == "weight":
            with gathered(parameter, to_change=True):
                parameter.copy_(value)
        state_key = None if key == "weight" else key
        if self._is_stage_3:
            # Its partitions are of one size, so the last is padded.
            pieces = nn.functional.pad(value.flatten(), (0, -value.numel() % self._group.size)).chunk(self._group.size)
            self._zero.set_local_hp_param(pieces[self._group.rank], parameter, state_key)
        else:
            parameter.set_full_hp_param(value, state_key)  # type: ignore[attr-defined]


def zero_state(engine: Any, topology: Topology, moments: Sequence[str]) -> ZeroState | None:
    """None at stage 0, where the optimizer keeps its state as it does in plain PyTorch."""
    return ZeroState(engine, topology, moments) if engine.zero_optimization() else None
