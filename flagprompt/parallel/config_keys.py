"""The allow-list of a DeepSpeed config: the keys that flagprompt honours, with their types."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from flagprompt.errors import FlagpromptError, located, unknown


class Only(NamedTuple):
    """The rule for a key that may have only one value. For a whole section, that is the value of its `enabled`."""

    value: Any
    advice: str = ""


def _each(names: str, rule: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), rule)


_OFF = Only(False)
_COUNT = Annotated[int, msgspec.Meta(ge=1)]
_AMOUNT = Annotated[float, msgspec.Meta(ge=0)]
_RATE = Annotated[float, msgspec.Meta(gt=0)]
_WARMUP = {"warmup_num_steps": _COUNT, "warmup_type": Literal["log", "linear"], "last_batch_iteration": Only(-1)}
_WARMUP_LR = _WARMUP | {"warmup_min_lr": _AMOUNT, "warmup_max_lr": _RATE}
SCHEDULERS = {
    "WarmupLR": _WARMUP_LR,
    "WarmupDecayLR": _WARMUP_LR | {"total_num_steps": _COUNT},
    "WarmupCosineLR": _WARMUP | {"total_num_steps": _COUNT} | _each("warmup_min_ratio cos_min_ratio", _AMOUNT),
}
_OFFLOAD = {"device": Literal["none", "cpu"], "pin_memory": bool, "ratio": Only(1)}
_OFFLOAD |= _each("fast_init pipeline_read pipeline_write super_offload", _OFF)
_BF16 = {"enabled": bool, "immediate_grad_update": bool}
_BF16 |= _each("bf16_master_weights_and_grads bf16_optimizer_states", _OFF)

# These keys are passed on to DeepSpeed. flagprompt acts on the others itself.
PASSED_ON: dict[str, Any] = {
    "zero_optimization": {
        "stage": Literal[0, 1, 2, 3],
        **_each("offload_optimizer offload_param", _OFFLOAD),
        **_each(
            """contiguous_gradients reduce_scatter allgather_partitions overlap_comm round_robin_gradients
            use_multi_rank_bucket_allreduce ignore_unused_parameters memory_efficient_linear cpu_offload
            cpu_offload_param stage3_use_all_reduce_for_fetch_params stage3_gather_16bit_weights_on_model_save
            stage3_gather_fp16_weights_on_model_save""",
            bool,
        ),
        **_each(
            """reduce_bucket_size allgather_bucket_size sub_group_size stage3_prefetch_bucket_size
            stage3_param_persistence_threshold stage3_model_persistence_threshold stage3_max_live_parameters
            stage3_max_reuse_distance""",
            _AMOUNT,
        ),
        **_each(
            """zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zenflow
            elastic_checkpoint legacy_stage1 cpu_offload_use_pin_memory""",
            _OFF,
        ),
        "zero_hpz_partition_size": Only(1),
    },
    "fp16": {
        **_each("enabled consecutive_hysteresis", bool),
        **_each("loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale", _AMOUNT),
        **_each("auto_cast fp16_master_weights_and_grads", _OFF),
    },
    "bf16": _BF16,
    "data_types": {"grad_accum_dtype": Literal["fp32", "bf16", "fp16"]},
    "communication_data_type": Literal["fp32", "bf16", "fp16"],
    "gradient_predivide_factor": _RATE,
    **_each("prescale_gradients disable_allgather zero_allow_untested_optimizer", bool),
    "log_level": str,
}
_KEYS = PASSED_ON | {
    **_each("train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps steps_per_print", _COUNT),
    "gradient_clipping": _AMOUNT,
    "dataloader_drop_last": bool,
    "bfloat16": _BF16,
    "optimizer": {
        "type": str,
        "legacy_fusion": _OFF,
        "params": {
            **_each("lr eps", _RATE),
            "weight_decay": _AMOUNT,
            "betas": tuple[float, float],
            "torch_adam": bool,  # either one does the same arithmetic
            **_each("adam_w_mode bias_correction", Only(True, "it trains with AdamW")),
            "amsgrad": _OFF,
        },
    },
    "tensor_parallel": {"autotp_size": Annotated[int, msgspec.Meta(ge=0)]},
    "activation_checkpointing": {
        "partition_activations": bool,
        **_each(
            """cpu_checkpointing contiguous_memory_optimization number_checkpoints synchronize_checkpoint_boundary
            profile""",
            Only(False, "use the option checkpoint_activations"),
        ),
    },
    # DeepSpeed sees only placeholder batch sizes, so whatever it measured would be wrong.
    **_each(
        """tensorboard wandb comet csv_monitor flops_profiler comms_logger wall_clock_breakdown memory_breakdown
        dump_state""",
        Only(False, "training's figures are in the run's history, and tensorboard or report_to charts them"),
    ),
    **_each(
        """amp torch_autocast sparse_gradients pipeline hybrid_engine elasticity autotuning compile nebula aio timers
        checkpoint data_efficiency curriculum_learning compression_training expert_parallel
        zero_force_ds_cpu_optimizer""",
        _OFF,
    ),
    "sequence_parallel_size": Only(1),
}


def check_keys(values: Mapping[str, Any]) -> None:
    """Raise an error for the first key that would not be honoured."""
    scheduler = values.get("scheduler") or {"type": "WarmupLR"}
    kind = scheduler.get("type") if isinstance(scheduler, Mapping) else scheduler
    if str(kind) not in SCHEDULERS:
        raise unknown("scheduler type", kind, SCHEDULERS)
    _check_section(values, _KEYS | {"scheduler": {"type": str, "params": SCHEDULERS[str(kind)]}})


def _check_section(section: Any, rules: Mapping[str, Any]) -> None:
    if not isinstance(section, Mapping):
        raise FlagpromptError("it must be a JSON object")
    for key, value in section.items():
        if key not in rules:
            raise unknown("key", key, [name for name, rule in rules.items() if not isinstance(rule, Only)])
        if value not in ("auto", None):
            with located(key):
                _check_value(value, rules[key])


def _check_value(value: Any, rule: Any) -> None:
    if isinstance(rule, dict):
        _check_section(value, rule)
    elif isinstance(rule, Only):
        said = value.get("enabled", bool(value)) if isinstance(value, Mapping) else value
        if said not in (rule.value, "auto"):
            wanted = msgspec.json.encode(rule.value).decode()
            raise FlagpromptError(f"flagprompt supports only {wanted} here" + (rule.advice and f"; {rule.advice}"))
    else:
        try:
            msgspec.convert(value, rule)
        except msgspec.ValidationError as error:
            raise FlagpromptError(f"flagprompt doesn't support {value!r} here ({error})") from None
