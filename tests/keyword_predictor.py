"""A predictor whose reasons are known: each keyword that it reads adds to a label's score."""

from dataclasses import dataclass, field

import numpy as np

from flagprompt import Predictor
from flagprompt.predictors.base import Scored
from flagprompt.predictors.explaining.explanation import Evidence


@dataclass(kw_only=True)
class KeywordPredictor(Predictor):
    keywords: dict  # for each, the index of its label and its score
    most_words: int | None = None  # of each field
    read: list = field(default_factory=list)  # every text that it has scored

    @property
    def parts(self):
        return []

    def encode(self, examples):
        return examples

    def score(self, encoded, options, advance):
        return [self._score(row) for row in encoded]

    def evidence(self, examples):
        return [Evidence([], []) for _ in examples]

    def _score(self, row):
        fields = [text.split() for text in row.fields.values()]
        self.read.append(text := " ".join(word for words in fields for word in words[: self.most_words]))
        scores = np.zeros(len(self.task.outcomes_of(row)))
        for keyword, (label, score) in self.keywords.items():
            scores[label] += score * text.count(keyword)
        is_cut = self.most_words is not None and max(map(len, fields)) > self.most_words
        return Scored(scores - self.task.is_multi_label, is_cut)
