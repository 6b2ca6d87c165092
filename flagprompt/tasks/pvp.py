"""A pattern with its verbalizer."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Literal, get_args, get_origin, get_type_hints

from msgspec import Struct, ValidationError, convert, structs

from flagprompt.errors import FlagpromptError, listing, unknown
from flagprompt.io.cells import as_text
from flagprompt.io.frames import as_list
from flagprompt.tasks.examples import Label, label_key
from flagprompt.utils import limits


def check_types(struct: Struct) -> None:
    """Hold what a program passes to the rules of a task file, and give it the types that a file's values get."""
    for name, kind in _field_types(type(struct)).items():
        value = getattr(struct, name)
        if isinstance(value, Mapping):
            value = {as_text(key): item for key, item in value.items()}
        elif isinstance(value, Iterable) and not isinstance(value, str):
            value = [item if isinstance(item, Struct) else as_list([item])[0] for item in value]
        try:
            structs.force_setattr(struct, name, convert(value, kind))
        except ValidationError as error:
            choices = f"; expected one of: {listing(get_args(kind))}" if get_origin(kind) is Literal else ""
            raise FlagpromptError(f"{name}: {error}{choices}") from None


_field_types = cache(get_type_hints)


class Demonstration(Struct, frozen=True, forbid_unknown_fields=True):
    """A row with its blank filled in."""

    fields: dict[str, str]
    answer: str


class PVP(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A pattern-verbalizer pair: a sentence with a blank, and the words that each label would fill it with.

    Attributes:
        pattern: Text with `{field}` slots and one `{mask}`. docs/tasks.md has the whole language.
        verbalizer: For each label, a phrase or a list of phrases. A choice task has none.
        score: How an answer's tokens are added up: their `mean`, their `sum`, or the sum over the `prefix` that
            tells it from the other answers.
        decoding: Whether a masked model fills an answer's masks in `parallel` or `stepwise`, surest token first. With
            `free`, it writes its own answer, and a row's first choice is right if the two match.
        list_options: Whether an instruction ends with the answers on offer.
        source: Whom to credit.
        demonstrations: Solved rows that are shown with every input.
        loss: What `LabelLoss` computes: `cross-entropy`, or PET's `hinge` loss.
        shared_masks: Whether in training a masked model reads all of a row's answers from the longest one's masks.
        swap: Two fields whose texts change places in a random half of a row's training steps.

    Examples:
        >>> pvp = PVP("{text} It was {mask}.", {"negative": "terrible", "positive": ["great", "good"]})
        >>> pvp.phrases(["negative", "positive"])
        [['terrible'], ['great', 'good']]
    """

    pattern: str
    verbalizer: dict[str, str | list[str]] = {}
    score: Literal["mean", "sum", "prefix"] = "mean"
    decoding: Literal["parallel", "stepwise", "free"] = "parallel"
    list_options: bool = True
    source: str = ""
    demonstrations: tuple[Demonstration, ...] = ()
    loss: Literal["cross-entropy", "hinge"] = "cross-entropy"
    shared_masks: bool = False
    swap: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        check_types(self)
        if self.decoding == "free" and (self.loss == "hinge" or self.shared_masks):
            raise FlagpromptError('decoding = "free" trains on one answer a row, so it takes no loss or shared_masks')

    def phrases(self, labels: Sequence[Label]) -> list[list[str]]:
        """Each label's phrases, in the labels' order."""
        known = {label_key(label) for label in labels}
        by_key: dict[str, list[str]] = {}
        for name, words in self.verbalizer.items():
            if label_key(name) not in known:
                raise FlagpromptError(f"verbalizer: {unknown('label', name, map(as_text, labels))}")
            by_key.setdefault(label_key(name), []).extend(map(str.strip, [words] if isinstance(words, str) else words))
        for phrase in (phrase for phrases in by_key.values() for phrase in phrases):
            limits.ANSWER.check(len(phrase), "a phrase of the verbalizer")
        for label in labels:
            if not all(by_key.get(label_key(label)) or [""]):
                raise FlagpromptError(f"the verbalizer has no words for the label {as_text(label)!r}")
        return [by_key[label_key(label)] for label in labels]
