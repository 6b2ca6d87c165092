"""What an auto run's record of its training says of the labelling."""

from typing import Any, TypedDict


class Suspect(TypedDict):
    """A training row that may be mislabelled, with what cross-validation predicted for it."""

    place: str
    label: Any
    predicted: Any
    probability: float | None


class LearningCurve(TypedDict):
    """How much `measure` improved from half of the labelled rows to all `rows`, with a 90% interval."""

    rows: int
    measure: str
    gain: float
    low: float
    high: float
    is_rising: bool | None  # None if the rows are too few to tell
