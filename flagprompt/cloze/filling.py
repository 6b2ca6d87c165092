"""Fills a pattern with an example's texts. It works on strings, before any tokenization."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flagprompt.cloze.tokenization.tokenizer import TokenizerAdapter
from flagprompt.errors import FlagpromptError
from flagprompt.tasks import Example
from flagprompt.tasks.pattern import KEEP, Field, Marker, Part, is_punctuation, literal

MOST_LISTED_OPTIONS = 20
_MOST_CACHED_FORMATS = 64


class Piece(NamedTuple):
    """A field's text, or some of the pattern's own."""

    text: str
    field: str | None = None  # set if the piece may be truncated


Segment = list[Piece]  # the text between two separators, or between a separator and the blank


class Filled(NamedTuple):
    """The segments on each side of the blank. `before[-1]` and `after[0]` touch it."""

    before: list[Segment]
    after: list[Segment]
    lead: str | None  # " " or "", to be tokenized with the answer; None if the answer opens a text

    @property
    def texts(self) -> list[str]:
        return [_text_of(segment) for segment in self.before + self.after]


class _Format(NamedTuple):
    filled: Filled  # with format strings for texts
    texts: list[str]  # the same, joined for each segment


class Template:
    """A pattern compiled to format strings, so that filling it with a row costs one `str.format` a segment.

    The spaces around a field depend on the row, as when the field is empty. So there is a format for each such case,
    compiled when it is first met. Nearly all rows share one.

    Attributes:
        blank: The number of segments before the blank.
        lead: `Filled.lead` for a verbalizer's answers, which is the same in every row.
        scores_what_follows: Whether a left-to-right model has text after the blank to score.
    """

    def __init__(
        self, parts: Sequence[Part], options: Sequence[str], tokenizer: TokenizerAdapter, lists_choices: bool = False
    ) -> None:
        """An instruction lists `options` as the possible answers, or with `lists_choices`, each row's own."""
        self._parts, self._tokenizer, self._mask = parts, tokenizer, parts.index(Marker.MASK)
        self._options, self._lists_choices = _listed(options), lists_choices
        # Each field, its placeholder, and how many parts after the blank it stands. Placeholder 0 is the options'.
        fields = [(part, index - self._mask) for index, part in enumerate(parts) if isinstance(part, Field)]
        self._slots = [(field, f"{{{number}}}", offset) for number, (field, offset) in enumerate(fields, 1)]
        self._formats: dict[tuple[object, ...], _Format] = {}
        usual = self.fill(Example({field.name: "x" for field, _ in fields}))
        self.blank, self.lead = len(usual.before), usual.lead
        self.scores_what_follows = tokenizer.form.left_to_right and any(usual.after)

    def texts(self, example: Example) -> list[str]:
        """The text of each segment."""
        compiled, values = self._bind(example, with_options=True)
        return [text.format(*values) for text in compiled.texts]

    def fill(self, example: Example, with_options: bool = True) -> Filled:
        """The same texts in pieces, which truncation needs to tell fields from the pattern's words."""
        compiled, values = self._bind(example, with_options)
        before, after = (
            [[Piece(text, piece.field) for piece in each if (text := piece.text.format(*values))] for each in side]
            for side in (compiled.filled.before, compiled.filled.after)
        )
        return Filled(before, after, compiled.filled.lead)

    def _bind(self, example: Example, with_options: bool) -> tuple[_Format, list[str]]:
        """The format that suits a row, and the values of its placeholders."""
        is_choice, options, words_follow = bool(example.choices), self._options, False
        if is_choice and self._lists_choices:
            # Sorted, since a choice's place in the list must not give it away.
            options = _listed(sorted(choice.text for choice in example.choices))
        values = [options if with_options else ""]
        spacing: tuple[tuple[str, str], ...] = ()  # placeholders whose value is empty or has whitespace around it
        for field, placeholder, offset in self._slots:
            if (text := example.fields.get(field.name)) is None:
                raise FlagpromptError(f"the example has no field {field.name!r}")
            # A row that brings its own blank, as in ReCoRD, also brings the spaces around it.
            text = text if is_choice and abs(offset) == 1 else text.strip()
            filtered = field.filtered(text) if field.filters else text
            if offset > 0 and text:
                # A text to classify counts even if it is only punctuation, such as a smiley.
                words_follow = words_follow or not (is_choice and is_punctuation(filtered))
            values.append(value := filtered.strip())
            if not value or value != filtered:
                spacing += ((placeholder, filtered.replace(value, placeholder, 1) if value else filtered),)
        key = (is_choice, words_follow, spacing)
        if (compiled := self._formats.get(key)) is None:
            filled = self._compile(dict(spacing), is_choice, words_follow)
            compiled = _Format(filled, filled.texts)
            if len(self._formats) < _MOST_CACHED_FORMATS:
                self._formats[key] = compiled
        return compiled, values

    def _compile(self, spacing: dict[str, str], is_choice: bool, words_follow: bool) -> Filled:
        """Settle the spaces, the separators and any instruction, with placeholders for the fields' texts."""
        tokenizer, form, parts, mask = self._tokenizer, self._tokenizer.form, self._parts, self._mask
        placeholders = (spacing.get(placeholder, placeholder) for _, placeholder, _ in self._slots)
        before, after = (_segments(side, placeholders, form.has_segments) for side in (parts[:mask], parts[mask + 1 :]))
        for segment in [*before, *after[1:]]:
            _strip_start(segment)
        for segment in [*before[:-1], *after]:
            _strip_end(segment)

        own_text_after = "".join(part for part in parts[mask:] if isinstance(part, str))
        ends_with_blank = len(after) == 1 and not words_follow and is_punctuation(own_text_after)
        if form.instruction:
            return _as_instruction(before[0], [] if ends_with_blank else after[0], tokenizer)
        if form.left_to_right and ends_with_blank:
            after = [[]]

        # A verbalizer's tokens must not vary by row, so the pattern alone decides whether a space leads into them.
        leading = _text_of(before[-1]) if is_choice else _last_segment(parts[:mask], form.has_segments)
        gap = leading[len(leading.rstrip()) :]
        _strip_end(before[-1])
        if not leading:
            # Byte-level BPE has most words as one token only with their space.
            return Filled(before, after, " " if mask == 0 and form.follows_lm_bff and not is_choice else None)
        if tokenizer.keeps_line_breaks and gap.rstrip(" "):
            before[-1].append(Piece(gap.rstrip(" ")))
            return Filled(before, after, " " if gap.endswith(" ") else "")
        return Filled(before, after, " " if gap else "")


