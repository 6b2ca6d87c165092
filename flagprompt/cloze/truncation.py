"""Tokenizes filled patterns, with longest-first truncation of the fields. The pattern's own words are never cut."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

from flagprompt.cloze.filling import Filled, Piece, Segment
from flagprompt.cloze.tokenization.tokenizer import TokenizerAdapter
from flagprompt.errors import FlagpromptError

# No real text averages this many characters a token, so a huge field can be clipped before it is tokenized.
_CHARACTERS_PER_TOKEN = 32


class Encoded(NamedTuple):
    """The token ids on each side of the blank, and how many tokens each truncated field lost."""

    before: list[int]
    after: list[int]
    cut: tuple[tuple[str, int], ...] = ()

    @property
    def length(self) -> int:
        return len(self.before) + len(self.after)


def encode_whole(
    tokenizer: TokenizerAdapter, rows: Sequence[list[str]], blank: int, max_length: int
) -> list[Encoded | None]:
    """Tokenize many rows at once, with no truncation. A row that is far too long is skipped, and gets None.

    Each row is its segments' texts, of which the first `blank` stand before the blank.
    """
    most_characters = max_length * _CHARACTERS_PER_TOKEN
    fits = [sum(map(len, row)) <= most_characters for row in rows]
    columns = []
    for position, texts in enumerate(zip(*compress(rows, fits), strict=True)):
        distinct = list(dict.fromkeys(texts))  # a segment with no field is the same in every row
        ids = dict(zip(distinct, tokenizer.encode(distinct, [position == blank] * len(distinct)), strict=True))
        columns.append([ids[text] for text in texts])
    segments = zip(*columns, strict=True)
    return [_framed(tokenizer, next(segments), blank) if does_fit else None for does_fit in fits]


def encode_cut(tokenizer: TokenizerAdapter, row: Filled, max_length: int, blank_width: int) -> Encoded:
    """Tokenize one row piece by piece, and truncate its fields until it fits along with `blank_width` more tokens."""
    segments = [_with_leading_spaces(segment) for segment in row.before + row.after]
    pieces = list(chain.from_iterable(segments))
    texts = [piece.text[: max_length * _CHARACTERS_PER_TOKEN] for piece in pieces]
    if any(len(text) < len(piece.text) for text, piece in zip(texts, pieces, strict=True) if not piece.field):
        raise FlagpromptError(f"the pattern and the fields that may not be cut are far above max_length {max_length}")
    continues = [
        position > 0 or number == len(row.before)
        for number, segment in enumerate(segments)
        for position in range(len(segment))
    ]
    ids = tokenizer.encode(texts, continues)

    cuttable = [index for index, piece in enumerate(pieces) if piece.field and ids[index]]
    fixed = _framed(tokenizer, [[] for _ in segments], len(row.before)).length + blank_width
    fixed += sum(len(piece_ids) for piece, piece_ids in zip(pieces, ids, strict=True) if not piece.field)
    if fixed + len(cuttable) > max_length:
        raise FlagpromptError(
            f"the pattern, the answer and the fields that may not be cut take {fixed} tokens, "
            f"which leaves no room for the text within max_length {max_length}"
        )
    cut = []
    for index, kept in zip(
        cuttable, share_out([len(ids[index]) for index in cuttable], max_length - fixed), strict=True
    ):
        if kept < len(ids[index]) or len(texts[index]) < len(pieces[index].text):
            cut.append((str(pieces[index].field), len(ids[index]) - kept))
            ids[index] = ids[index][:kept]
    remaining = iter(ids)
    joined = [[token for _ in segment for token in next(remaining)] for segment in segments]
    return _framed(tokenizer, joined, len(row.before))._replace(cut=tuple(cut))


def share_out(lengths: Sequence[int], room: int) -> list[int]:
    """Longest-first truncation: the lengths that are left if the longest loses a token until their sum fits."""
    kept = [0] * len(lengths)
    for rank, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        kept[index] = min(lengths[index], room // (len(lengths) - rank))
        room -= kept[index]
    return kept


def _with_leading_spaces(segment: Segment) -> Segment:
    """A space belongs to the token after it, so it moves to the start of the next piece."""
    pieces, carried = [], ""
    for piece in segment:
        body = piece.text.rstrip(" ")
        if body:
            pieces.append(Piece(carried + body, piece.field))
            carried = ""
        carried += piece.text[len(body) :]
    return pieces


def _framed(tokenizer: TokenizerAdapter, segments: Sequence[list[int]], blank: int) -> Encoded:
    """Join segments with the model's special tokens. The first `blank` of them stand before the blank."""
    opening, separator, closing = tokenizer.frame
    before, after = opening + segments[0], segments[blank]
    if len(segments) > 2:
        for ids in segments[1:blank]:
            before += separator + ids
        for ids in segments[blank + 1 :]:
            after = after + separator + ids
    if tokenizer.form.instruction:
        return Encoded(before + closing, [])
    if not before and tokenizer.form.predicts_first_word:
        before = [tokenizer.get_command("CLS").id]
    return Encoded(before, after + closing)
