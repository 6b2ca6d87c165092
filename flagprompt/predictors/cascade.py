"""An auto run in two stages: a cheap one answers first, and passes on the rows that it is unsure of."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from flagprompt.cloze import Batch
from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Advance, Array, Predictor, Scored, Scorer, probabilities
from flagprompt.predictors.chunks import encoded_chunks
from flagprompt.predictors.explaining.explanation import Evidence, Word
from flagprompt.predictors.explaining.heads import staged_evidence
from flagprompt.predictors.head import Head
from flagprompt.predictors.inputs import Input, as_example, as_rows
from flagprompt.predictors.stacked import FeatureExtractor, StackedPredictor, part_indices
from flagprompt.predictors.windows import WindowBatch
from flagprompt.tasks import Example, Prediction, Task
from flagprompt.utils.launch import alone_unless_asked, current_launch

# A row that is less typical than this to the first stage may fit no label, which is for the second to judge.
LEAST_FIT = 0.05
_FIRST = "first:"  # opens the stored keys of the first stage's head


@dataclass(kw_only=True)
class Cascade(Predictor):
    """Two stacked predictors, of which exactly one answers each row.

    The first is a student that the second has taught, or a head on one of the second's own encoders.

    Attributes:
        first: The cheap stage, which reads every row.
        second: The full stage. It is the run that there would be with no cascade.
        threshold: A row is passed on if the first stage's two likeliest labels are closer than this in probability.
    """

    first: StackedPredictor
    second: StackedPredictor
    threshold: float

    @property
    def stages(self) -> tuple[StackedPredictor, StackedPredictor]:
        return self.first, self.second

    @property
    def extractors(self) -> list[FeatureExtractor]:
        """The second stage's, and then any that only the first has."""
        return self.second.extractors + [each for each in self.first.extractors if self._in_second(each) is None]

    @property
    def parts(self) -> Sequence[Scorer]:
        return [scorer for extractor in self.extractors for scorer in extractor]

    def stored_head(self) -> tuple[list[list[int]], dict[str, Array]]:
        scorers = [id(extractor[0]) for extractor in self.extractors]
        first = self.first.head.tensors() | {
            "extractors": np.array([scorers.index(id(extractor[0])) for extractor in self.first.extractors]),
            "threshold": np.array([self.threshold]),
        }
        named = {_FIRST + name: array for name, array in first.items()}
        return part_indices(self.extractors), self.second.head.tensors() | named

    def encode(self, examples: Sequence[Example]) -> list[WindowBatch]:
        """For the first stage only, as the second encodes just the rows that reach it."""
        return self.first.encode(examples)

    def score(self, encoded: Sequence[Batch], options: ScoringOptions, advance: Advance) -> list[Scored]:
        batches = cast(Sequence[WindowBatch], encoded)
        rows, passes = batches[0].rows, 0

        def count(done: int) -> None:
            nonlocal passes
            passes += done
            advance(done)

        features = self.first.features(batches, options, count)
        results = self.first.scored(batches, features)
        passed = self._agreed(np.flatnonzero(self._passes_on(results, batches[0].counts)), options)
        if len(passed):
            known = {
                f"{index}.{name.partition('.')[2]}": feature.of_rows(passed)
                for name, feature in features.items()
                if (index := self._in_second(self.first.extractors[int(name.partition(".")[0])])) is not None
            }
            own = self.second.encode([rows[index] for index in passed])
            answers = self.second.scored(own, self.second.features(own, options, count, known))
            for index, answer in zip(passed, answers, strict=True):
                results[index] = answer
        advance(len(rows) * len(self.parts) - passes)  # for those that were saved
        return results

    def evidence(self, examples: Sequence[Example]) -> list[Evidence]:
        first, second = (replace(stage, options=self.options).evidence(examples) for stage in self.stages)
        return list(map(staged_evidence, first, second, self.passes_on(examples), strict=True))

    def passes_on(self, inputs: Iterable[Input]) -> list[bool]:
        """For each input, in any form that `predict` takes, whether the second stage answers it."""
        examples = (replace(as_example(self.task, item), label=None) for item in as_rows(self.task, inputs))
        passed: list[bool] = []
        for _, batches in encoded_chunks(examples, self.encode):
            results = self.first.score(batches, self.options, lambda rows: None)
            passed += self._passes_on(results, batches[0].counts).tolist()
        return passed

    def _important_words(self, rows: Sequence[tuple[Example, Prediction]]) -> list[list[Word]]:
        """By the stage that answered. Otherwise a deletion that sends a row to the other would seem to matter."""
        passed = self.passes_on([example for example, _ in rows])
        by_stage = {}
        for is_passed, stage in zip((False, True), self.stages, strict=True):
            own = [row for row, each in zip(rows, passed, strict=True) if each == is_passed]
            by_stage[is_passed] = iter(replace(stage, options=self.options)._important_words(own))
        return [next(by_stage[each]) for each in passed]

    def _passes_on(self, results: Sequence[Scored], windows: Array) -> Array:
        is_unsure = margins(self.task, np.stack([each.scores for each in results])) < self.threshold
        return is_unsure | must_pass_on(results, windows)

    def _agreed(self, passed: Array, options: ScoringOptions) -> Array:
        """Ranks must pass on the same rows, even if their processors round a margin to both sides of the threshold."""
        with alone_unless_asked(options):
            if current_launch() is None or self.parts[0].is_exported:
                return passed

            from flagprompt.parallel.ranks import Ranks

            return Ranks.join(options).on_main(lambda: passed)

    def _in_second(self, extractor: FeatureExtractor) -> int | None:
        return next((index for index, each in enumerate(self.second.extractors) if each[0] is extractor[0]), None)

    def _length_limits(self) -> list[str]:
        return self.second._length_limits()


