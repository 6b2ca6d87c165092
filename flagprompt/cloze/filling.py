"""Fills a pattern with an example's text. Nothing here knows tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from flagprompt.cloze.tokenization.tokenizer import TokenizerAdapter
from flagprompt.errors import FlagpromptError
from flagprompt.tasks import Example
from flagprompt.tasks.pattern import KEEP, Field, Marker, Part, is_punctuation

MOST_LISTED_OPTIONS = 20


class Piece(NamedTuple):
    text: str
    field: str | None = None  # set if the piece may be cut


Segment = list[Piece]


class Filled(NamedTuple):
    """The text on each side of the blank, split at separators. `after[0]` carries on from the blank."""

    before: list[Segment]
    after: list[Segment]
    lead: str | None  # the space, or none, that comes with the answer; None if the answer opens a text

    @property
    def texts(self) -> list[str]:
        return [text_of(segment) for segment in self.before + self.after]


def text_of(segment: Segment) -> str:
    return "".join(piece.text for piece in segment)


def fill(parts: Sequence[Part], example: Example, options: Sequence[str], tokenizer: TokenizerAdapter) -> Filled:
    """`options` are the answers' texts, which an instruction lists."""
    form = tokenizer.form
    blank = parts.index(Marker.MASK)
    before = _segments(parts[:blank], example, form.has_segments, touching=blank - 1)
    after = _segments(parts[blank + 1 :], example, form.has_segments, touching=0)
    for segment in [*before, *after[1:]]:
        _strip_start(segment)
    for segment in [*before[:-1], *after]:
        _strip_end(segment)

    # A field counts even if it holds only marks, such as a smiley.
    has_text_after = any(isinstance(part, Field) and example.fields[part.name].strip() for part in parts[blank:])
    ends_with_blank = len(after) == 1 and is_punctuation(text_of(after[0]))
    ends_with_blank &= bool(example.choices) or not has_text_after
    if form.instruction:
        return _as_instruction(before[0], [] if ends_with_blank else after[0], options, tokenizer)
    if form.left_to_right and ends_with_blank:
        after = [[]]

    # A verbalizer's tokens must not vary by row, so the pattern alone decides what leads into them.
    leading = text_of(before[-1]) if example.choices else _skeleton(parts[:blank], form.has_segments)
    gap = leading[len(leading.rstrip()) :]
    _strip_end(before[-1])
    if not leading:
        return Filled(before, after, None)
    if tokenizer.keeps_line_breaks and gap.rstrip(" "):
        before[-1].append(Piece(gap.rstrip(" ")))
        return Filled(before, after, " " if gap.endswith(" ") else "")
    return Filled(before, after, " " if gap else "")


def _segments(parts: Sequence[Part], example: Example, has_segments: bool, touching: int) -> list[Segment]:
    """`touching` is the index of the part next to the blank."""
    segments: list[Segment] = [[]]
    for index, part in enumerate(parts):
        if isinstance(part, Field):
            if part.name not in example.fields:
                raise FlagpromptError(f"the example has no field {part.name!r}")
            text = example.fields[part.name]
            # A row that brings its own blank, as in ReCoRD, also brings the spaces around it.
            text = text if example.choices and index == touching else text.strip()
            piece = Piece(part.filtered(text), None if KEEP in part.filters else part.name)
        elif isinstance(part, str):
            piece = Piece(part)
        elif has_segments:
            segments.append([])
            continue
        else:
            piece = Piece(" ")
        if piece.text:
            if piece.text[0] == " " and segments[-1] and segments[-1][-1].text[-1].isspace():
                piece = piece._replace(text=piece.text.lstrip(" "))
            segments[-1] += [piece] if piece.text else []
    return segments


def _skeleton(parts: Sequence[Part], has_segments: bool) -> str:
    """The pattern's last segment, with a stand-in for each field."""
    text = ""
    for part in parts:
        if part is Marker.SEP:
            text = "" if has_segments else text + " "
        else:
            text += part if isinstance(part, str) else "x"
    return text


def _strip_start(segment: Segment) -> None:
    while segment and not segment[0].text.strip():
        del segment[0]
    if segment:
        segment[0] = segment[0]._replace(text=segment[0].text.lstrip())


def _strip_end(segment: Segment) -> None:
    while segment and not segment[-1].text.strip():
        del segment[-1]
    if segment:
        segment[-1] = segment[-1]._replace(text=segment[-1].text.rstrip())


def _as_instruction(before: Segment, after: Segment, options: Sequence[str], tokenizer: TokenizerAdapter) -> Filled:
    """Instruction-tuned models have seen no masks: they get the cloze as a question, and reply with the answer."""
    pieces = [Piece("Fill in the blank.\n"), *before, Piece("___"), *after]
    if not after and not tokenizer.form.left_to_right:
        pieces = before
        _strip_end(pieces)
    if 0 < len(options) <= MOST_LISTED_OPTIONS:
        pieces.append(Piece("\nOPTIONS:" + "".join(f"\n- {option}" for option in options)))
    if tokenizer.form.left_to_right:
        pieces.append(Piece("\nReply with only the words that fill the blank."))
        if not tokenizer.vocabulary.has_chat_template:
            return Filled([[*pieces, Piece("\nAnswer:")]], [[]], " ")
    return Filled([pieces], [[]], None)
