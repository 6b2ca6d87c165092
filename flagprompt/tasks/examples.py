"""The rows that go in and the predictions that come out."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple

from flagprompt.errors import FlagpromptError, listing
from flagprompt.utils import limits

Label = str | bool | int | float


def as_text(value: Any) -> str:
    """A cell or a label as a file would spell it."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is how pandas writes a blank
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, tuple):  # a multi-label row's labels
        return "|".join(map(as_text, value))
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)


def label_key(value: Any) -> str:
    """What all spellings of a label share: `Positive`, `positive ` and `positive.`, or `1` and `1.0`."""
    key = " ".join(unicodedata.normalize("NFKC", as_text(value)).split()).casefold()
    key = key[:-1] if key.endswith(".") and key[-2:-1].isalpha() else key
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", key)) else key


class Choice(NamedTuple):
    """An answer that a row brings, and the label that picking it stands for."""

    text: str
    label: Label


def check_choices(choices: Sequence[Choice]) -> None:
    if not choices:
        raise FlagpromptError("the row has no answers to choose from")
    limits.CHOICES.check(len(choices), "the row")
    limits.ANSWER.check(max(len(choice.text) for choice in choices), "a choice")


@dataclass(frozen=True, slots=True)
class Example:
    """One thing to classify. `label` is None if unknown, and a tuple where several may be right."""

    fields: Mapping[str, str]
    label: Label | tuple[Label, ...] | None = None
    choices: tuple[Choice, ...] = ()
    group: str | None = None  # examples that a metric judges together, such as one question's answers
    id: Any = None  # set where a file's row holds several examples
    place: str = field(default="", compare=False)
    cells: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # a streamed row's own
    soft_label: tuple[float, ...] | None = None  # each outcome's probability; training takes it over `label`

    @property
    def right_labels(self) -> tuple[Label, ...]:
        if self.label is None:
            return ()
        return self.label if isinstance(self.label, tuple) else (self.label,)

    def digest(self) -> int:
        """A 64-bit hash of the input as the model reads it."""
        return self._hash(str.strip)

    def folded_digest(self) -> int:
        """A hash that rows share if they differ only in case or spacing. A run knows its training rows by it."""
        return self._hash(lambda text: "".join(unicodedata.normalize("NFKC", text).casefold().split()))

    def _hash(self, normalize: Callable[[str], str]) -> int:
        content = [sorted((name, normalize(text)) for name, text in self.fields.items()), self.choices]
        return int.from_bytes(blake2b(json.dumps(content).encode(), digest_size=8).digest(), signed=True)


class Dataset(list[Example]):
    """A file's examples, with how it was read and which of its rows could not be."""

    def __init__(self, examples: Iterable[Example], source: str, description: str, skipped: Sequence[str]) -> None:
        super().__init__(examples)
        self.source = source
        self.description = description
        self.skipped = list(skipped)


def misaligned(source: str, skipped: Sequence[str]) -> FlagpromptError:
    return FlagpromptError(
        f"{source}: {listing(skipped, 5)}; results must line up with the input, so mend or delete such rows"
    )


def require_whole(examples: object) -> None:
    if isinstance(examples, Dataset) and examples.skipped:
        raise misaligned(examples.source, examples.skipped)


def labelled_rows(examples: Sequence[Example]) -> list[Example]:
    """The rows that an evaluation scores."""
    require_whole(examples)
    labelled = [example for example in examples if example.label is not None]
    if not labelled:
        source = getattr(examples, "source", "the data")
        raise FlagpromptError(
            f"{source} has no labels to evaluate against; use predict, or name their column with --label-column"
        )
    return labelled


NOT_SURE, FITS_NONE = "not sure", "fits none"


@dataclass(frozen=True, slots=True)
class Prediction:
    """For regression, `label` is the value and there are no probabilities. In a multi-label task it is a tuple."""

    label: Label | tuple[Label, ...]
    probabilities: dict[Label, float]
    cut: bool = False  # whether the input was shortened to fit
    doubt: str | None = None  # NOT_SURE or FITS_NONE
    fit: float | None = None  # the share of rows of the known labels that are less typical than this one

    @property
    def labels(self) -> tuple[Label, ...]:
        return self.label if isinstance(self.label, tuple) else (self.label,)

    @property
    def confidence(self) -> float | None:
        """The label's probability; in a multi-label task, that of the least sure of its yeses and noes."""
        if not isinstance(self.label, tuple):
            return self.probabilities.get(self.label)
        return min(share if label in self.label else 1 - share for label, share in self.probabilities.items())
