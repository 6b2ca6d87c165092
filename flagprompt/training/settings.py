"""The settings that identify a training. Runs and checkpoints store them, and resuming compares them.

They are stored data: changing a name, or how a digest is computed, makes earlier checkpoints unresumable.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from hashlib import sha256
from typing import Any

import msgspec

from flagprompt.cloze import Batch, CollateStrategy
from flagprompt.options import Adapter, TrainingOptions
from flagprompt.tasks import Example, Metric, Task
from flagprompt.training.callbacks import Callback
from flagprompt.training.engine import ModelWithLoss
from flagprompt.training.objectives import Objective
from flagprompt.training.schedule import Schedule
from flagprompt.utils.identity import identity

FORMAT = 3  # of settings, and of the checkpoints that hold them
UNKNOWN = "unknown"  # the value of a setting that can't be compared, and so is never the same

# The options that change the result and aren't in the Schedule. A resumed job may change the others, such as device.
_LEARNING_OPTIONS = ("precision", "drop_last", "eval_interval", "best_metric")
_NOT_IN_FORMAT_1 = frozenset(
    {"model_files", "micro_batch_size", "encoded_rows", "groups", "label_weights", "frozen_parameters", "fitted_loss"}
)


def describe(
    with_loss: ModelWithLoss,
    strategy: CollateStrategy,
    records: Batch,
    schedule: Schedule,
    options: TrainingOptions,
    metrics: Mapping[str, Metric],
    data: Mapping[str, Sequence[Example]],
) -> dict[str, Any]:
    """Everything that decides the result, in JSON's types. A setting that is left out is None."""
    model, picking = with_loss.model, options.best_metric or strategy.task.metric_names[0]
    frozen = [name for name, each in model.named_parameters() if not each.requires_grad and model.adapter is None]
    settings = {
        "model": model.identity,
        "model_files": model.checksum,
        "frozen_parameters": digest(frozen) if frozen else None,
        "input": [strategy.name, "instruction" if strategy.tokenizer.form.instruction else "cloze"],
        "input_format": 2 if strategy.departs_from_format_1 else None,
        "task": task_digest(strategy.task),
        "pvp": strategy.pvp,
        "max_length": strategy.max_length,
        **_describe_objective(with_loss.objective),
        "own_metric": (identity(metrics[picking]) or UNKNOWN) if picking in metrics else None,
        "adapter": model.adapter and _describe_adapter(model.adapter),
        "quantization": "nf4" if options.quantization == "nf4" and not model.is_saved_in_nf4 else None,
        **asdict(schedule),
        "micro_batch_size": options.micro_batch_size,  # it decides dropout's draws
        "balance": options.balance is not False,
        **{name: getattr(options, name) for name in _LEARNING_OPTIONS},
        **describe_rows(data),
        # The same rows are another input under another tokenizer, or a strategy of the user's own.
        "encoded_rows": digest([digest([row.before, row.after, row.answers, row.target]) for row in records.records]),
    }
    return plain(settings)


def _describe_adapter(adapter: Adapter) -> dict[str, Any]:
    """Formats 1 and 2 had no targets or dropout, so those are left out while they are at their defaults."""
    return {name: value for name, value in asdict(adapter).items() if value or name not in ("targets", "dropout")}


def _describe_objective(objective: Objective) -> dict[str, Any]:
    """A built-in objective is known by its settings, so that its checkpoints outlive an upgrade."""
    if objective.is_built_in:
        weights = [buffer.tolist() for buffer in objective.buffers()]
        return {"objective": repr(objective), "label_weights": digest(weights) if weights else None}
    # Its parameters may start at random. The code and the arguments that made them count instead.
    known_as = identity(objective, by_shape=[each for each in objective.parameters() if each.requires_grad])
    return {"objective": f"{type(objective).__name__} {known_as}" if known_as else UNKNOWN}


def describe_stopping(callbacks: Sequence[Callback]) -> dict[str, str]:
    """The setting that stands for callbacks which may end the training early, if there are any."""
    return {"stopping_callback": identity(list(callbacks)) or UNKNOWN} if callbacks else {}


def task_digest(task: Task) -> str:
    """A hash of the task. Its `quoting` is left out, since any effect of that shows in the rows' own hash."""
    return digest(msgspec.structs.replace(task, quoting=None))


def rows_digest(rows: Sequence[Example]) -> str:
    return digest([(row.digest(), row.soft_label or row.label, *[row.weight] * (row.weight != 1)) for row in rows])


def describe_rows(data: Mapping[str, Sequence[Example] | None]) -> dict[str, str]:
    """A hash of each named set of rows that isn't empty, and one of their groups if they have any."""
    described = {name: rows_digest(rows) for name, rows in data.items() if rows}
    groups = [row.group for rows in data.values() for row in rows or ()]
    return described | ({"groups": digest(groups)} if any(group is not None for group in groups) else {})


def as_format_1(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Only the settings that format 1 stored."""
    return {name: value for name, value in settings.items() if name not in _NOT_IN_FORMAT_1}


def differences(stored: Mapping[str, Any], stored_format: int, settings: Mapping[str, Any]) -> list[str]:
    """The names of the settings that aren't certain to be as they were stored."""
    names = {**settings, **stored} if stored_format > 1 else as_format_1({**settings, **stored})
    changed = [name for name in names if settings.get(name) != stored.get(name) or settings.get(name) == UNKNOWN]
    # These two change whenever the rows or the model do, so they are named only if nothing else differs.
    return [name for name in changed if name not in ("encoded_rows", "model_files")] or changed


def plain(value: Any) -> Any:
    """The value as it would be read back from JSON, so that it compares equal to a stored one."""
    return msgspec.json.decode(_as_json(value))


def digest(value: Any) -> str:
    return sha256(_as_json(value)).hexdigest()[:16]


def _as_json(value: Any) -> bytes:
    # The hook converts NumPy's numbers and paths.
    return msgspec.json.encode(value, enc_hook=lambda other: other.item() if hasattr(other, "item") else str(other))
