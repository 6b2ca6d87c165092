"""`sample_weight`: how much each training row counts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flagprompt.errors import FlagpromptError
from flagprompt.predictors.inputs import checked_weights
from flagprompt.tasks import Dataset, Example


def with_weights(rows: Sequence[Example], sample_weight: Any) -> Sequence[Example]:
    """The rows with their weights, scaled to a mean of 1 over the labelled ones. A row of weight 0 is left out.

    Without `sample_weight`, the rows' own weights are taken.
    """
    if sample_weight is None and all(row.weight == 1 for row in rows):
        return rows
    weights = checked_weights([row.weight for row in rows] if sample_weight is None else sample_weight, len(rows))
    counted = weights[np.array([row.label is not None for row in rows], dtype=bool) & (weights > 0)]
    if not len(counted):
        raise FlagpromptError("no labelled row has a sample_weight above zero")
    # Rounded, so that equal weights are exactly no weights.
    scaled = (weights / counted.mean()).astype(np.float32).tolist()
    weighted = [
        replace(row, weight=1.0 if row.label is None else weight)
        for row, weight in zip(rows, scaled, strict=True)
        if weight > 0
    ]
    return Dataset(weighted, rows.source, rows.description, rows.skipped) if isinstance(rows, Dataset) else weighted
