"""Lets a training that was stopped in format 1 go on with the defaults and the inputs that it was started with."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from flagprompt.cloze import CollateStrategy, collate_strategy, head_strategy
from flagprompt.models import Model
from flagprompt.options import TrainingOptions
from flagprompt.predictors.runs.manifest import MANIFEST, read_manifest
from flagprompt.tasks import PVP
from flagprompt.training.checkpoints import Checkpoints
from flagprompt.training.settings import task_digest


def resumed_settings(options: TrainingOptions) -> dict[str, Any] | None:
    """The settings of the checkpoint or finished run that the options resume, if it has format 1."""
    # With `overwrite`, another training may start here, and it must get today's defaults.
    if not options.resume or options.overwrite or options.save_dir is None:
        return None
    folder = Path(options.save_dir)
    if (folder / MANIFEST).exists():
        training = read_manifest(folder).training or {}
        return training.get("settings") if training.get("format", 1) == 1 else None
    latest = Checkpoints(folder, options.keep_checkpoints).latest()
    return latest.settings if latest is not None and latest.format == 1 else None


def with_its_length(options: TrainingOptions, steps_per_epoch: int) -> TrainingOptions:
    """The options with format 1's default length, which never ended early."""
    return replace(options, steps=max(60, 3 * steps_per_epoch))


def with_its_inputs(model: Model, strategy: CollateStrategy, settings: dict[str, Any]) -> CollateStrategy:
    """The strategy as it was. Since then, some built-in PVPs have gained keys, and some tokens have moved."""
    task, pvp = strategy.task, strategy.pvp
    plain = structs.replace(task, pvps=tuple(map(_without_keys, task.pvps)))
    if task_digest(task) != settings.get("task") == task_digest(plain):
        task, pvp = plain, _without_keys(pvp)
    if strategy.departs_from_format_1:
        model.use_legacy_frame()
    if task is strategy.task and not strategy.departs_from_format_1:
        return strategy
    if model.kind == "head":
        return head_strategy(task, model.tokenizer, strategy.max_length)
    return collate_strategy(task, model.tokenizer, pvp, strategy.max_length)


def _without_keys(pvp: PVP) -> PVP:
    return PVP(pvp.pattern, pvp.verbalizer, source=pvp.source, demonstrations=pvp.demonstrations)
