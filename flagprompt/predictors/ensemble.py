"""An ensemble of scorers for one task."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flagprompt.cloze import Batch
from flagprompt.options import ScoringOptions
from flagprompt.predictors.base import Advance, Predictor, Scored, Scorer


@dataclass(kw_only=True)
class Ensemble(Predictor):
    """A uniform average of its members' log-probabilities, such as one member for each PVP."""

    members: Sequence[Scorer]

    @property
    def parts(self) -> Sequence[Scorer]:
        return self.members

    def score(self, encoded: Sequence[Batch], options: ScoringOptions, advance: Advance) -> list[Scored]:
        pairs = zip(self.members, encoded, strict=True)
        by_member = [member.score([records], options, advance) for member, records in pairs]
        # Scores differ from log-probabilities by a constant in each row, which the softmax removes.
        return [
            Scored(np.mean([each.scores for each in row], axis=0), any(each.cut for each in row))
            for row in zip(*by_member, strict=True)
        ]
