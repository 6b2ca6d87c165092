"""Tells whether labels are steps on a scale, such as 1 to 5 stars, and gives each step its number."""

import re
from collections.abc import Iterable, Sequence

from flagprompt.tasks.examples import DECIMAL, Label, loose_key

Values = tuple[float, ...]

# A number with a rating's unit, as in "4 stars", "4-star" and "4/5".
_RATING = re.compile(rf"({DECIMAL.pattern}) ?(-?stars?|sterne?|étoiles?|estrellas?|星|★|(/|out of) ?(5|10|100))")
_STARS = re.compile("[★⭐]+☆*")
_SCALE_COLUMNS = frozenset({"rating", "ratings", "star", "stars", "score", "grade", "priority", "severity", "sterne"})
_CODE_COLUMNS = frozenset({"id", "code", "type"})
_WORD_SCALES = (
    ("very negative", "negative", "neutral", "positive", "very positive"),
    ("strongly disagree", "disagree", "neutral", "agree", "strongly agree"),
    ("very dissatisfied", "dissatisfied", "neutral", "satisfied", "very satisfied"),
    ("very low", "low", "medium", "high", "very high"),
)


def label_numbers(labels: Sequence[Label]) -> Values | None:
    """The number that each label holds, if each holds a different one."""
    keys = [loose_key(label) for label in labels]
    return _distinct([float(key) if DECIMAL.fullmatch(key) else _rating(key) for key in keys])


def evident_scale(labels: Sequence[Label], columns: Iterable[str]) -> Values | None:
    """The labels' numbers, if they can only be read as a scale. `columns` are the names of the label's column.

    Bare numbers such as 0, 1, 2 or 1 to 5 are as often codes for classes, so they need a column named like a rating.
    """
    keys = [loose_key(label) for label in labels]
    if len(keys) < 3:
        return None
    for scale in _WORD_SCALES:
        if set(keys) <= set(scale):
            return _distinct([scale.index(key) + 1.0 for key in keys])
    if (numbers := label_numbers(labels)) is None:
        return None
    has_units = not any(map(DECIMAL.fullmatch, keys))
    is_around_zero = min(numbers) == -max(numbers)
    is_in_halves = {number % 1 for number in numbers} == {0, 0.5}  # 1.1, 1.2 and 2.1 are codes
    return numbers if has_units or is_around_zero or is_in_halves or any(map(_names_a_scale, columns)) else None


def _rating(key: str) -> float | None:
    if found := _RATING.fullmatch(key):
        return float(found[1].replace(",", "."))
    return float(len(key.rstrip("☆"))) if _STARS.fullmatch(key) else None


def _distinct(numbers: Sequence[float | None]) -> Values | None:
    known = tuple(number for number in numbers if number is not None)
    return known if len(set(known)) == len(numbers) else None


def _names_a_scale(column: str) -> bool:
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", column)}
    return bool(words & _SCALE_COLUMNS) and not words & _CODE_COLUMNS
