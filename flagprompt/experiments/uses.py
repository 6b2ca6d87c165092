"""What each method uses of an experiment's settings. A setting that none uses is an error."""

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.experiments.definition import Experiment, MethodEntry, Patterns, Selection, Settings, TaskEntry
from flagprompt.methods import Method
from flagprompt.methods.auto.rows import takes_unlabeled
from flagprompt.methods.catalog import Traits, check_options, traits_of
from flagprompt.options import AutoOptions, FileOptions, MethodOptions, PromptOptions, ScoringOptions, TrainingOptions
from flagprompt.tasks import Task

_ALL = PromptOptions.names() | AutoOptions.names() | MethodOptions.names() | TrainingOptions.names()
_OWN_METHOD = Traits("", _ALL, "one", unlabeled="may learn")
ABOUT_DEV = frozenset({"eval_interval", "best_metric"})
# What each of the grid's own settings needs, for the error.
_NEEDS = {
    "patterns": "a method that reads a pattern, and doesn't pick it among candidates",
    "shots": "a method that reads the train file",
    "0 in shots": "ipet, zero-shot or a method of your own",
    "dev": "a method that reads the train file or has candidates, and a selection other than multi-splits",
    "unlabeled": "a method that learns or calibrates on it",
    "most_unlabeled_rows": "an unlabeled file, and a method that reads it",
    "dev_from_train": "shots, a task with no dev file, and something to pick on dev rows outside multi-splits",
    "tensorboard": "a method that trains weights",
    "balance": "a single-label task, and a method that weighs its labels",
    **dict.fromkeys(ABOUT_DEV, "dev rows, and a method that trains weights"),
    "candidates.pattern": "a method that reads one pattern",
    "selection.by": "candidates to pick among",
    "selection.metric": "candidates to pick among, or dev rows to pick the best step on",
    "selection.splits": "a selection by multi-splits, or by cross-validation among candidates",
    "selection.train_share": "a selection by multi-splits",
}


class Variant(NamedTuple):
    """One combination of the candidate values. With no candidates, a method has a single variant."""

    values: dict[str, Any]  # what tells it from the other variants
    options: dict[str, Any]  # for `fit`, with those values
    arguments: dict[str, Any]  # for a user's function
    unlabeled: bool  # whether it reads the unlabeled file


