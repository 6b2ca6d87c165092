"""A task's definition. Its attributes are the keys of a task file."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, structs

from flagprompt.errors import FlagpromptError, listing, located, unknown
from flagprompt.options import FileOptions
from flagprompt.tasks.benchmarks.readers import READERS
from flagprompt.tasks.data.binding import Binding
from flagprompt.tasks.data.hub_data import HubData
from flagprompt.tasks.data.label_sets import split_labels
from flagprompt.tasks.data.reading import FileRows
from flagprompt.tasks.examples import Dataset, Example, Label, as_text, label_key
from flagprompt.tasks.metrics import check_metric
from flagprompt.tasks.pattern import check_field_name, parse_pattern
from flagprompt.tasks.pvp import PVP
from flagprompt.utils import limits

# What test files hold where the label is withheld, and MNLI where its annotators disagreed.
PLACEHOLDERS = {"", "-1", "-"}
_USUAL_METRICS = {"regression": ("pearson", "spearman"), "multi-label": ("micro_f1", "macro_f1", "accuracy")}


class Task(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, dict=True):
    name: str
    fields: tuple[str, ...]
    description: str = ""
    kind: Literal["single-label", "multi-label", "regression", "choice"] = "single-label"
    pair: bool | None = None
    label: str = "label"
    labels: tuple[str | bool | int, ...] = ()
    descriptions: dict[str, str] = {}
    allow_empty: bool = False
    range: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    pvps: tuple[PVP, ...] = ()
    head_input: str | None = None
    reader: str | None = None
    group: str | None = None
    columns: dict[str, list[str | list[str]]] = {}
    layout: tuple[str, ...] = ()
    hub: HubData | None = None
    label_aliases: dict[str, str | bool | int] = {}

    def __post_init__(self) -> None:
        self._check_fields()
        self._check_labels()
        for metric in self.metrics:
            check_metric(metric, self.kind, self.labels)
        if self.head_input is not None:
            parse_pattern(self.head_input, self.fields)
        for index, pvp in enumerate(self.pvps):
            with located(f"PVP {index}"):
                parse_pattern(pvp.pattern, self.fields)
                for demonstration in pvp.demonstrations:
                    if demonstration.fields.keys() != set(self.fields):
                        raise FlagpromptError(f"a demonstration needs just the fields {listing(self.fields)}")
                if self.kind != "choice":
                    pvp.phrases(self.outcomes)
                elif pvp.verbalizer:
                    raise FlagpromptError("a choice task takes its answers from each row, so it has no verbalizer")

    def _check_fields(self) -> None:
        if not self.fields or len(set(self.fields)) < len(self.fields):
            raise FlagpromptError("fields must name at least one field, each of them once")
        if self.label in self.fields:
            raise FlagpromptError(f"{self.label!r} is the label, so it can't also be a field")
        if not all(way for ways in self.columns.values() for way in ways):
            raise FlagpromptError("an entry under [columns] names no column")
        if self.reader is not None and self.reader not in READERS:
            raise unknown("reader", self.reader, READERS)
        for name in self.fields:
            check_field_name(name)
            if self.reader is not None and name not in READERS[self.reader].fields:
                raise unknown(f"field of the {self.reader} reader", name, READERS[self.reader].fields)

    def _check_labels(self) -> None:
        limits.LABELS.check(len(self.labels), "the task")
        for label in self.labels:
            limits.ANSWER.check(len(as_text(label)), "a label")
        if self.kind == "regression":
            if self.labels or self.range is None or not -math.inf < self.range[0] < self.range[1] < math.inf:
                raise FlagpromptError("a regression task needs range = [lowest, highest], and no labels")
        elif self.range is not None:
            raise FlagpromptError('range is only for kind = "regression"')
        if self.kind in ("single-label", "multi-label") and len(self.labels) < 2:
            raise FlagpromptError("labels must list at least two labels")
        if self.allow_empty and self.kind != "multi-label":
            raise FlagpromptError('allow_empty is only for kind = "multi-label"')
        if (self.kind == "choice") != bool(self.choices or (self.reader and READERS[self.reader].gives_choices)):
            raise FlagpromptError('kind = "choice" goes together with choices, the columns that hold the answers')
        if self.choices and self.labels and len(self.choices) != len(self.labels):
            raise FlagpromptError("a choice task's labels name its choices in order, so their numbers must match")
        keys = {label_key(label) for label in self.labels}
        if len(keys) < len(self.labels) or "" in keys:
            raise FlagpromptError(f"labels must differ in more than case and spaces: {listing(map(repr, self.labels))}")
        for name in self.descriptions:
            if label_key(name) not in keys:
                raise unknown("label with a description", name, map(as_text, self.labels))
        for label in set(self.label_aliases.values()):
            if label not in self.labels:
                raise unknown("label in label_aliases", label, self.labels)

    @property
    def is_pair(self) -> bool:
        return len(self.fields) == 2 if self.pair is None else self.pair

    @property
    def metric_names(self) -> tuple[str, ...]:
        return self.metrics or _USUAL_METRICS.get(self.kind, ("accuracy",))

    @property
    def outcomes(self) -> tuple[Label, ...]:
        """What a verbalizer has words for: the labels, or the two ends of a regression task's range."""
        return ("low", "high") if self.kind == "regression" else self.labels

    def outcomes_of(self, example: Example) -> tuple[Label, ...]:
        """The labels between which an example is decided."""
        if self.kind == "choice":
            offered = dict.fromkeys(choice.label for choice in example.choices)
            return self.labels or tuple(offered)
        return self.outcomes

    def target(self, example: Example) -> tuple[float, ...] | None:
        """How right each of an example's outcomes is, from 0 to 1. None if it has no label."""
        if example.label is None or example.soft_label is not None:
            return example.soft_label
        if self.range is not None:
            share = (self._parse_number(example.label) - self.range[0]) / (self.range[1] - self.range[0])
            return (1 - share, share)
        if self.kind == "single-label" and example.label in self._targets:
            return self._targets[example.label]
        offered = [choice.label for choice in example.choices] if self.kind == "choice" else self.labels
        is_known = all if self.kind == "multi-label" else any
        if not is_known(label in offered for label in example.right_labels):
            raise unknown("label", example.label, offered)
        right = set(example.right_labels)
        target = tuple(1.0 if outcome in right else 0.0 for outcome in self.outcomes_of(example))
        return self._targets.setdefault(example.label, target) if self.kind == "single-label" else target

    @cached_property
    def _targets(self) -> dict[Any, tuple[float, ...]]:
        """Those made so far, for a label's rows to share."""
        return {}

    def pvp(self, index: int) -> PVP:
        if not self.pvps:
            raise FlagpromptError(
                f"the task {self.name} has no [[pvps]]; add one, or use the method auto or supervised"
            )
        if not 0 <= index < len(self.pvps):
            raise FlagpromptError(f"the task {self.name} has patterns 0 to {len(self.pvps) - 1}, not {index}")
        return self.pvps[index]

    def read(
        self, path: str | Path, options: FileOptions | None = None, *, strict: bool = False, with_labels: bool = True
    ) -> Dataset:
        """Read a file. A few rows with the wrong number of fields are skipped and reported, unless `strict`."""
        return FileRows.open(Binding(self, options or FileOptions(), with_labels), Path(path)).load(strict)

    def stream(self, path: str | Path, options: FileOptions | None = None) -> FileRows:
        """A file's rows for `Predictor.stream`, which stay on disk. Their labels are not read."""
        return FileRows.open(Binding(self, options or FileOptions(), with_labels=False), Path(path)).check()

    def described(self, descriptions: Mapping[Any, str]) -> "Task":
        """This task, with more words on what some of its labels mean."""
        given = {as_text(label): text.strip() for label, text in descriptions.items()}
        return structs.replace(self, descriptions={**self.descriptions, **given}) if given else self

    def ways_to_hold(self, name: str) -> list[list[str]]:
        """How a file may hold a field or the label: each way is one column, or several to be joined."""
        return [[way] if isinstance(way, str) else way for way in [*self.columns.get(name, []), name]]

    def parse_cell(self, cell: Any) -> Label | tuple[Label, ...] | None:
        """A row's label, or in a multi-label task, its labels in the task's order. An empty list there has none."""
        if self.kind != "multi-label":
            return self.parse_label(cell)
        items = split_labels(cell, lambda part: label_key(part) in self._labels_by_key)
        found = set(map(self.parse_label, items))
        return None if found == {None} else tuple(label for label in self.labels if label in found)

    def parse_label(self, cell: Any) -> Label | None:
        """The task's own form of a label as a file spells it, or None for a blank or a placeholder."""
        key = cell if isinstance(cell, str) and cell in self._labels_by_key else label_key(cell)
        if key in self._labels_by_key:
            return self._labels_by_key[key]
        is_in_range = key == "-1" and self.range is not None and self.range[0] <= -1 <= self.range[1]
        if key in PLACEHOLDERS and not is_in_range:
            return None
        if self.kind == "regression":
            return self._parse_number(cell)
        raise unknown("label", as_text(cell).strip(), map(as_text, self.labels))

    @cached_property
    def _labels_by_key(self) -> dict[str, Label]:
        aliases = {label_key(alias): label for alias, label in self.label_aliases.items()}
        return {**aliases, **{label_key(label): label for label in self.labels}}

    def _parse_number(self, cell: Any) -> float:
        assert self.range is not None
        lowest, highest = self.range
        text = label_key(cell)
        try:
            # Below 1,000 a comma can only be a decimal comma.
            value = float(text.replace(",", ".") if max(abs(lowest), abs(highest)) < 1000 else text)
        except ValueError:
            value = math.nan
        if not lowest <= value <= highest:
            raise FlagpromptError(f"the label {as_text(cell)!r} is not a number from {lowest:g} to {highest:g}")
        return value
