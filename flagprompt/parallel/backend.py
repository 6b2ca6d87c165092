"""Every call into DeepSpeed. Some use its private names, which is why setup.cfg pins its version."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from flagprompt.errors import FlagpromptError, first_line
from flagprompt.parallel.ranks import Topology
from flagprompt.utils.launch import is_main_rank

# It logs and prints to standard output, which is kept for results.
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
MOMENTS = ("exp_avg", "exp_avg_sq")


class _ModelParallelUnit:
    """The groups, in the form in which DeepSpeed takes them from a model that shards itself."""

    def __init__(self, topology: Topology) -> None:
        for kind, group in (("model", topology.tensor), ("data", topology.data)):
            for name, value in (("rank", group.rank), ("world_size", group.size), ("group", group.handle)):
                setattr(self, f"get_{kind}_parallel_{name}", lambda value=value: value)


def check_config(config: dict[str, Any], topology: Topology) -> None:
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


def protect_recomputed(layers: list[nn.Module], are_shared: bool) -> None:
    """Stage 3 frees a recomputed layer's weights before their gradients arrive, unless it fetches the layer whole.

    A layer that is fetched whole may run only once in a pass, so ALBERT's one shared layer stays gathered instead.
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
    with redirect_stdout(sys.stderr):
        engine, *_ = deepspeed.initialize(
            model=root, optimizer=optimizer, config=config, mpu=_ModelParallelUnit(topology)
        )
    # At stage 0 it would copy all gradients into one buffer. `average_gradients` does the job in pieces.
    engine.enable_backward_allreduce = engine.zero_optimization()
    if engine.fp16_enabled() and optimizer is not None:
        loss_scaler(engine).raise_error_at_min_scale = False  # the loop says so, with no traceback
    return engine


def average_gradients(engine: Any) -> None:
    """After a step's last backward pass. ZeRO has done this already."""
    if not engine.zero_optimization() and engine.dp_world_size > 1:
        engine.allreduce_gradients(bucket_size=_STAGE_0_BUCKET)


def set_clipping(engine: Any, norm: float) -> None:
    engine._config.gradient_clipping = norm
    if engine.zero_optimization():
        engine.optimizer.clip_grad = norm


def loss_scaler(engine: Any) -> Any:
    return engine.optimizer.loss_scaler if engine.fp16_enabled() else None


@contextmanager
def gathered(parameter: Tensor, to_change: bool = False) -> Iterator[None]:
    """Inside, a parameter that stage 3 has partitioned is whole."""
    with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0 if to_change else None), torch.no_grad():
        yield


class ZeroState:
    """A parameter's fp32 weight and Adam's state, whole, wherever ZeRO keeps their pieces."""

    def __init__(self, engine: Any, topology: Topology) -> None:
        self._zero, self._group = engine.optimizer, topology.data
        self._is_stage_3 = engine.zero_optimization_stage() == 3
        flat = (
            self._zero.fp32_partitioned_groups_flat if self._is_stage_3 else self._zero.single_partition_of_fp32_groups
        )
        # Adam makes its state in the first step, which is too late to load a checkpoint into.
        self._states = [self._zero.optimizer.state[partition] for partition in flat]
        for state, partition in zip(self._states, flat, strict=True):
            state.update({key: torch.zeros_like(partition) for key in MOMENTS}, step=partition.new_zeros(()))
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