class Uses:
    """Which of an experiment's settings one method uses on one task. A user's `function` may use any.

    Attributes:
        takes: Every option and key of the experiment that it has a use for here.
        patterns: The patterns that are listed for it, if any are.
        picks_pattern: Whether those are candidates in one cell.
        selection: How it picks, with the defaults filled in. `by` is None if it has nothing to pick.
        shots: The sizes of its samples. None stands for the whole file, and 0 for no rows.
    """

    def __init__(
        self,
        experiment: Experiment,
        entry: TaskEntry,
        task: Task,
        model: str | None,
        method: MethodEntry,
        function: Method | None,
    ) -> None:
        self._experiment, self._entry, self._task, self._method = experiment, entry, task, method
        self._name = method.method if function is None else None  # of a built-in method
        self.traits = _OWN_METHOD if self._name is None else traits_of(self._name)
        self._own = method.own_options(function)
        self._asked = Selection(**experiment.selection.given() | entry.selection.given() | method.selection.given())
        self._by = self._asked.by or "dev"
        self._draws_dev = experiment.dev_from_train and entry.dev is None and any(experiment.shots_of(entry))
        self._has_dev = self._draws_dev or entry.dev is not None or self._by == "multi-splits"
        self.takes = self.traits.options - (set() if task.is_single_label else {"balance"})
        if not self._has_dev and self._name is not None:
            self.takes -= ABOUT_DEV
        if self._name is not None:
            check_options(self._name, task, method.options | method.candidates)

        self.patterns, self.picks_pattern = self._patterns()
        options, candidates = self._options_and_candidates()
        self._has_candidates = bool(candidates) or self.picks_pattern
        combinations = (dict(zip(candidates, values, strict=True)) for values in product(*candidates.values()))
        self.variants = [self._variant(values, options | values, model) for values in combinations]
        self.shots = self._shots()
        self.selection = self._selection(options.get("best_metric"))
        self.takes |= self._grid_keys(candidates)
        check_all_used(method, [self], self._own)

    def _patterns(self) -> tuple[Patterns | None, bool]:
        for owner in (self._method, self._entry, self._experiment):
            if self.traits.patterns == "one" and "pattern" in owner.candidates:
                return owner.candidates["pattern"], True
            if listed := getattr(owner, "patterns", None):
                return listed, False
        return None, False

    def _options_and_candidates(self) -> tuple[dict[str, Any], dict[str, list[Any]]]:
        options: dict[str, Any] = {}
        candidates: dict[str, list[Any]] = {}
        # A batch size to try in training is no reason to score a frozen model several times.
        worth_trying = self.takes - (set() if self.traits.trains_weights else ScoringOptions.names())
        for owner in (self._experiment, self._entry, self._method):
            for name, value in owner.options.items():
                if owner is self._method or name in self.takes:
                    options[name] = value
                    candidates.pop(name, None)
            for name, values in owner.candidates.items():
                if name != "pattern" and (owner is self._method or name in worth_trying):
                    candidates[name] = values
                    options.pop(name, None)
        return options, candidates

    def _variant(self, values: dict[str, Any], given: dict[str, Any], model: str | None) -> Variant:
        task, use = self._task, self.traits.unlabeled
        options = {name: value for name, value in given.items() if name not in self._own}
        if self._asked.metric and self._has_dev and "best_metric" in self.takes:
            options.setdefault("best_metric", self._asked.metric)
        if use == "needs" and self._entry.unlabeled is None:
            raise FlagpromptError("this method needs the task's unlabeled file")
        if (calibrates := options.get("calibrate")) is None:
            calibrates = use == "calibrates" and task.is_single_label
        unlabeled = self._entry.unlabeled is not None and (calibrates or use in ("may learn", "needs"))
        if self._name == "auto":  # its use of calibration and of unlabeled rows depends on its models
            auto = AutoOptions.picked(options)
            if not (task.has_classes and not auto.fast and (model or not auto.embedding_model)):
                options.pop("calibrate", None)
                self.takes -= {"calibrate"}
            unlabeled = unlabeled and takes_unlabeled(task, model, auto)
        return Variant(values, options, {name: given[name] for name in sorted(self._own)}, unlabeled)

    def _shots(self) -> list[int | None]:
        entry, listed = self._entry, self._experiment.shots_of(self._entry)
        picks_on_train = self._has_candidates and (self._by != "dev" or entry.dev is None)
        has_demonstrations = any(variant.options.get("demonstrations") for variant in self.variants)
        if self._name == "zero-shot" and not (has_demonstrations or picks_on_train):
            return [0]
        if self._name == "ipet" and entry.train is None and not listed:
            return [0]
        shots: list[int | None] = [count for count in listed if count or self._name in ("ipet", None)]
        if listed and not shots:
            raise FlagpromptError("this method needs labelled rows, and shots lists only 0")
        if shots != [0] and entry.train is None:
            raise FlagpromptError("this method needs the task's train file" + ", or a dev file" * picks_on_train)
        return shots or [None]

    def _selection(self, best_metric: str | None) -> Selection:
        asked, figures = self._asked, [*self._task.metric_names, "loss"]
        if asked.metric not in (None, *figures):
            raise unknown("selection.metric", asked.metric, figures)
        if self._has_candidates and not self._has_dev and self._by == "dev":
            raise FlagpromptError(
                "there are no dev rows to pick among the candidates on; give the task a dev file, set dev_from_train, "
                'or add selection = { by = "cross-validation" }'
            )
        # Multi-splits is also a way to train and to report, so it holds with nothing to pick.
        selects = self._has_candidates or (self._by == "multi-splits" and self.shots != [0])
        return Selection(
            by=self._by if selects else None,
            metric=asked.metric or (best_metric if best_metric in figures else figures[0]),
            splits=asked.splits or 4,
            train_share=asked.train_share or 0.5,
        )

    def _grid_keys(self, candidates: Iterable[str]) -> set[str]:
        by, reads_train = self.selection.by, self.shots != [0]
        unlabeled = any(variant.unlabeled for variant in self.variants)
        picks_step = reads_train and self._has_dev and "best_metric" in self.takes
        is_used = {
            "patterns": self.traits.patterns != "none" and not self.picks_pattern,
            "shots": reads_train or self._experiment.shots_of(self._entry) == [0],
            "0 in shots": 0 in self.shots,
            "dev": by == "dev" or (reads_train and by != "multi-splits"),
            "unlabeled": unlabeled,
            "most_unlabeled_rows": unlabeled,
            "dev_from_train": self._draws_dev and (by == "dev" or (picks_step and by != "multi-splits")),
            "candidates.pattern": self.picks_pattern,
            "selection.by": by is not None or self._by == "dev",
            "selection.metric": self._has_candidates or picks_step,
            "selection.splits": by in ("cross-validation", "multi-splits"),
            "selection.train_share": by == "multi-splits",
        }
        tried = {f"candidates.{name}" for name in candidates if name in self.takes | self._own}
        return tried.union(name for name in is_used if is_used[name])


def check_all_used(owner: Settings, uses: Iterable[Uses], own_options: Iterable[str] = ()) -> None:
    """Raise if the experiment, the task or the method has a setting that none of its cells uses."""
    used = FileOptions.names().union(own_options, *(each.takes for each in uses))
    names = [*(name for name in _NEEDS if getattr(owner, name, None)), *owner.options]
    names += [f"candidates.{name}" for name in owner.candidates]
    names += [f"selection.{name}" for name in owner.selection.given()]
    for name in names + ["0 in shots"] * (0 in (getattr(owner, "shots", None) or [])):
        if name not in used:
            needs = _NEEDS.get(name) or _NEEDS.get(name.removeprefix("candidates."), "a method that takes it")
            raise FlagpromptError(f"{name} has no effect here, as it needs {needs}")
