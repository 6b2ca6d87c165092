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


# What test files hold where the label is withheld, and MNLI where its annotators disagreed.
PLACEHOLDERS = {"", "-1", "-"}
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
    """One of the answers that a row of a choice task brings.

    Attributes:
        text: The words that fill the blank.
        label: The label that picking this answer stands for.

    Examples:
        >>> from flagprompt import Example
        >>> row = Example({"text": "The road is wet"}, 0, (Choice("it rained", 0), Choice("it was hot", 1)))
        >>> row.choices[row.label].text
        'it rained'
    """

    text: str
    label: Label


def check_choices(choices: Sequence[Choice]) -> None:
    if not choices:
        raise FlagpromptError("the row has no answers to choose from")
    limits.CHOICES.check(len(choices), "the row")
    limits.ANSWER.check(max(len(choice.text) for choice in choices), "a choice")


@dataclass(frozen=True, slots=True)
class Example:
    """One row to classify or to learn from.

    Attributes:
        fields: The text of each of the task's fields.
        label: None if it is unknown, and a tuple where several labels are right.
        choices: In a choice task, the row's answers.
        group: Rows with one group, such as a question's answers, are judged together by the metric `em`.
        id: The example's own number, where one row of a file holds several examples.
        place: Its file and line, for messages.
        cells: All of a streamed row's cells, which a table of predictions repeats.
        soft_label: Each label's probability. Training takes it over `label`.
        weight: How much it counts in training. `fit` sets it from `sample_weight`.

    Examples:
        >>> Example({"text": "A fine film."}, "positive").right_labels
        ('positive',)
    """

    fields: Mapping[str, str]
    label: Label | tuple[Label, ...] | None = None
    choices: tuple[Choice, ...] = ()
    group: str | None = None
    id: Any = None
    place: str = field(default="", compare=False)
    cells: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    soft_label: tuple[float, ...] | None = None
    weight: float = 1.0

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
    def joined(cls, parts: Sequence[Dataset]) -> Dataset:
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


NOT_SURE, FITS_NONE, NO_TEXT, OTHER_LANGUAGE = "not sure", "fits none", "no text", "other language"


@dataclass(frozen=True, slots=True)
class Prediction:
    """What a predictor says of one row.

    Attributes:
        label: The best label. It is a tuple in a multi-label task, the value in a regression, and None for a row
            with no text or in a language that the run can't read.
        probabilities: Each label's probability. A regression has none.
        cut: Whether the input was shortened to fit the model.
        doubt: None, `not sure`, `fits none`, `no text` or `other language`.
        fit: For an auto run, the share of the labelled rows that were less typical of their labels than this row.
        withheld: For a row that got no label, the label that the model would have given.

    Examples:
        >>> Prediction("bug", {"billing": 0.25, "bug": 0.75}).confidence
        0.75
    """

    label: Label | tuple[Label, ...] | None
    probabilities: dict[Label, float]
    cut: bool = False
    doubt: str | None = None
    fit: float | None = None
    withheld: Label | tuple[Label, ...] | None = None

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