def margins(task: Task, scores: Array) -> Array:
    """[rows]: the gap between the two likeliest labels, or in a multi-label task, between the least sure yes and no."""
    shares = probabilities(task, scores)
    if task.is_multi_label:
        return np.abs(2 * shares - 1).min(axis=1)
    return np.ptp(np.partition(shares, -2, axis=1)[:, -2:], axis=1)


def must_pass_on(results: Sequence[Scored], windows: Array) -> Array:
    """[rows]: whether the first stage's margin is not to be trusted: the row is long, foreign or unlike those it knows.

    So it is always the second stage that pools windows, withholds a label for its language, or says "fits none".
    """
    is_odd = [each.unread_language or (each.fit is not None and each.fit < LEAST_FIT) for each in results]
    return (windows > 1) | np.array(is_odd, dtype=bool)


def stages_of(predictor: Predictor | None) -> Sequence[StackedPredictor]:
    """An auto run's one or two stages. Any other predictor has none."""
    if isinstance(predictor, Cascade):
        return predictor.stages
    return [predictor] if isinstance(predictor, StackedPredictor) else []


def from_stored(
    task: Task, options: ScoringOptions, extractors: list[FeatureExtractor], tensors: Mapping[str, Array]
) -> StackedPredictor | Cascade:
    """The auto run whose `stored_head` gave these tensors."""
    first = {name.removeprefix(_FIRST): array for name, array in tensors.items() if name.startswith(_FIRST)}
    head = Head.from_tensors({name: array for name, array in tensors.items() if not name.startswith(_FIRST)})
    if not first:
        return StackedPredictor(task=task, options=options, extractors=extractors, head=head)
    own = [dict(enumerate(extractors))[index] for index in first.pop("extractors").tolist()]
    threshold, used = first.pop("threshold").item(), {name.partition(".")[0] for name in head.terms}
    return Cascade(
        task=task,
        options=options,
        first=StackedPredictor(task=task, options=options, extractors=own, head=Head.from_tensors(first)),
        second=StackedPredictor(task=task, options=options, extractors=extractors[: len(used)], head=head),
        threshold=threshold,
    )
