"""Every key of a DeepSpeed config is honoured or refused."""

import sys

import pytest
import torch

from flagprompt import FlagpromptError, ScoringOptions, TrainingOptions, fit
from flagprompt.parallel.config import Config, with_buffer_sizes
from flagprompt.training.schedule import Schedule
from samples import reviews, sentiment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed runs on Linux")

STEPS, OPTIMIZER_LR = 12, 3e-4


def planned(kind, params, **given):
    scheduler = {"type": kind, "params": params}
    config = Config.load({"optimizer": {"type": "Adam", "params": {"lr": OPTIMIZER_LR}}, "scheduler": scheduler})
    options = config.settle(TrainingOptions(**{"steps": STEPS} | given))
    return Schedule.plan(options, 40, 1.0, config.scheduler(options))


def rates(kind, params, **given):
    schedule = planned(kind, params, **given)
    return [schedule.learning_rate(step) for step in range(1, STEPS + 1)]


def deepspeeds_rates(kind, params, lr=OPTIMIZER_LR):
    """As its engine goes: the optimizer's step, and then the scheduler's."""
    from deepspeed.runtime import lr_schedules

    optimizer = torch.optim.Adam([torch.zeros(1)], lr)
    scheduler, found = getattr(lr_schedules, kind)(optimizer, **params), []
    for _ in range(STEPS):
        found.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    return found


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {"warmup_min_lr": 0, "warmup_max_lr": 2e-5, "warmup_num_steps": 5}),
        ("WarmupLR", {"warmup_min_lr": 1e-6, "warmup_type": "linear"}),
        ("WarmupDecayLR", {"warmup_max_lr": 2e-5, "warmup_num_steps": 3, "total_num_steps": 9}),
        ("WarmupDecayLR", {"warmup_num_steps": 3, "total_num_steps": 20}),
        (
            "WarmupCosineLR",
            {"warmup_num_steps": 4, "total_num_steps": 9, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1},
        ),
    ],
)
def test_the_schedule_is_the_one_that_deepspeed_would_run(kind, params):
    assert rates(kind, params) == deepspeeds_rates(kind, params)


def test_options_override_the_scheduler_and_fill_in_its_autos():
    params = {"warmup_max_lr": 2e-5, "warmup_num_steps": 3, "total_num_steps": STEPS}
    assert rates("WarmupDecayLR", params, lr=0.5) == deepspeeds_rates("WarmupDecayLR", params | {"warmup_max_lr": 0.5})
    assert rates("WarmupDecayLR", params, warmup=0)[:2] == pytest.approx([2e-5, 2e-5 * 11 / 12])
    autos = dict.fromkeys([*params, "warmup_min_lr"], "auto")
    assert rates("WarmupDecayLR", autos, lr=2e-5, warmup=0.25) == deepspeeds_rates("WarmupDecayLR", params)


def test_a_schedule_that_never_leaves_zero_is_an_error():
    with pytest.raises(FlagpromptError, match="learning rate of 0"):
        planned("WarmupLR", {}, steps=2).check_learns()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"dataloader_drop_last": True}, {"drop_last": True}),
        ({"steps_per_print": 7}, {"log_interval": 7}),
        ({"activation_checkpointing": {"partition_activations": True}}, {"checkpoint_activations": True}),
        ({"train_batch_size": 12, "gradient_accumulation_steps": 4}, {"batch_size": 12, "micro_batch_size": 3}),
        ({"csv_monitor": {"enabled": False, "job_name": "old"}, "wall_clock_breakdown": False}, {}),
    ],
)
def test_keys_become_options(config, expected):
    assert Config.load(config).settle(TrainingOptions()).changed() == expected


def test_scoring_takes_the_configs_precision():
    assert Config.load({"bf16": {"enabled": False}}).settle(ScoringOptions()).precision == "fp32"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(({name: {"enabled": True}}, f"{name}: flagprompt") for name in ("csv_monitor", "tensorboard", "wandb")),
        ({"wall_clock_breakdown": True}, "wall_clock_breakdown"),
        ({"checkpoint": {"load_universal": True}}, "checkpoint: flagprompt supports only false"),
        ({"scheduler": {"type": "OneCycle"}}, "unknown scheduler type 'OneCycle'"),
        ({"scheduler": {"type": "WarmupLR", "params": {"total_num_steps": 9}}}, "unknown key 'total_num_steps'"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "cubic"}}}, "warmup_type"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "adam_w_mode: .* AdamW"),
        ({"optimizer": {"params": {"bias_correction": False}}}, "bias_correction"),
        ({"activation_checkpointing": {"cpu_checkpointing": True}}, "cpu_checkpointing"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "doesn't support 'nvme'"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "needs ZeRO stage 3"),
        ({"data_types": {"grad_dtype": "fp32"}}, "data_types: unknown key 'grad_dtype'"),
        ({"fp16": {"enabled": "false"}}, "fp16: enabled"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
        ({"gradient_accumulation_steps": 4}, "needs a batch size"),
        ({"train_batch_size": 9, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}, "2 x 2 x 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused(config, message):
    with pytest.raises(FlagpromptError, match=message):
        Config.load(config).settle(TrainingOptions())


def test_a_recipe_has_the_configs_optimizer_and_scheduler():
    configs = [
        {},
        {"optimizer": {"params": {"lr": 0.1}}},
        {"scheduler": {"type": "WarmupLR"}},
        {"zero_optimization": {}},
    ]
    recipes = [
        fit(
            sentiment(),
            reviews(),
            method=lambda job: job.recipe("pet", []),
            options=TrainingOptions(deepspeed_config=each),
        )
        for each in configs
    ]
    assert [recipe == recipes[0] for recipe in recipes] == [True, False, False, True]


def test_buffers_are_sized_by_the_model_unless_the_config_says():
    sizes = with_buffer_sizes({"zero_optimization": {"reduce_bucket_size": 7}}, 124_697_433)["zero_optimization"]
    assert sizes["reduce_bucket_size"] == 7
    assert sizes["allgather_bucket_size"] == pytest.approx(124_697_433 / 20, rel=0.02)
    assert sizes["allgather_bucket_size"] % 2 == 0
