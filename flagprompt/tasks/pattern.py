"""The pattern language: `{field}`, `{field|filter}`, `{mask}` and `{sep}`. Nothing in it is evaluated."""

import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum

from flagprompt.errors import FlagpromptError, unknown
from flagprompt.utils import limits


def lower_first(text: str) -> str:
    """Lower-case the first letter, except in `I` and in words such as `NASA`."""
    return text if re.match(r"I\b|\w[A-Z]", text) else text[:1].lower() + text[1:]


def drop_punctuation(text: str) -> str:
    """Drop the marks that end a sentence. Closing quotes and brackets stay, as their partners do."""
    return text.rstrip(".,;:!?…。，；：！？ \t\n")


def is_punctuation(text: str) -> bool:
    return all(character.isspace() or unicodedata.category(character).startswith("P") for character in text)


KEEP = "keep"
FILTERS: dict[str, Callable[[str], str]] = {"lower_first": lower_first, "drop_punctuation": drop_punctuation, KEEP: str}


class Marker(Enum):
    MASK = "mask"
    SEP = "sep"


@dataclass(frozen=True)
class Field:
    name: str
    filters: tuple[str, ...] = ()

    def filtered(self, text: str) -> str:
        for name in self.filters:
            text = FILTERS[name](text)
        return text


Part = str | Field | Marker
_MARKERS = {marker.value: marker for marker in Marker}


def literal(text: str) -> str:
    """The text as it is written in a pattern."""
    return text.replace("{", "{{").replace("}", "}}")


def check_field_name(name: str) -> None:
    if name in _MARKERS or not re.fullmatch(r"[^{}|\s]([^{}|]*[^{}|\s])?", name):
        raise FlagpromptError(f"{name!r} can't be a field's name; pick another and map it under [columns]")


def parse_pattern(pattern: str, fields: Collection[str]) -> list[Part]:
    """Split a pattern into literal text, fields and markers. `{{` and `}}` are literal braces."""
    limits.PATTERN.check(len(pattern), "a pattern")
    parts: list[Part] = []
    for token in re.findall(r"\{\{|\}\}|\{[^{}]*\}|[{}]|[^{}]+", pattern):
        if token in ("{", "}"):
            raise FlagpromptError(f"pattern {pattern!r} has an unmatched {token!r}; write {token * 2} for a brace")
        if token in ("{{", "}}"):
            parts.append(token[0])
        elif token.startswith("{"):
            parts.append(_parse_slot(token[1:-1], pattern, fields))
        else:
            parts.append(token)
    if (blanks := parts.count(Marker.MASK)) != 1:
        raise FlagpromptError(f"pattern {pattern!r} needs exactly one {{mask}}, and has {blanks}")
    if not any(isinstance(part, Field) for part in parts):
        raise FlagpromptError(f"pattern {pattern!r} uses no field, so every row would get the same answer")
    return parts


def _parse_slot(slot: str, pattern: str, fields: Collection[str]) -> Field | Marker:
    name, *filters = (word.strip() for word in slot.split("|"))
    if name in _MARKERS:
        if filters:
            raise FlagpromptError(f"pattern {pattern!r}: {{{name}}} takes no filter")
        return _MARKERS[name]
    if name not in fields:
        raise FlagpromptError(f"pattern {pattern!r}: {unknown('field', name, [*fields, *_MARKERS])}")
    for filter_name in filters:
        if filter_name not in FILTERS:
            raise FlagpromptError(f"pattern {pattern!r}: {unknown('filter', filter_name, FILTERS)}")
    return Field(name, tuple(filters))
