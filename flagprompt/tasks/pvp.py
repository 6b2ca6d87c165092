"""A pattern with its verbalizer."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.tasks.examples import Label, as_text, label_key
from flagprompt.utils import limits


class Demonstration(Struct, frozen=True, forbid_unknown_fields=True):
    """A row with its blank filled in."""

    fields: dict[str, str]
    answer: str


class PVP(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pattern: str
    verbalizer: dict[str, str | list[str]] = {}
    score: Literal["mean", "sum", "prefix"] = "mean"  # over an answer's tokens, or those that tell it from the rest
    decoding: Literal["parallel", "stepwise"] = "parallel"  # how a masked model fills several masks
    list_options: bool = True  # whether an instruction ends with the answers on offer
    source: str = ""
    demonstrations: tuple[Demonstration, ...] = ()  # they stand before every input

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
