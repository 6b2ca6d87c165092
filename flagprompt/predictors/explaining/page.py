"""Explanations as one HTML page that needs nothing else: no script, no font and no network."""

from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined

from flagprompt.io.cells import as_text
from flagprompt.predictors.explaining.explanation import Explanation, Word, label_text

_FAINTEST = 0.15  # of the row's strongest word; weaker ones are not marked


class Segment(NamedTuple):
    """A stretch of a field's text."""

    text: str
    word: Word | None = None  # if it is highlighted
    strength: float = 0  # up to 1


def page(title: str, explanations: Iterable[Explanation], is_regression: bool = False) -> Iterator[str]:
    """The page in parts, each row's as soon as it is explained. The template escapes all that it is given."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["as_text"] = as_text
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.generate(
        title=title, explanations=explanations, is_regression=is_regression, segments=_segments, label_text=label_text
    )


def _segments(explanation: Explanation, field: str) -> Iterator[Segment]:
    text, done = explanation.example.fields[field], 0
    for word in sorted(explanation.words, key=lambda word: word.start):
        if word.field == field and (strength := abs(word.effect / explanation.words[0].effect)) >= _FAINTEST:
            yield Segment(text[done : word.start])
            yield Segment(word.text, word, strength)
            done = word.end
    yield Segment(text[done:])
