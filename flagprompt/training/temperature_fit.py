"""Fits a trained model's temperature.

Few rows can be spared for that, so the training rows stand in for held-out ones, with smoothed targets (Platt, 1999).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np

from flagprompt.cloze.records import padded_array
from flagprompt.predictors.base import Array, Predictor, log_sigmoid
from flagprompt.predictors.temperature import Temperature
from flagprompt.tasks import Example
from flagprompt.tasks.sampling import sample_rows

# Even at its full margin, a model fitted to n rows a label is taken to err this often, over the square root of n.
_DOUBT = 0.32
# With very few rows, a model leans on what it knew before, and more doubt than this would make it too timid.
# Among several labels, an unsure row has close rivals that lower its confidence anyway, so half as much is enough.
_MOST_DOUBT, _MOST_DOUBT_AMONG_SEVERAL = 0.08, 0.04
_PRIOR_ROWS = 8  # the held-out rows that all the training rows together count as
_LEAST_MARGIN = 0.5  # in logits, after scaling. A few unlucky dev rows must not flatten every probability
_MOST_ROWS = 256


def fit_temperature(
    predictor: Predictor, trained: Sequence[Example], held_out: Sequence[Example] = ()
) -> Temperature | None:
    """The temperature with the lowest cross-entropy on both sets of rows, or None if it would soften nothing."""
    from scipy.optimize import minimize_scalar

    if predictor.task.is_regression:  # a temperature would move its values
        return None
    terms: list[tuple[int, _Decisions]] = []
    if trained := [row for row in trained if row.soft_label is None]:
        rows_a_label = len(trained) / fmean(len(predictor.task.outcomes_of(row)) for row in trained)
        has_several = predictor.task.is_single_label and len(predictor.task.labels) > 2
        least_error = min(_DOUBT / math.sqrt(rows_a_label), _MOST_DOUBT_AMONG_SEVERAL if has_several else _MOST_DOUBT)
        terms.append((_PRIOR_ROWS, _Decisions.of(predictor, trained, least_error)))
    if held_out:
        terms.append((len(held_out), _Decisions.of(predictor, held_out, 1 / (len(held_out) + 2))))
    if not terms or (margin := terms[0][1].margin()) <= _LEAST_MARGIN:
        return None

    def loss(log_value: float) -> float:
        return sum(weight * each.cross_entropy(Temperature(math.exp(log_value), margin)) for weight, each in terms)

    bounds = 0, math.log(margin / _LEAST_MARGIN)
    best = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-7})
    return Temperature(math.exp(best.x), margin) if best.fun < loss(0) else None


@dataclass(frozen=True)
class _Decisions:
    """A predictor's decisions on some rows: one for each row, or in a multi-label task, for each row and label."""

    leads: Array  # [decisions, rivals]: how far the score of what was chosen is above each rival's
    targets: Array  # [decisions]: the probability that the choice should get

    @classmethod
    def of(cls, predictor: Predictor, rows: Sequence[Example], least_error: float) -> Self:
        """Score a sample of the rows. Targets are smoothed until at least this share of the rows counts as wrong."""
        task, sample = predictor.task, sample_rows(rows, _MOST_ROWS)
        outputs = [scored.scores for _, scored in predictor.raw_scores(sample)]
        truths = [[label in row.right_labels for label in task.outcomes_of(row)] for row in sample]
        # Both are [rows, outcomes], with a column for a rival even if no row has one.
        scores, is_right = padded_array(outputs, -np.inf, least_width=2), padded_array(truths, False, least_width=2)
        if task.is_multi_label:
            leads, hits = np.abs(scores).reshape(-1, 1), ((scores > 0) == is_right).ravel()
        else:
            ranked = -np.sort(-scores)
            leads, hits = ranked[:, :1] - ranked[:, 1:], is_right[np.arange(len(sample)), scores.argmax(axis=1)]
        missing_errors = max(0, least_error * len(sample) - (~hits).sum())
        has_rival = np.isfinite(leads[:, 0])
        return cls(leads[has_rival], (hits * (1 - missing_errors / max(int(hits.sum()), 1)))[has_rival])

    def margin(self) -> float:
        """The mean lead over the nearest rival."""
        return float(self.leads[:, 0].sum() / max(len(self.leads), 1))

    def cross_entropy(self, temperature: Temperature) -> float:
        """The mean loss of the probability that a decision is right, which is the confidence that users are shown."""
        odds = -np.logaddexp.reduce(-temperature.shrink(self.leads), axis=1)  # [decisions], in logits
        losses = -self.targets * log_sigmoid(odds) - (1 - self.targets) * log_sigmoid(-odds)
        return float(losses.sum() / max(len(losses), 1))
