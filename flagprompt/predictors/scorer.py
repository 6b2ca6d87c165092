"""One pass through one model, behind one collate strategy."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flagprompt.cloze import Batch, CollateStrategy
from flagprompt.cloze.records import yes_scores
from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Advance, Array, Predictor, Scored, log_softmax


class ScorerOutput(NamedTuple):
    scores: Array  # [labels]
    states: dict[str, Array]  # "states" and perhaps "context", each [width]


@dataclass(kw_only=True)
class Scorer(Predictor):
    model: Any
    strategy: CollateStrategy
    calibration: list[float] | None = None  # added to each label's score

    @property
    def parts(self) -> Sequence["Scorer"]:
        return [self]

    @abstractmethod
    def read(
        self, records: Batch, options: ScoringOptions, advance: Advance, states: bool = False
    ) -> list[ScorerOutput]: ...

    def score(self, encoded: Sequence[Batch], options: ScoringOptions, advance: Advance) -> list[Scored]:
        [records] = encoded
        rows = [reading.scores + (self.calibration or 0) for reading in self.read(records, options, advance)]
        if self.task.is_multi_label and self.strategy.pvp.verbalizer:
            rows = [yes_scores(log_softmax(row), len(row)) for row in rows]
        return [Scored(row, bool(record.cut)) for row, record in zip(rows, records.records, strict=True)]
