"""The memory that a job will need on each device, and a setting that would need less.

A `Simulation` counts what the model's passes allocate. `engine_memory` adds what the engines hold around them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import psutil
import torch

from flagprompt.cloze import Batch
from flagprompt.errors import FlagpromptError
from flagprompt.models import Hardware, Model, fastpaths
from flagprompt.models.batching import TokenBudget
from flagprompt.options import Adapter, TrainingOptions
from flagprompt.parallel.config import Config, with_buffer_sizes
from flagprompt.parallel.scoring import balance_tokens
from flagprompt.parallel.shards import check_shardable
from flagprompt.training.engine_memory import Passes, in_one_process, on_a_rank, plus
from flagprompt.training.objectives import Objective
from flagprompt.training.schedule import Schedule
from flagprompt.training.simulation import Simulation
from flagprompt.utils.launch import alone

# The rest of a device is left for the driver, and for the gaps that an allocator leaves between tensors.
_USABLE_SHARE = 0.9
# Scratch space for matrix products: cuBLAS takes 32 MiB in the forward pass's thread, and as much in the backward's.
_WORKSPACES = 2**26
_MOST_STEPS = 2000  # that are searched for the largest pass, unless an epoch has more


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a job needs on each of its devices, above what an idle process takes. All sizes are in bytes.

    Attributes:
        parts: What the memory holds at its peak, such as `weights`, `gradients`, `optimizer` and `activations`.
        on_host: What each process of a GPU job holds in host memory besides, while it trains. That is what a DeepSpeed
            config offloads, and the weights that have done best on dev.
        capacity: The memory that a device has.
        device: The kind of device, such as `cuda`.
        precision: The precision of the passes.
        ranks: The number of devices.
        suggestion: If the job doesn't fit, the options of the first setting that would, or None if none would.
        suggested: The estimate with those options.

    Examples:
        >>> estimate = MemoryEstimate({"weights": 3 * 10**9, "activations": 10**9}, 0, 8 * 10**9, "cuda", "bf16", 1)
        >>> estimate.total, estimate.fits
        (4000000000, True)
    """

    parts: Mapping[str, int]
    on_host: int
    capacity: int
    device: str
    precision: str
    ranks: int
    suggestion: Mapping[str, Any] | None = None
    suggested: MemoryEstimate | None = None

    @property
    def total(self) -> int:
        """The peak on each device."""
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        """Whether the peak leaves a tenth of the device free, for the driver and the allocator."""
        return self.total <= _USABLE_SHARE * self.capacity


@dataclass(frozen=True, eq=False)
class Workload:
    """One model of a job: the rows that it is trained on, if it has an objective, and the sets that it scores."""

    model: Model
    scored: Sequence[Batch]
    trained: Batch | None = None
    objective: Objective | None = None
    keeps_best: bool = False  # whether a copy of the weights that do best on dev is kept


def estimate(
    workloads: Sequence[Workload], options: TrainingOptions, ranks: int | None, capacity: int | None
) -> MemoryEstimate:
    """The peak over workloads that run one after another. `ranks` is None for a process that no launcher starts."""
    estimator = _Estimator(workloads, options, ranks, capacity)
    found = estimator.of({})
    if found.fits:
        return found
    for changes in estimator.lighter_settings():
        if (lighter := estimator.of(changes)).fits:
            return replace(found, suggestion=changes, suggested=lighter)
    return found


