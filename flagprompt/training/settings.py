"""What makes two trainings the same, and what may happen in a folder that holds one already."""

from collections.abc import Sequence
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import msgspec

from flagprompt.cloze import CollateStrategy
from flagprompt.errors import FlagpromptError, listing
from flagprompt.options import TrainingOptions
from flagprompt.predictors.run_folder import MANIFEST, read_manifest
from flagprompt.tasks import Example
from flagprompt.training.checkpoints import Checkpoints, Progress
from flagprompt.training.engine import Trainee
from flagprompt.training.schedule import Schedule

# The other options say where and how often, and a requeued job may change them.
_LEARNING_OPTIONS = (
    "precision",
    "weight_decay",
    "max_grad_norm",
    "balance",
    "drop_last",
    "eval_interval",
    "best_metric",
)


def describe(
    trainee: Trainee,
    strategy: CollateStrategy,
    schedule: Schedule,
    options: TrainingOptions,
    data: dict[str, Sequence[Example]],
) -> dict[str, Any]:
    """Everything that decides the result, in JSON's types."""
    settings = {
        "model": trainee.model.identity,
        "input": [strategy.name, "instruction" if strategy.tokenizer.form.instruction else "cloze"],
        "task": digest(strategy.task),
        "pvp": strategy.pvp,
        "max_length": strategy.max_length,
        "objective": repr(trainee.objective),
        **asdict(schedule),
        **{name: getattr(options, name) for name in _LEARNING_OPTIONS},
        **{name: digest([(row.digest(), row.label) for row in rows]) for name, rows in data.items() if rows},
    }
    return msgspec.json.decode(_as_json(settings))


def digest(value: Any) -> str:
    return sha256(_as_json(value)).hexdigest()[:16]


def _as_json(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=lambda number: number.item())  # NumPy's numbers


def starting_point(
    folder: Path, checkpoints: Checkpoints, settings: dict[str, Any], options: TrainingOptions
) -> Progress | Literal["finished"]:
    """Where training starts in this folder. It never replaces other work unless told to overwrite."""
    fresh = Progress(settings=settings)
    if options.overwrite and not options.resume:
        return fresh
    finished = None
    if (folder / MANIFEST).exists():
        finished = (read_manifest(folder).training or {}).get("settings", {})
    if finished == settings and options.resume:
        return "finished"
    latest = checkpoints.latest()
    if latest is not None and latest.settings == settings and finished != settings:
        if options.resume:
            return latest
        raise FlagpromptError(
            f"{folder} holds this training, stopped after step {latest.step}; go on with --resume, "
            "or start again with --overwrite"
        )
    for other in (finished, None if latest is None else latest.settings):
        if other is not None and other != settings and not options.overwrite:
            changed = [name for name in {**settings, **other} if settings.get(name) != other.get(name)]
            raise FlagpromptError(
                f"{folder} holds a run with other settings ({listing(changed, 6)}); "
                "use another folder, or replace it with --overwrite"
            )
    return fresh
