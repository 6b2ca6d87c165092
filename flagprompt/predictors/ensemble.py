"""Several predictors for one task, whose log-probabilities are averaged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Predictor, Scored, log_softmax
from flagprompt.predictors.single import ModelPredictor
from flagprompt.tasks import Example


@dataclass(kw_only=True)
class Ensemble(Predictor):
    members: list[ModelPredictor]

    @property
    def parts(self) -> list[ModelPredictor]:
        return self.members

    def score(
        self, examples: Sequence[Example], options: ScoringOptions, advance: Callable[[int], None]
    ) -> list[Scored]:
        by_member = [member.score(examples, options, advance) for member in self.members]
        return [
            Scored(np.mean([log_softmax(vote.scores) for vote in votes], axis=0), any(vote.cut for vote in votes))
            for votes in zip(*by_member, strict=True)
        ]
