"""Reads a DeepSpeed config, and settles what it shares with the options."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from flagprompt.errors import FlagpromptError, first_line, listing, located, unknown
from flagprompt.io.text_files import read_text
from flagprompt.options import ScoringOptions, TrainingOptions
from flagprompt.utils.launch import current_launch
from flagprompt.utils.reporting import log

O = TypeVar("O", bound=ScoringOptions)  # noqa: E741

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# Sections that DeepSpeed doesn't check, with their keys. They are read here and not passed on.
_OWNED_SECTIONS = {
    "optimizer": "type params legacy_fusion",
    "scheduler": "type params",
    "tensor_parallel": "autotp_size",
    "activation_checkpointing": """partition_activations cpu_checkpointing contiguous_memory_optimization
        number_checkpoints synchronize_checkpoint_boundary profile""",
}
_ADAM_KEYS = ("lr", "betas", "eps", "weight_decay", "torch_adam", "adam_w_mode", "bias_correction")
_PASSED_ON = """zero_optimization fp16 bf16 bfloat16 data_types communication_data_type prescale_gradients
    gradient_predivide_factor disable_allgather zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
    steps_per_print wall_clock_breakdown memory_breakdown dump_state timers log_level flops_profiler comms_logger
    tensorboard wandb comet csv_monitor aio checkpoint dataloader_drop_last""".split()  # noqa: SIM905
# DeepSpeed's other features, which would change what a step means. A config may name them as switched off.
_UNSUPPORTED = """amp torch_autocast sparse_gradients pipeline hybrid_engine elasticity autotuning compile nebula
    data_efficiency curriculum_learning compression_training sequence_parallel_size expert_parallel""".split()  # noqa: SIM905
_ALIGNMENT = 2**16  # DeepSpeed refuses a bucket of odd size
# DeepSpeed's defaults for its buffers, in parameters. They suit the largest models, and would hold a smaller one whole.
_BUFFERS = {
    **dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 5 * 10**8),
    **dict.fromkeys(("sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"), 10**9),
    "stage3_prefetch_bucket_size": 5 * 10**7,
}


@dataclass(frozen=True)
class Config:
    name: str
    values: dict[str, Any]  # with every "auto" left out

    @classmethod
    def load(cls, source: str | Path | Mapping[str, Any] | None) -> Self:
        if source is None or isinstance(source, Mapping):
            config = cls("the DeepSpeed config", _without_auto(source or {}))
        else:
            with located(source):
                config = cls(str(source), _without_auto(_parse(Path(source))))
        with located(config.name):
            config._check()
        return config

    def _section(self, *path: str) -> dict[str, Any]:
        section = self.values
        for key in path:
            section = section.get(key, {})
            if not isinstance(section, dict):
                raise FlagpromptError(f"{'.'.join(path)} must be a JSON object")
        return section

    def _check(self) -> None:
        for key in self.values.keys() & _UNSUPPORTED:
            value = self.values[key]
            if value and not (isinstance(value, dict) and value.get("enabled") is False):
                raise FlagpromptError(f"flagprompt doesn't support {key!r}")
        known = [*_BATCH_KEYS, "gradient_clipping", *_OWNED_SECTIONS, *_PASSED_ON]
        _check_keys("key", self.values.keys() - _UNSUPPORTED, known)
        for name, keys in _OWNED_SECTIONS.items():
            _check_keys(f"key in {name}", self._section(name), keys.split())
        optimizer = str(self._section("optimizer").get("type", "AdamW"))
        if optimizer.lower() not in ("adam", "adamw", "fusedadam", "cpuadam"):
            raise FlagpromptError(f"flagprompt trains with AdamW, not {optimizer}")
        _check_keys("key in optimizer.params", self._section("optimizer", "params"), _ADAM_KEYS)
        for key in self.values.keys() & _BATCH_KEYS:
            if not isinstance(self.values[key], int) or self.values[key] < 1:
                raise FlagpromptError(f'{key} must be a whole number above 0, or "auto"')
        for name in ("fp16", "bf16", "bfloat16"):
            self._section(name)
        for name in ("offload_optimizer", "offload_param"):
            if self._section("zero_optimization", name).get("device") == "nvme":
                raise FlagpromptError(f'flagprompt offloads only to "cpu", and {name} asks for "nvme"')

    def settle(self, options: O) -> O:
        """The config fills in what the options leave open. Where both speak, the option wins."""
        offered: dict[str, Any] = {"model_parallel_size": self._section("tensor_parallel").get("autotp_size") or None}
        if isinstance(options, TrainingOptions):
            offered |= self._training_values(options.model_parallel_size or offered["model_parallel_size"] or 1)
        offered = {name: value for name, value in offered.items() if value is not None}
        taken = {name: value for name, value in offered.items() if getattr(options, name) in (None, "auto")}
        overridden = [
            f"{name} {getattr(options, name)} in place of {value}"
            for name, value in offered.items()
            if name not in taken and getattr(options, name) != value
        ]
        if isinstance(options, TrainingOptions):
            overridden += [
                f"the trainer's own {key}" for key in ("scheduler", "activation_checkpointing") if key in self.values
            ]
        if overridden:
            log.info("%s is overridden: %s", self.name, listing(overridden))
        with located(self.name):
            return replace(options, **taken)

    def _training_values(self, tensor_size: int) -> dict[str, Any]:
        batch, micro_batch, accumulation = (self.values.get(key) for key in _BATCH_KEYS)
        if batch is None and micro_batch is not None:
            launch = current_launch()
            batch = micro_batch * (accumulation or 1) * max(1, (launch.size if launch else 1) // tensor_size)
        switches = {name: self._section(name).get("enabled") for name in ("fp16", "bf16", "bfloat16")}
        enabled = [name.replace("bfloat16", "bf16") for name, is_on in switches.items() if is_on]
        is_bf16_off = False in (switches["bf16"], switches["bfloat16"])
        adam = self._section("optimizer", "params")
        return {
            "batch_size": batch,
            "micro_batch_size": micro_batch,
            "precision": enabled[0] if enabled else "fp32" if is_bf16_off else None,
            "max_grad_norm": self.values.get("gradient_clipping"),
            "lr": adam.get("lr", self._section("scheduler", "params").get("warmup_max_lr")),
            "weight_decay": adam.get("weight_decay"),
            "adam_betas": tuple(adam["betas"]) if "betas" in adam else None,
            "adam_epsilon": adam.get("eps"),
        }

    def for_engine(self, precision: str, tensor_size: int, data_size: int, max_grad_norm: float = 0) -> dict[str, Any]:
        """What DeepSpeed is given. Its batch settings are nominal, as the caller says where each step ends."""
        zero = dict(self._section("zero_optimization"))
        for old, new in (("cpu_offload", "offload_optimizer"), ("cpu_offload_param", "offload_param")):
            if zero.pop(old, False):
                zero.setdefault(new, {"device": "cpu"})
        offloads = any(zero.get(name, {}).get("device") == "cpu" for name in ("offload_optimizer", "offload_param"))
        # For two copies in fp32, what stage 1 saves goes on its own copies, and it has twice as much to send.
        needed = 3 if zero.get("offload_param", {}).get("device") == "cpu" else int(offloads or data_size > 2)
        zero.setdefault("stage", needed)
        if tensor_size > 1 and data_size == 1 and not offloads and zero["stage"] in (1, 2, 3):
            zero["stage"] = 0  # with one copy of the model, ZeRO has nothing to share and only adds buffers
        if precision != "fp32" and zero["stage"] in (0, 1):
            # At stage 0 DeepSpeed keeps no fp32 copy, so small updates round away. Its stage 1 with fp32
            # accumulation is another optimizer altogether.
            zero["stage"] = 2 if self._section("data_types").get("grad_accum_dtype") == "fp32" else 1
        return {
            **{key: value for key, value in self.values.items() if key in _PASSED_ON and key != "bfloat16"},
            "zero_optimization": zero,
            "fp16": {"initial_scale_power": 16, **self._section("fp16"), "enabled": precision == "fp16"},
            "bf16": {**self._section("bfloat16"), **self._section("bf16"), "enabled": precision == "bf16"},
            "gradient_clipping": max_grad_norm,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,  # above 1, or offloading overwrites gradients where it should add them
            "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own Adam would have to be compiled
        }


def with_buffer_sizes(config: dict[str, Any], parameters: int) -> dict[str, Any]:
    """Each buffer that an engine's config leaves open gets room for a twentieth of the model."""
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
        key: _without_auto(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if value not in ("auto", None)
    }


def _check_keys(what: str, keys: Collection[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise unknown(what, key, known)
