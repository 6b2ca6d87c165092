"""A row that is too long for a model is read in windows of whole sentences, and their scores are pooled."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from flagprompt.cloze import Batch, CollateStrategy, Record, TokenizerAdapter
from flagprompt.predictors.base import Array, Scorer
from flagprompt.predictors.notices import length_limit
from flagprompt.tasks import Example

MOST_TOKENS = 8192  # of a text, in all its windows
# An embedding is close to a mean over the tokens, so its window is one sentence, unless that is very short or long.
# A language model looks for what it is asked about, and does best with as much as it can take.
_ENCODER_LEAST, _ENCODER_MOST = 6, 64
# Sentences are measured apart, and may take a few more tokens once they are joined.
_SAFE_SHARE = 0.95
# Text such as a long run of spaces has few tokens or none, and this keeps it from making a window too long to tokenize.
_MOST_CHARACTERS_A_TOKEN = 16
_SENTENCE_END = re.compile(r"(?<=[.!?…؟।])(?=\s)|(?<=[.!?][\"'”)])(?=\s)|(?<=[。！？])|(?<=\S)(?=\r?\n)")


class Windowed(NamedTuple):
    """An array with an entry for each window of some rows. Most rows are one window."""

    values: Array  # [windows, ...], row by row
    counts: Array  # [rows]: how many windows each has

    @classmethod
    def whole(cls, values: Array) -> Self:
        """Rows of one window each."""
        return cls(values, np.ones(len(values), dtype=int))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def holding(self, values: Array) -> Self:
        """Other values for the same windows."""
        return self._replace(values=values)

    def of_rows(self, rows: Array) -> Self:
        """Only these rows, whose indices ascend."""
        is_taken = np.isin(np.arange(len(self.counts)), rows)
        return type(self)(self.values[np.repeat(is_taken, self.counts)], self.counts[rows])

    def mean(self) -> Array:
        """[rows, width]"""
        if len(self.values) == len(self.counts):
            return self.values
        return self.reduced(np.add) / self.counts[:, None].astype(self.values.dtype)

    def pooled(self) -> Array:
        """Label scores, [rows, labels], by max pooling: filler can't outvote a window that speaks for a label.

        The windows' scores must be on one scale, with zero for no evidence.
        """
        return self.reduced(np.maximum)

    def reduced(self, operation: np.ufunc) -> Array:
        """[rows, ...]"""
        if len(self.values) == len(self.counts):
            return self.values
        return operation.reduceat(self.values, np.cumsum(self.counts) - self.counts)


@dataclass(frozen=True, kw_only=True)
class WindowBatch(Batch):
    """A batch with a record for each window of some rows."""

    rows: Sequence[Example]
    counts: Array  # [rows]: how many windows each has
    cut: Array  # [rows]: whether some of its text is in no window


def encode_windows(scorers: Sequence[Scorer], rows: Sequence[Example], in_windows: bool) -> list[WindowBatch]:
    """A batch for each of one model's scorers, all with the same windows.

    A row that fits is one window, and so is every row unless `in_windows`.
    """
    batches = [scorer.strategy(rows) for scorer in scorers]
    records: list[list[Record]] = [[] for _ in scorers]
    counts, cut = np.ones(len(rows), dtype=int), np.zeros(len(rows), dtype=bool)
    for index, (row, *whole) in enumerate(zip(rows, *(batch.records for batch in batches), strict=True)):
        by_scorer = [[record] for record in whole]
        if in_windows and any(record.cut for record in whole):
            windows, cut[index] = _split_row(scorers, row, whole)
            by_scorer, counts[index] = [scorer.strategy.encode(windows) for scorer in scorers], len(windows)
        for kept, own in zip(records, by_scorer, strict=True):
            kept += own
            cut[index] |= any(record.cut for record in own)
    return [
        WindowBatch(**vars(batch.of(own)), rows=rows, counts=counts, cut=cut)
        for batch, own in zip(batches, records, strict=True)
    ]


def window_limit(scorer: Scorer, in_windows: bool) -> str:
    """How much of a row a scorer reads, in words."""
    name, length = scorer.model.source.name, scorer.strategy.max_length
    if not in_windows:
        return length_limit(name, length)
    return f"{length_limit(name, _most_tokens(scorer.strategy))} of a text, and {length:,} at a time"


def _most_tokens(strategy: CollateStrategy) -> int:
    return max(MOST_TOKENS, strategy.max_length)


def _split_row(scorers: Sequence[Scorer], row: Example, whole: Sequence[Record]) -> tuple[list[Example], bool]:
    """The windows of the field that lost most, each with all the other fields, and whether its end is left out."""
    _, name, index = max((lost, name, index) for index, record in enumerate(whole) for name, lost in record.cut)
    strategy, is_encoder = scorers[index].strategy, scorers[index].model.kind == "encoder"
    text, others = row.fields[name], row.fields
    if is_encoder and len(scorers) == 1:
        # It embeds the fields as one text, so each takes its turn, and drowns no other's sentences.
        text, others = "\n".join(row.fields[each] for each in strategy.task.fields), dict.fromkeys(row.fields, "")

    def window(own: str) -> Example:
        return Example({**others, name: own}, place=row.place)

    [rest] = strategy.encode([window("x")])
    room = strategy.max_length - len(rest.before) - len(rest.after) - max(map(len, rest.answers))
    # If the other fields are long too, they are cut to make room.
    size = max(int(_SAFE_SHARE * max(room, strategy.max_length / 3)), 1)
    enough, size = (_ENCODER_LEAST, min(size, _ENCODER_MOST)) if is_encoder else (size, size)
    texts, is_cut = split_text(strategy.tokenizer, text, enough, size, _most_tokens(strategy))
    return list(map(window, texts)), is_cut


def split_text(
    tokenizer: TokenizerAdapter, text: str, enough: int, size: int, most_tokens: int
) -> tuple[list[str], bool]:
    """The text's windows, and whether it goes on past `most_tokens`.

    A window takes sentences until it has `enough` tokens or an even share of them all, and never has more than `size`.
    """
    text = text.strip()
    sentences = _SENTENCE_END.split(text[: most_tokens * _MOST_CHARACTERS_A_TOKEN])
    pieces, total = [], 0
    for piece, tokens in _measured(tokenizer, sentences, size):
        if total + tokens > most_tokens:
            break
        pieces.append((piece, tokens))
        total += tokens
    enough = min(enough, math.ceil(total / math.ceil(total / size)))
    windows, filled = [""], 0
    for piece, tokens in pieces:
        if filled >= enough or filled + tokens > size:
            windows, filled = [*windows, ""], 0
        windows[-1] += piece
        filled += tokens
    return [window for window in windows if window.strip()], sum(map(len, windows)) < len(text)


def _measured(tokenizer: TokenizerAdapter, texts: Sequence[str], size: int) -> Iterator[tuple[str, int]]:
    """Each text with its count of tokens. One that has more than `size` is halved, between words if it has several."""
    for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
        tokens = max(len(ids), math.ceil(len(text) / _MOST_CHARACTERS_A_TOKEN))
        if tokens <= size or len(text) == 1:
            yield text, tokens
        else:
            middle = len(text) // 2
            middle = max(text.rfind(" ", middle // 2, middle + 1), 0) or middle
            yield from _measured(tokenizer, [text[:middle], text[middle:]], size)
