"""Finds a row's words, and writes the row again with only some of them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import regex

from flagprompt.tasks import Example

_SYLLABIC = r"[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
_LETTER = rf"[\w--[\p{{Han}}\p{{Hiragana}}\p{{Katakana}}{_SYLLABIC}]]"
# With no spaces to go by, a word is one Chinese character, a short run of kana, or a few letters of Thai and its kin.
_WORD = regex.compile(
    rf"""(?=\p{{Han}}|\p{{Extended_Pictographic}})\X
    | \p{{Hiragana}}{{1,4}} | \p{{Katakana}}[\p{{Katakana}}ー]*
    | (?:(?={_SYLLABIC})\X){{1,3}}
    | {_LETTER}+(?:['’-]{_LETTER}+)*""",
    regex.VERSION1 | regex.VERBOSE,
)


class Span(NamedTuple):
    field: str
    start: int
    end: int


class WordsOfRow:
    """The words of all of a row's fields, numbered through."""

    def __init__(self, example: Example) -> None:
        self._example = replace(example, label=None, soft_label=None)
        self.spans: list[Span] = []
        self.by_field: dict[str, range] = {}
        for name, text in example.fields.items():
            first = len(self.spans)
            self.spans += [Span(name, *found.span()) for found in _WORD.finditer(text)]
            self.by_field[name] = range(first, len(self.spans))

    def keeping(self, kept: Iterable[int]) -> Example:
        """The row with only these words. Each run of the others is deleted, with the punctuation inside it."""
        numbers, fields = sorted(kept), {}
        for name, text in self._example.fields.items():
            own, pieces, start = self.by_field[name], [], 0
            for before, after in pairwise([own.start - 1, *(number for number in numbers if number in own), own.stop]):
                if after - before > 1:
                    pieces.append(text[start : self.spans[before + 1].start])
                    start = self.spans[after - 1].end
            fields[name] = reduce(_joined, [*pieces, text[start:]])
        return replace(self._example, fields=fields)


def _joined(before: str, after: str) -> str:
    """The two sides of a deletion, with no space left over."""
    if not before:
        return after.lstrip(" ")
    return (before if after[:1].isalnum() else before.rstrip(" ")) + after
