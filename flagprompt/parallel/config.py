"""Reads a DeepSpeed config, merges it with the options, and builds the config that DeepSpeed is given."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from flagprompt.errors import FlagpromptError, first_line, listing, located
from flagprompt.io.text_files import read_text
from flagprompt.options import ScoringOptions, TrainingOptions
from flagprompt.parallel.config_keys import PASSED_ON, check_keys
from flagprompt.utils.dry_run import planned_ranks
from flagprompt.utils.launch import current_launch
from flagprompt.utils.reporting import log

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_USUAL_DECAY_PEAK = 1e-3  # DeepSpeed's WarmupDecayLR rises to this, whatever the optimizer's rate
_ALIGNMENT = 2**16  # DeepSpeed refuses a bucket of odd size
# DeepSpeed's defaults for its buffers, in parameters. They suit the largest models, and would hold a smaller one whole.
_BUFFERS = {
    **dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 5 * 10**8),
    **dict.fromkeys(("sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"), 10**9),
    "stage3_prefetch_bucket_size": 5 * 10**7,
}


@dataclass(frozen=True)
class Config:
    """A user's DeepSpeed config, checked against the keys that flagprompt honours."""

    name: str  # for messages
    values: dict[str, Any]  # without the "auto" values, except the scheduler's, which the Schedule fills in

    @classmethod
    def load(cls, source: str | Path | Mapping[str, Any] | None) -> Self:
        name = "the DeepSpeed config" if source is None or isinstance(source, Mapping) else str(source)
        with located(name):
            values = (source or {}) if source is None or isinstance(source, Mapping) else _parse(Path(source))
            check_keys(values)
            config = cls(name, _without_auto(values))
            config._check_together()
        return config

    def _section(self, *path: str) -> dict[str, Any]:
        section = self.values
        for key in path:
            section = section.get(key, {})
        return section

    def _check_together(self) -> None:
        optimizer = self._section("optimizer").get("type", "AdamW")
        if optimizer.lower() not in ("adam", "adamw", "fusedadam", "cpuadam"):
            raise FlagpromptError(f"flagprompt trains with AdamW, not {optimizer}")
        if self._section("fp16").get("enabled") and self._bf16().get("enabled"):
            raise FlagpromptError("fp16 and bf16 are both enabled")
        zero = self._zero()
        for name, stage in (("offload_optimizer", 1), ("offload_param", 3)):
            if zero.get(name, {}).get("device") == "cpu" and zero.get("stage", stage) < stage:
                raise FlagpromptError(f"{name} needs ZeRO stage {stage}, and the stage is {zero['stage']}")

    @property
    def tensor_size(self) -> int | None:
        """The number of ranks that share one copy of the model, if the config gives it."""
        return self._section("tensor_parallel").get("autotp_size") or None

    def _bf16(self) -> dict[str, Any]:
        return self._section("bfloat16") | self._section("bf16")

    def _zero(self) -> dict[str, Any]:
        """A copy of the ZeRO section, with the deprecated offload keys in their present form."""
        zero = dict(self._section("zero_optimization"))
        for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
            if zero.pop(old, False):
                zero.setdefault(new, {"device": "cpu"})
        return zero

    def settle[Given: ScoringOptions](self, options: Given) -> Given:
        """The options, with the config's values for those that are not set. Where both set a value, the option wins."""
        with located(self.name):
            offered, given = self.as_options(options), options.changed()
            overridden = [
                f"{name} {given[name]} in place of {value}"
                for name, value in offered.items()
                if given.get(name, value) != value
            ]
            if isinstance(options, TrainingOptions) and self._section("scheduler") and not self.scheduler(options):
                overridden.append(f"warmup {options.warmup} in place of the scheduler")
            if overridden:
                log.info("%s is overridden: %s", self.name, listing(overridden))
            return replace(options, **offered | given)

    def as_options(self, options: ScoringOptions) -> dict[str, Any]:
        """The config's values, under the names of the options that mean the same."""
        is_fp16, is_bf16 = self._section("fp16").get("enabled"), self._bf16().get("enabled")
        offered: dict[str, Any] = {
            "model_parallel_size": self.tensor_size,
            "precision": "fp16" if is_fp16 else {True: "bf16", False: "fp32", None: None}[is_bf16],
        }
        if isinstance(options, TrainingOptions):
            adam, peak = self._section("optimizer", "params"), self._section("scheduler", "params").get("warmup_max_lr")
            if peak is None and self._section("scheduler").get("type") == "WarmupDecayLR":
                peak = _USUAL_DECAY_PEAK
            offered |= self._batch_sizes(options, options.model_parallel_size or offered["model_parallel_size"] or 1)
            offered |= {
                "max_grad_norm": self.values.get("gradient_clipping"),
                "lr": adam.get("lr") if peak in (None, "auto") else peak,
                "weight_decay": adam.get("weight_decay"),
                "adam_betas": tuple(adam["betas"]) if "betas" in adam else None,
                "adam_epsilon": adam.get("eps"),
                "drop_last": self.values.get("dataloader_drop_last"),
                "log_interval": self.values.get("steps_per_print"),
                "checkpoint_activations": self._section("activation_checkpointing").get("partition_activations")
                or None,
            }
        return {name: value for name, value in offered.items() if value is not None}

    def _batch_sizes(self, options: TrainingOptions, tensor_size: int) -> dict[str, Any]:
        """Solve DeepSpeed's rule: batch = micro-batch x accumulation steps x data-parallel copies of the model."""
        batch, micro_batch, accumulation = (self.values.get(key, 0) for key in _BATCH_KEYS)
        launch = current_launch()
        copies = max(1, (planned_ranks() or (launch.size if launch else 1)) // tensor_size)
        passes = copies * (accumulation or 1)
        if micro_batch and not batch:
            batch = micro_batch * passes
        elif accumulation and not micro_batch:
            if whole := options.batch_size or batch:
                micro_batch = math.ceil(whole / passes)
            elif options.micro_batch_size is not None:
                batch = options.micro_batch_size * passes
            elif accumulation > 1:
                raise FlagpromptError("gradient_accumulation_steps needs a batch size or a micro-batch size beside it")
        elif accumulation and batch != micro_batch * passes and not (options.batch_size or options.micro_batch_size):
            raise FlagpromptError(
                f"train_batch_size {batch} is not the micro-batch size times gradient_accumulation_steps times the "
                f"copies of the model, {micro_batch} x {accumulation} x {copies}"
            )
        return {"batch_size": batch or None, "micro_batch_size": micro_batch or None}

    def scheduler(self, options: TrainingOptions) -> dict[str, Any] | None:
        """The scheduler's type and params, which may be "auto". None if there is none, or `warmup` replaces it."""
        section = self._section("scheduler")
        params = {name: value for name, value in section.get("params", {}).items() if value is not None}
        if not section or (options.warmup is not None and params.get("warmup_num_steps") != "auto"):
            return None
        return {"type": section["type"], **params}

    def for_engine(self, precision: str, tensor_size: int, data_size: int, max_grad_norm: float = 0) -> dict[str, Any]:
        """The config that DeepSpeed is given. Its batch sizes are placeholders, as the engine ends each step itself."""
        zero = self._zero()
        offloads = any(zero.get(name, {}).get("device") == "cpu" for name in ("offload_optimizer", "offload_param"))
        # With two copies in fp32, stage 1's own buffers cancel what it saves, and it sends twice as much as stage 0.
        needed = 3 if zero.get("offload_param", {}).get("device") == "cpu" else int(offloads or data_size > 2)
        zero.setdefault("stage", needed)
        if tensor_size > 1 and data_size == 1 and not offloads and zero["stage"] in (1, 2, 3):
            zero["stage"] = 0  # with one copy of the model, ZeRO has nothing to share and only adds buffers
        if precision != "fp32" and zero["stage"] in (0, 1):
            # At stage 0 DeepSpeed keeps no fp32 copy, so small updates round away. Its stage 1 with fp32
            # accumulation is another optimizer altogether.
            zero["stage"] = 2 if self._section("data_types").get("grad_accum_dtype") == "fp32" else 1
        return {
            **{key: value for key, value in self.values.items() if key in PASSED_ON},
            "zero_optimization": zero,
            "fp16": {"initial_scale_power": 16, **self._section("fp16"), "enabled": precision == "fp16"},
            "bf16": {**self._bf16(), "enabled": precision == "bf16"},
            "gradient_clipping": max_grad_norm,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,  # above 1, or offloading overwrites gradients where it should add them
            "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own Adam would have to be compiled
        }


def with_buffer_sizes(config: dict[str, Any], parameters: int) -> dict[str, Any]:
    """Size each of ZeRO's buffers that the config doesn't set to a twentieth of the model's parameters."""
    share = math.ceil(parameters / 20 / _ALIGNMENT) * _ALIGNMENT
    sizes = {key: min(usual, share) for key, usual in _BUFFERS.items()}
    return {**config, "zero_optimization": sizes | config["zero_optimization"]}


def _parse(path: Path) -> Mapping[str, Any]:
    import hjson  # DeepSpeed's own reader, which allows comments

    try:
        values = hjson.loads(read_text(path))
    except hjson.HjsonDecodeError as error:
        raise FlagpromptError(f"it is not valid JSON: {first_line(error)}") from None
    if not isinstance(values, Mapping):
        raise FlagpromptError("it is not a JSON object")
    return values


def _without_auto(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, Mapping) and key != "scheduler" else value
        for key, value in values.items()
        if value not in ("auto", None)
    }
