"""Which languages the rows are in, and which a model reads."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from flagprompt.cloze import TokenizerAdapter
from flagprompt.cloze.default_patterns import label_texts
from flagprompt.predictors.languages import other_language
from flagprompt.tasks import Example, Task

LEAST_SHARE = 0.02  # of the rows, for their language to matter
_SPELLING_ROWS, _SPELLING_CHARACTERS = 200, 300
# Very common words of Russian, Arabic, Hindi, Greek, Finnish, Turkish, Vietnamese, Polish, German and Spanish.
_COMMON_WORDS = ("что", "على", "और", "είναι", "että", "için", "của", "się", "nicht", "también")


@dataclass(frozen=True)
class LanguageEvidence:
    """What a sample of rows and the labels' names show of the languages that a run must read."""

    rows: Sequence[Example]
    others: Mapping[str, Sequence[Example]]  # those of them that are not in English, by language
    names: Example  # all the labels' names as one text
    names_language: str | None  # None for English

    @classmethod
    def of(cls, task: Task, rows: Sequence[Example], has_labelled_rows: bool) -> Self:
        others = defaultdict(list)
        for row in rows:
            if language := other_language(row):
                others[language].append(row)
        text = ", ".join(label_texts(task) or ())
        # Labelled rows are better evidence than names such as "pasta" and "risotto", which English may have borrowed.
        names = Example({"text": "" if has_labelled_rows and text.isascii() else text})
        return cls(rows, others, names, other_language(names))

    def beyond_english(self) -> str:
        """Why the run needs a multilingual model, in words. Empty if it doesn't."""
        if self.others and self._is_common(sum(map(len, self.others.values()))):
            commonest = sorted(self.others.items(), key=lambda pair: -len(pair[1]))[:3]
            shares = ", ".join(f"{len(rows) / len(self.rows):.0%} {language}" for language, rows in commonest)
            return f"some rows are not in English ({shares})"
        return f"the labels' names are not in English ({self.names_language})" if self.names_language else ""

    def expected(self) -> dict[str, Sequence[Example]]:
        """The languages besides English that the names or 2% of the rows are in, each with its texts."""
        common = {language: rows for language, rows in self.others.items() if self._is_common(len(rows))}
        return {self.names_language: [self.names], **common} if self.names_language else common

    def spelt_by(self, tokenizer: TokenizerAdapter) -> frozenset[str]:
        """The `expected` languages that a tokenizer can spell."""
        return frozenset(language for language, rows in self.expected().items() if can_spell(tokenizer, rows))

    def _is_common(self, count: int) -> bool:
        return count >= LEAST_SHARE * len(self.rows)


def can_spell(tokenizer: TokenizerAdapter, rows: Sequence[Example]) -> bool:
    """Whether at least 80% of the rows have at most 15% unknown tokens."""
    unknown = tokenizer.vocabulary.own.get("UNK")
    texts = [" ".join(row.fields.values())[:_SPELLING_CHARACTERS] for row in rows[:_SPELLING_ROWS]]
    encoded = tokenizer.encode([" ".join(re.findall(r"\w+", text)) for text in texts])
    lost = [ids.count(unknown) > 0.15 * len(ids) for ids in encoded]  # type: ignore[arg-type]
    return sum(lost) <= 0.2 * len(lost)


def is_multilingual(tokenizer: TokenizerAdapter) -> bool:
    """Whether a vocabulary was learnt from many languages, and so has their commonest words as single tokens."""
    unknown = tokenizer.vocabulary.own.get("UNK")
    encoded = tokenizer.encode([f" {word}" for word in _COMMON_WORDS], [True] * len(_COMMON_WORDS))
    return sum(len(ids) == 1 and ids != [unknown] for ids in encoded) >= len(encoded) / 2