def fill(parts: Sequence[Part], example: Example, options: Sequence[str], tokenizer: TokenizerAdapter) -> Filled:
    """Fill a pattern once. For many rows, keep a `Template`."""
    return Template(parts, options, tokenizer).fill(example)


def _text_of(segment: Segment) -> str:
    return "".join(piece.text for piece in segment)


def _segments(parts: Sequence[Part], placeholders: Iterator[str], has_segments: bool) -> list[Segment]:
    """Split one side of the blank at its separators, and drop spaces that follow other whitespace."""
    segments: list[Segment] = [[]]
    for part in parts:
        if isinstance(part, Field):
            text, field = next(placeholders), None if KEEP in part.filters else part.name
        elif part is Marker.SEP and has_segments:
            segments.append([])
            continue
        else:
            text, field = literal(part) if isinstance(part, str) else " ", None
        if segments[-1] and segments[-1][-1].text[-1].isspace():
            text = text.lstrip(" ")
        if text:
            segments[-1].append(Piece(text, field))
    return segments


def _last_segment(parts: Sequence[Part], has_segments: bool) -> str:
    """The text of these parts' last segment, as if no field were empty."""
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


def _listed(options: Sequence[str]) -> str:
    is_listed = 0 < len(options) <= MOST_LISTED_OPTIONS
    return "\nOPTIONS:" + "".join(f"\n- {option}" for option in options) if is_listed else ""


def _as_instruction(before: Segment, after: Segment, tokenizer: TokenizerAdapter) -> Filled:
    """Instruction-tuned models have seen no masks: they get the cloze as a question, and reply with the answer."""
    pieces = [Piece("Fill in the blank.\n"), *before, Piece("___"), *after]
    if not after and not tokenizer.form.left_to_right:
        pieces = before
        _strip_end(pieces)
    pieces.append(Piece("{0}"))  # the options
    if tokenizer.form.left_to_right:
        pieces.append(Piece("\nReply with only the words that fill the blank."))
        if not tokenizer.vocabulary.has_chat_template:
            return Filled([[*pieces, Piece("\nAnswer:")]], [[]], " ")
    return Filled([pieces], [[]], None)
