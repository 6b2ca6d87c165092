"""What a task file says, and what follows from it. Its attributes are the file's keys."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, Self

from msgspec import Struct, structs

from flagprompt.errors import FlagpromptError, listing, located, unknown
from flagprompt.io.cells import as_text
from flagprompt.tasks.benchmarks.readers import READERS
from flagprompt.tasks.examples import PLACEHOLDERS, Example, Label, label_key, loose_key
from flagprompt.tasks.kinds import MULTI_LABEL, REGRESSION, SINGLE_LABEL, Kind, OfAKind
from flagprompt.tasks.label_sets import listed, split_labels
from flagprompt.tasks.pattern import Field, check_field_name, parse_pattern
from flagprompt.tasks.pvp import PVP, check_types
from flagprompt.tasks.scales import evident_scale, label_numbers
from flagprompt.utils import limits

_USUAL_METRICS = {REGRESSION: ("pearson", "spearman"), MULTI_LABEL: ("micro_f1", "macro_f1", "accuracy")}


class HubData(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    path: str
    name: str | None = None

    def __post_init__(self) -> None:
        # A bare word can name one of the library's own loaders, and that for pandas reads pickles.
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.path):
            raise FlagpromptError(f"a path on the hub is OWNER/NAME, not {self.path!r:.80}")


class TaskDefinition(
    Struct, OfAKind, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True, dict=True
):
    name: str
    fields: tuple[str, ...]
    description: str = ""
    kind: Kind = SINGLE_LABEL
    pair: bool | None = None
    label: str = "label"
    labels: tuple[str | bool | int, ...] = ()
    ordered: bool | None = None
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
    quoting: Literal["bare", "doubled"] | None = None

    def __post_init__(self) -> None:
        check_types(self)
        self._check_fields()
        self._check_labels()
        if self.head_input is not None:
            parse_pattern(self.head_input, self.fields)
        for index, pvp in enumerate(self.pvps):
            with located(f"PVP {index}"):
                self.check_pvp(pvp)

    def check_pvp(self, pvp: PVP) -> None:
        """Raise unless a PVP fits this task's fields, labels and kind."""
        used = {part.name for part in parse_pattern(pvp.pattern, self.fields) if isinstance(part, Field)}
        for demonstration in pvp.demonstrations:
            if demonstration.fields.keys() != set(self.fields):
                raise FlagpromptError(f"a demonstration needs just the fields {listing(self.fields)}")
        if not self.is_choice:
            pvp.phrases(self.outcomes)
        elif pvp.verbalizer:
            raise FlagpromptError("a choice task takes its answers from each row, so it has no verbalizer")
        if pvp.decoding == "free" and not (self.is_choice and len(self.labels) == 2):
            raise FlagpromptError('decoding = "free" is for a choice task with two labels')
        if pvp.loss == "hinge" and not (self.is_choice or self.is_single_label):
            raise FlagpromptError(f"the hinge loss is not for a {self.kind} task")
        if pvp.swap and len(used.intersection(pvp.swap)) < 2:
            raise FlagpromptError(f"swap must name two of the fields that the pattern uses: {listing(sorted(used))}")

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
        if self.is_regression:
            if self.labels or self.range is None or not -math.inf < self.range[0] < self.range[1] < math.inf:
                raise FlagpromptError("a regression task needs range = [lowest, highest], and no labels")
        elif self.range is not None:
            raise FlagpromptError('range is only for kind = "regression"')
        if self.has_classes and len(self.labels) < 2:
            raise FlagpromptError("labels must list at least two labels")
        if self.allow_empty and not self.is_multi_label:
            raise FlagpromptError('allow_empty is only for kind = "multi-label"')
        if self.ordered is not None and not self.is_single_label:
            raise FlagpromptError('ordered is only for kind = "single-label"')
        if (self.is_choice) != bool(self.choices or (self.reader and READERS[self.reader].gives_choices)):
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

    @cached_property
    def label_values(self) -> tuple[float, ...] | None:
        """Each label's place on a scale, in the order of `labels`, or None if the labels are not ordered.

        The values needn't ascend or be evenly spaced. With `ordered = true` they are the labels' own numbers, or else
        1, 2, 3 and so on. If the task doesn't say, labels are ordered only where they can be nothing else.
        """
        if not self.is_single_label or self.ordered is False:
            return None
        evident = evident_scale(self.labels, (column for way in self.ways_to_hold(self.label) for column in way))
        if evident or not self.ordered:
            return evident
        return label_numbers(self.labels) or tuple(float(place + 1) for place in range(len(self.labels)))

    @property
    def metric_names(self) -> tuple[str, ...]:
        return self.metrics or _USUAL_METRICS.get(self.kind, ("accuracy",))

    @property
    def outcomes(self) -> tuple[Label, ...]:
        """What a verbalizer has words for: the labels, or the two ends of a regression task's range."""
        return ("low", "high") if self.is_regression else self.labels

    def outcomes_of(self, example: Example) -> tuple[Label, ...]:
        """The labels between which an example is decided."""
        if self.is_choice:
            offered = dict.fromkeys(choice.label for choice in example.choices)
            return self.labels or tuple(offered)
        return self.outcomes

    def unseen_labels(self, example: Example) -> list[Label]:
        """Those of a row's labels that are not among the task's classes."""
        return [label for label in example.right_labels if label not in self._label_set] if self.has_classes else []

    @cached_property
    def _label_set(self) -> frozenset[Label]:
        return frozenset(self.labels)

    def target(self, example: Example) -> tuple[float, ...] | None:
        """How right each of an example's outcomes is, from 0 to 1. None if it has no label."""
        if example.label is None or example.soft_label is not None:
            return example.soft_label
        if self.range is not None:
            share = (self._parse_number(example.label) - self.range[0]) / (self.range[1] - self.range[0])
            return (1 - share, share)
        if self.is_single_label and example.label in self._targets:
            return self._targets[example.label]
        offered = [choice.label for choice in example.choices] if self.is_choice else self.labels
        is_known = all if self.is_multi_label else any
        if not is_known(label in offered for label in example.right_labels):
            raise unknown("label", example.label, offered)
        right = set(example.right_labels)
        target = tuple(1.0 if outcome in right else 0.0 for outcome in self.outcomes_of(example))
        return self._targets.setdefault(example.label, target) if self.is_single_label else target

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

    def described(self, descriptions: Mapping[Any, str]) -> Self:
        """This task, with more words on what some of its labels mean."""
        given = {as_text(label): text.strip() for label, text in descriptions.items()}
        return structs.replace(self, descriptions={**self.descriptions, **given}) if given else self

    def ways_to_hold(self, name: str) -> list[list[str]]:
        """How a file may hold a field or the label: each way is one column, or several to be joined."""
        return [[way] if isinstance(way, str) else way for way in [*self.columns.get(name, []), name]]

    def has_label(self, text: str) -> bool:
        return label_key(text) in self._labels_by_key or loose_key(text) in self._labels_by_key

    def parse_cell(self, cell: Any) -> Label | tuple[Label, ...] | None:
        """A row's label, or in a multi-label task, its labels in the task's order. An empty list there has none."""
        if not self.is_multi_label:
            is_known = type(cell) is str and cell in self._labels_by_key
            return self._labels_by_key[cell] if is_known else self.parse_label(cell)
        items = split_labels(cell, self.has_label)
        found = set(map(self.parse_label, items))
        return None if found == {None} else tuple(label for label in self.labels if label in found)

    @staticmethod
    def single_label(cell: Any) -> Any:
        """Annotation tools give even one label as a list, and none as an empty one. `[deleted]` is a name."""
        items = None if isinstance(cell, str) and re.fullmatch(r"[\[({][^'\"]+[\])}]", cell) else listed(cell)
        return cell if items is None or len(items) > 1 else next(iter(items), None)

    def parse_label(self, cell: Any) -> Label | None:
        """The task's own form of a label as a file spells it, or None for a blank or a placeholder."""
        if cell is None:
            return None
        inner = self.single_label(cell)
        for key in (spell(each) for each in (cell, inner) for spell in (label_key, loose_key)):
            if key in self._labels_by_key:
                return self._labels_by_key[key]
        is_in_range = key == "-1" and self.range is not None and self.range[0] <= -1 <= self.range[1]
        if key in PLACEHOLDERS and not is_in_range:
            return None
        if self.is_regression:
            return self._parse_number(inner)
        raise unknown("label", as_text(cell).strip(), map(as_text, self.labels))

    @cached_property
    def _labels_by_key(self) -> dict[str, Label]:
        """By each label's text and keys. Of two labels with one loose key, neither is found by it."""
        spellings = [*self.label_aliases.items(), *((label, label) for label in self.labels)]
        loose = Counter(map(loose_key, self.labels))
        found: dict[str, Label] = {loose_key(name): label for name, label in spellings if loose[loose_key(name)] < 2}
        return found | {key(name): label for key in (label_key, as_text) for name, label in spellings}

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
