"""Which words matter, by occlusion: a word's effect is how far the prediction falls when it is deleted.

Deleting each word in turn would take a prediction a word. So spans are deleted first, and then ever smaller pieces of
those that matter. A long text is first narrowed to the passages that speak most for its label.
"""

import math
from collections.abc import Callable, Generator, Sequence
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flagprompt.predictors.explaining.explanation import Word, runner_up
from flagprompt.predictors.explaining.words import WordsOfRow
from flagprompt.tasks import Example, Label, Prediction, Task

# The first round deletes this many spans. Each later one splits the best few into pieces.
_SPANS, _BEST, _PIECES = 10, 4, 5
# A field of more than the best few passages is narrowed to them. A very long one takes several rounds.
_PASSAGE_WORDS, _MOST_PASSAGES = 32, 16
_CLOSE_ENOUGH = 1.1  # the factor within which the length that a model reads is found
_LEAST_EFFECT = 1e-4  # below this it is rounding


class VersionScores(NamedTuple):
    """What the predictor gives for a version of a row that lacks some of its words."""

    scores: NDArray[Any]  # [labels], after any temperature
    cut: bool


# Yields the versions of a row that it needs scored, and is sent their scores. So many rows can share each batch.
type Search[T] = Generator[list[Example], list[VersionScores], T]


def important_words(
    task: Task, rows: Sequence[tuple[Example, Prediction]], read: Callable[[list[Example]], list[VersionScores]]
) -> list[list[Word]]:
    """For each row, the words that were found to speak for its prediction, the strongest first."""
    searches = {index: _Occlusion(task, *row).search() for index, row in enumerate(rows)}
    answers: dict[int, Any] = dict.fromkeys(searches)
    found: dict[int, list[Word]] = {}
    while answers:
        asked = {}
        for index, answer in answers.items():
            try:
                asked[index] = searches[index].send(answer)
            except StopIteration as finished:
                found[index] = finished.value
        outputs = iter(read([*chain(*asked.values())]))
        answers = {index: list(islice(outputs, len(versions))) for index, versions in asked.items()}
    return [found[index] for index in searches]


class _Occlusion:
    def __init__(self, task: Task, example: Example, prediction: Prediction) -> None:
        self.task, self.example, self.prediction, self.words = task, example, prediction, WordsOfRow(example)
        self.labels: Sequence[Label | None] = [None] if task.is_regression else prediction.labels or [None]

    def search(self) -> Search[list[Word]]:
        fields = list(self.words.by_field.values())
        if self.prediction.cut:
            fields = yield from self._as_far_as_read(fields)
        kept = [*chain(*fields)]
        for own in sorted(fields, key=len, reverse=True):
            kept = yield from self._narrowed(kept, own)
        if not kept:
            return []
        effects = yield from self._deletions(kept)
        words = [self._word(number, effect) for number, effect in effects.items()]
        return sorted(
            (word for word in words if self._strength(word.effect) > _LEAST_EFFECT),
            key=lambda word: -self._strength(word.effect),
        )

    def _as_far_as_read(self, fields: list[range]) -> Search[list[range]]:
        """Words that were cut off didn't count, though deleting others would bring them in. Found by bisection."""
        fits, is_cut = 1, max(map(len, fields))
        while is_cut > max(fits + 1, fits * _CLOSE_ENOUGH):
            middle = max(math.isqrt(fits * is_cut), fits + 1)
            [output] = yield [self.words.keeping(chain(*(own[:middle] for own in fields)))]
            fits, is_cut = (fits, middle) if output.cut else (middle, is_cut)
        return [own[:fits] for own in fields]

    def _narrowed(self, kept: list[int], field: range) -> Search[list[int]]:
        """Less those of the field's passages that say least. Each is read alone, which costs one pass over them all."""
        own, others = list(field), [number for number in kept if number not in field]
        while len(own) > _BEST * _PASSAGE_WORDS:
            passages = _split(own, min(math.ceil(len(own) / _PASSAGE_WORDS), _MOST_PASSAGES))
            outputs = yield [self.words.keeping([*others, *passage]) for passage in passages]
            support = np.array([self._support(output) for output in outputs])  # [passages, explained labels]
            # Several labels each get their best passage. In a regression, it is the one furthest from the usual.
            lead = support - (np.median(support) if self.task.is_regression else support.max(axis=0))
            best = np.argsort([-self._strength(each) for each in lead.max(axis=1)], kind="stable")[:_BEST]
            own = [number for index in best for number in passages[index]]
            own.sort()
        return sorted([*others, *own])

    def _deletions(self, kept: list[int]) -> Search[dict[int, NDArray[Any]]]:
        """The effect on each explained label, of every word that came to be deleted alone."""
        spans = _split(kept, len(kept) if len(kept) <= _SPANS + _BEST else _SPANS)
        whole, *outputs = yield [self._without(kept, span) for span in [(), *spans]]
        effects: dict[tuple[int, ...], NDArray[Any]] = {}
        while True:
            falls = {
                span: self._support(whole) - self._support(each) for span, each in zip(spans, outputs, strict=True)
            }
            effects |= falls
            wide = sorted(
                (span for span in falls if len(span) > 1), key=lambda span: -self._strength(falls[span].max())
            )
            if not (spans := [piece for span in wide[:_BEST] for piece in _split(span, _PIECES)]):
                return {span[0]: effect for span, effect in effects.items() if len(span) == 1}
            outputs = yield [self._without(kept, span) for span in spans]

    def _without(self, kept: list[int], span: Sequence[int]) -> Example:
        return self.words.keeping(set(kept).difference(span))

    def _support(self, output: VersionScores) -> NDArray[Any]:
        """[explained labels]: the log-odds, which unlike probabilities don't level off; or a regression's value."""
        task, scores = self.task, output.scores.astype(float)
        if task.range is not None:
            return np.array([np.exp(scores - np.logaddexp.reduce(scores)) @ task.range])
        outcomes = task.outcomes_of(self.example)
        if not self.prediction.labels:  # a multi-label row with none: what keeps the nearest miss away
            return -scores[[outcomes.index(runner_up(self.prediction))]]
        places = [outcomes.index(label) for label in self.prediction.labels]
        if task.is_multi_label or len(outcomes) == 1:
            return scores[places]
        return scores[places] - np.logaddexp.reduce(np.delete(scores, places))

    def _strength(self, effect: float) -> float:
        """A value is explained as much by the words that lower it as by those that raise it."""
        return abs(effect) if self.task.is_regression else effect

    def _word(self, number: int, effects: NDArray[Any]) -> Word:
        field, start, end = self.words.spans[number]
        text = self.example.fields[field][start:end]
        return Word(text, field, start, end, float(effects.max()), self.labels[int(effects.argmax())])


def _split(numbers: Sequence[int], most: int) -> list[tuple[int, ...]]:
    """Up to `most` runs of about equal length."""
    count = min(most, len(numbers))
    return [tuple(numbers[start:end]) for start, end in pairwise(len(numbers) * n // count for n in range(count + 1))]