class _Estimator:
    """Estimates one job under several settings, and simulates each model and each pass only once."""

    def __init__(
        self, workloads: Sequence[Workload], options: TrainingOptions, ranks: int | None, capacity: int | None
    ) -> None:
        self._workloads, self._ranks, self._config = workloads, ranks, Config.load(options.deepspeed_config)
        self._options = options = self._config.settle(options)
        self._tensor_size = options.model_parallel_size or 1
        self._copies, spare = divmod(ranks or 1, self._tensor_size)
        if spare:
            raise FlagpromptError(
                f"model_parallel_size {self._tensor_size} doesn't divide the number of ranks, {ranks}"
            )
        if options.precision == "int8" or options.device_map or options.max_memory:
            raise FlagpromptError("a dry run can't estimate int8 or a device_map, which fit themselves to the weights")
        self._hardware = _hardware(options, is_elsewhere=capacity is not None)
        self._capacity = capacity or _capacity(self._hardware.device, ranks or 1)
        self._trains = workloads[0].objective is not None
        self._simulation, self._passes = cache(self._simulate), cache(self._run_passes)

    def of(self, changes: Mapping[str, Any], with_passes: bool = True) -> MemoryEstimate:
        """The estimate with some options changed. Without the passes it is a lower bound, and quick."""
        options = replace(self._options, **changes)
        precision = changes.get("precision", self._hardware.precision)
        hardware = replace(self._hardware, precision=precision, quantization=options.quantization)
        peaks = [self._of_workload(workload, options, hardware, with_passes) for workload in self._workloads]
        return max(peaks, key=lambda peak: peak.total)

    def _of_workload(
        self, workload: Workload, options: TrainingOptions, hardware: Hardware, with_passes: bool
    ) -> MemoryEstimate:
        config = Config.load(options.deepspeed_config).for_engine(hardware.precision, self._tensor_size, self._copies)
        stage, recomputes = config["zero_optimization"]["stage"], options.checkpoint_activations
        check_shardable(workload.model, options, stage)
        has_engine = self._ranks is not None and (self._trains or stage == 3)
        model = self._simulation(workload, options.adapter, hardware, has_engine)
        rows = options.micro_batch_size if self._trains else options.batch_size
        passes = self._passes(workload, model, hardware, rows, recomputes) if with_passes else Passes()
        if has_engine:
            zero = with_buffer_sizes(config, model.parameters * self._tensor_size)["zero_optimization"]
            moments, on_host = on_a_rank(model, passes, zero, hardware.dtype.itemsize, self._copies, bool(recomputes))
        else:
            # CUDA graphs add to the gradients in place, so those stay between the steps.
            has_graphs = hardware.device.type == "cuda" and fastpaths.wants_cuda_graphs()
            moments, on_host = in_one_process(model, passes, keeps_gradients=has_graphs), 0
        parts = plus(max(moments, key=lambda each: sum(each.values())), buffers=_WORKSPACES + model.unpacked_bytes)
        if workload.keeps_best:
            on_host += 4 * model.trained / self._copies
        if hardware.device.type != "cuda":  # its memory is the host's
            parts, on_host = plus(parts, buffers=on_host), 0
        sizes = {name: round(size) for name, size in parts.items() if size}
        about = self._capacity, hardware.device.type, hardware.precision, self._ranks or 1
        return MemoryEstimate(sizes, round(on_host), *about)

    def lighter_settings(self) -> Iterator[dict[str, Any]]:
        """Changes that might make the job fit. Those that leave the result as it is come before those that don't."""
        for of_model in self._lighter_models():
            stages = [of_model | each for each in self._higher_stages(of_model)]
            if not (stages := [each for each in stages if self.of(each, with_passes=False).fits]):
                continue
            yield from stages
            if (smaller := self._smaller_passes()) and self.of(stages[-1] | smaller[-1]).fits:
                yield from (stage | of_pass for of_pass in smaller for stage in stages)

    def _lighter_models(self) -> Iterator[dict[str, Any]]:
        options = self._options
        changes: dict[str, Any] = {}
        yield changes
        if self._trains and options.peft is None:
            yield (changes := changes | {"peft": "lora"})
        if self._hardware.precision == "fp32":
            yield (changes := changes | {"precision": "bf16"})
        if options.quantization is None and self._tensor_size == 1 and self._stage() < 3:
            yield changes | {"quantization": "nf4"}

    def _stage(self) -> int:
        config = self._config.for_engine(self._hardware.precision, self._tensor_size, self._copies)
        return config["zero_optimization"]["stage"]

    def _higher_stages(self, changes: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        yield {}
        quantization = changes.get("quantization", self._options.quantization)
        is_quantized = self._workloads[0].model.is_in_nf4(quantization)
        for stage in (2, 3) if self._trains else (3,):
            if self._copies > 1 and stage > self._stage() and not (stage == 3 and is_quantized):
                zero = self._config.values.get("zero_optimization", {}) | {"stage": stage}
                yield {"deepspeed_config": self._config.values | {"zero_optimization": zero}}

    def _smaller_passes(self) -> list[dict[str, Any]]:
        options = self._options
        recomputed = {"checkpoint_activations": True} if self._trains and not options.checkpoint_activations else {}
        name = "micro_batch_size" if self._trains else "batch_size"
        rows = [count for count in (32, 8, 4, 2, 1) if count < (getattr(options, name) or math.inf)]
        return [recomputed] * bool(recomputed) + [recomputed | {name: count} for count in rows]

    def _simulate(
        self, workload: Workload, adapter: Adapter | None, hardware: Hardware, has_engine: bool
    ) -> Simulation:
        model = workload.model
        if adapter is not None and model.adapter is None:
            (model := copy(model)).adapt(adapter)
        if self._trains:
            model.check_trainable(hardware)
        return Simulation(model, hardware, self._trains, self._tensor_size, has_engine)

    def _run_passes(
        self, workload: Workload, simulation: Simulation, hardware: Hardware, rows: int | None, recomputes: bool
    ) -> Passes:
        budget, model = TokenBudget.for_hardware(hardware, rows), workload.model
        with torch.no_grad():
            scored = [
                self._largest_pass(model, each, [range(len(each))], budget)[0] for each in workload.scored if each
            ]
        scoring = max(map(simulation.scoring_pass, scored), default=0)
        if workload.trained is None or workload.objective is None:
            return Passes(scoring=scoring)
        schedule = Schedule.plan(self._options, len(workload.trained), usual_lr=0)
        steps = range(1, min(schedule.steps, max(schedule.steps_per_epoch, _MOST_STEPS)) + 1)
        batch, accumulates = self._largest_pass(model, workload.trained, list(map(schedule.indices, steps)), budget)
        return Passes(simulation.training_pass(workload.objective, batch, recomputes), scoring, accumulates)

    def _largest_pass(
        self, model: Model, records: Batch, steps: Sequence[Sequence[int]], budget: TokenBudget
    ) -> tuple[Batch, bool]:
        """The pass with the most tokens on any rank in any of these steps, and whether a rank ever takes several."""
        shapes = [model.shape(records, record) for record in records.records]
        shares = [
            [step[place] for place in share]
            for step in steps
            for share in balance_tokens([shapes[index] for index in step], self._copies)
        ]
        plans = [[[own[place] for place in group] for group in budget.plan([shapes[i] for i in own])] for own in shares]
        largest = max(
            (group for plan in plans for group in plan),
            key=lambda group: sum(shapes[index].rows for index in group) * shapes[group[0]].length,
        )
        return records.of(records.records[index] for index in largest), max(map(len, plans)) > 1


def _hardware(options: TrainingOptions, is_elsewhere: bool) -> Hardware:
    """The hardware of one rank. A GPU whose memory is given needn't be on this machine, and is taken to have bf16."""
    if options.device == "cuda" and not torch.cuda.is_available():
        if not is_elsewhere:
            raise FlagpromptError("this machine has no GPU; to plan for one elsewhere, give its size as device_memory")
        precision = "bf16" if options.precision == "auto" else options.precision
        return Hardware(torch.device("cuda"), precision, options.quantization)
    with alone():
        of_one: dict[str, Any] = {
            "model_parallel_size": None,
            "deepspeed_config": None,
            "rank_timeout": TrainingOptions.rank_timeout,
        }
        return Hardware.choose(replace(options, **of_one))


def _capacity(device: torch.device, ranks: int) -> int:
    """All of a GPU's memory. Other devices share what the host has free."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().available // ranks
