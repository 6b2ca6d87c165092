"""The parts of a grid: cells, their candidates, and the fits that those take."""

from dataclasses import dataclass
from typing import Any

from flagprompt.experiments.definition import Selection
from flagprompt.experiments.identities import Key
from flagprompt.experiments.splits import Splits
from flagprompt.methods import Method
from flagprompt.methods.catalog import Traits
from flagprompt.options import AutoOptions, MethodOptions, PromptOptions, TrainingOptions
from flagprompt.tasks import Example

Result = dict[str, Any]  # one cell's, as in results.json

_GROUPS = {"prompt": PromptOptions, "auto": AutoOptions, "settings": MethodOptions, "options": TrainingOptions}


@dataclass(frozen=True)
class Fit:
    """One call of `fit`. The evaluation rows are no part of its key, since they decide nothing."""

    key: Key
    method: str | Method
    options: dict[str, Any]
    splits: Splits
    held_out: list[Example]  # the rows on which it is scored as a candidate, if it is one
    hardware: str | None
    keyed_models: list[str]  # the models that the key covers; a user's method may load others

    def groups(self, **more: Any) -> dict[str, Any]:
        """The options, as `fit` takes them."""
        return {name: kind.picked(self.options | more) for name, kind in _GROUPS.items()}  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Candidate:
    """One combination of values that a cell may pick. A cell with nothing to pick has one, with no trials."""

    values: dict[str, Any]  # in JSON's types
    trials: list[Fit]  # its score is their mean on their held-out rows
    refit: Fit | None  # on all the training rows. Where there is none, the trials' own models are evaluated

    @property
    def finals(self) -> list[Fit]:
        """The fits that are evaluated if it is picked."""
        return self.trials if self.refit is None else [self.refit]


@dataclass(frozen=True)
class Cell:
    """One point of the grid, which gives one result."""

    names: dict[str, Any]  # its task, model, method, pattern, shots and seed, as the reports have them
    key: Key
    model: str | None
    traits: Traits
    splits: Splits
    selection: Selection
    candidates: list[Candidate]

    @property
    def title(self) -> str:
        names = self.names
        numbered = [f"{name} {names[name]}" for name in ("pattern", "shots", "seed") if names[name] is not None]
        return ", ".join([names["task"], names["model"], names["method"], *numbered])

    def result(self, status: str, **outcome: Any) -> Result:
        """The cell's entry in the reports, with its `outcome` so far."""
        first, splits = self.candidates[0], self.splits
        return self.names | {
            "training_rows": len(splits.train),
            "dev_rows": len(first.trials[0].held_out if first.trials else splits.dev or []),
            "evaluation_rows": len(splits.evaluation),
            "fits": len(self.candidates) * len(first.trials) + (first.refit is not None),
            "status": status,
            "metrics": {},
            "log_loss": None,
            "calibration_error": None,
            "majority": splits.majority,
            "training_metrics": {},
            "dev_metrics": {},
            "picked_by": self.selection.by,
            "picked_on": self.selection.by and self.selection.metric,
            "picked": {},
            "candidates": [],
            "splits": [],
            "stages": [],
            "predictions": None,
            "hardware": None,
            "seconds": None,
            "error": None,
            "key": str(self.key),
            **outcome,
        }
