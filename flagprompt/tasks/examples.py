"""The rows that go in and the predictions that come out."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple

from flagprompt.errors import FlagpromptError, listing
from flagprompt.io.cells import as_text
from flagprompt.io.writing import undefused
from flagprompt.utils import limits

Label = str | bool | int | float


DECIMAL = re.compile(r"[-+]?\d+([.,]\d+)?")


def label_key(value: Any) -> str:
    """What all spellings of a label share: `Positive`, `positive ` and `positive.`, or `1` and `1.0`."""
    key = " ".join(unicodedata.normalize("NFKC", as_text(value)).split()).casefold()
    key = key[:-1] if key.endswith(".") and key[-2:-1].isalpha() else key
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", key)) else key


def loose_key(value: Any) -> str:
    """What `a_b` and `a b`, `1,5` and `1.5`, or `'-` and `-` share. They are one label unless a task has both."""
    key = undefused(label_key(value))
    return key.replace(",", ".") if DECIMAL.fullmatch(key) else " ".join(key.replace("_", " ").split()) or key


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

    @property
    def is_blank(self) -> bool:
        return not (self.choices or any(map(str.strip, self.fields.values())))

    def digest(self) -> int:
        """A 64-bit hash of the input as the model reads it."""
        return _hash({name: text.strip() for name, text in self.fields.items()}, self.choices)

    def folded_digest(self) -> int:
        """A hash that rows share if they differ only in case or spacing. A run knows its training rows by it."""
        fields = {name: _folded(text) for name, text in self.fields.items()}
        return _hash(fields, [_folded(choice.text) for choice in self.choices])


def _folded(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _hash(fields: Mapping[str, str], choices: Sequence[Any]) -> int:
    content = json.dumps([sorted(fields.items()), choices]).encode()
    return int.from_bytes(blake2b(content, digest_size=8).digest(), signed=True)


class Dataset(list[Example]):
    """A file's examples, with how it was read and which of its rows could not be."""

    def __init__(self, examples: Iterable[Example], source: str, description: str, skipped: Sequence[str]) -> None:
        super().__init__(examples)
        self.source = source
        self.description = description
        self.skipped = list(skipped)

    @classmethod
    def joined(cls, parts: Sequence["Dataset"]) -> "Dataset":
        if len(parts) == 1:
            return parts[0]
        source, description = (
            " and ".join(dict.fromkeys(vars(part)[key] for part in parts)) for key in ("source", "description")
        )
        skipped = [f"{part.source}, {fault}" for part in parts for fault in part.skipped]
        return cls((example for part in parts for example in part), source, description, skipped)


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


NOT_SURE, FITS_NONE, NO_TEXT = "not sure", "fits none", "no text"


@dataclass(frozen=True, slots=True)
class Prediction:
    """For regression, `label` is the value and there are no probabilities. In a multi-label task it is a tuple."""

    label: Label | tuple[Label, ...] | None  # None for a row with no text
    probabilities: dict[Label, float]
    cut: bool = False  # whether the input was shortened to fit
    doubt: str | None = None  # NOT_SURE, FITS_NONE or NO_TEXT
    fit: float | None = None  # the share of rows of the known labels that are less typical than this one
    withheld: Label | tuple[Label, ...] | None = None  # for a row with no text, what the model would have said

    @property
    def forced(self) -> Label | tuple[Label, ...] | None:
        """The label, for callers that must have one for every row."""
        return self.withheld if self.label is None else self.label

    @property
    def labels(self) -> tuple[Label, ...]:
        return () if self.label is None else self.label if isinstance(self.label, tuple) else (self.label,)

    @property
    def confidence(self) -> float | None:
        """The label's probability; in a multi-label task, that of the least sure of its yeses and noes."""
        if not isinstance(self.label, tuple):
            return None if self.label is None else self.probabilities.get(self.label)
        return min(share if label in self.label else 1 - share for label, share in self.probabilities.items())
