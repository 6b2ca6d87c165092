"""What makes two trainings the same."""

from collections.abc import Sequence
from dataclasses import asdict
from hashlib import sha256
from typing import Any

import msgspec

from flagprompt.cloze import CollateStrategy
from flagprompt.options import TrainingOptions
from flagprompt.tasks import Example
from flagprompt.training.engine import ModelWithLoss
from flagprompt.training.schedule import Schedule

# The other options say where and how often, and a requeued job may change them.
_LEARNING_OPTIONS = (
    "precision",
    "balance",
    "drop_last",
    "eval_interval",
    "best_metric",
)


def describe(
    with_loss: ModelWithLoss,
    strategy: CollateStrategy,
    schedule: Schedule,
    options: TrainingOptions,
    data: dict[str, Sequence[Example]],
) -> dict[str, Any]:
    """Everything that decides the result, in JSON's types."""
    settings = {
        "model": with_loss.model.identity,
        "input": [strategy.name, "instruction" if strategy.tokenizer.form.instruction else "cloze"],
        "task": digest(strategy.task),
        "pvp": strategy.pvp,
        "max_length": strategy.max_length,
        "objective": repr(with_loss.objective),
        "adapter": with_loss.model.adapter,
        **asdict(schedule),
        **{name: getattr(options, name) for name in _LEARNING_OPTIONS},
        **{name: rows_digest(rows) for name, rows in data.items() if rows},
    }
    return plain(settings)


def plain(value: Any) -> Any:
    return msgspec.json.decode(_as_json(value))


def digest(value: Any) -> str:
    return sha256(_as_json(value)).hexdigest()[:16]


def rows_digest(rows: Sequence[Example]) -> str:
    return digest([(row.digest(), row.soft_label or row.label) for row in rows])


def _as_json(value: Any) -> bytes:
    # NumPy's numbers, and paths
    return msgspec.json.encode(value, enc_hook=lambda other: other.item() if hasattr(other, "item") else str(other))
