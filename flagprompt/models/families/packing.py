"""Sequence packing: several answers share one row, behind a context that is computed once.

A block-diagonal attention mask keeps the answers from seeing each other, and each answer's positions carry on from
the context. So each answer is scored as if it stood there alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flagprompt.cloze.records import Answer, padded
from flagprompt.models.families.layout import Layout, Shape, Slot

# Attention's cost grows with the square of a row's length, so past this many answer tokens a new row is cheaper.
PACKED_TOKENS = 512


@dataclass
class PackedRow:
    example: int  # its record's index in the batch
    ids: list[int]
    answer_starts: list[int]  # for each token, the column at which its answer starts; 0 for the context
    steps: list[int]  # for each token, its place in its answer, counted from 1; 0 for the context

    def append(self, tokens: Sequence[int]) -> range:
        """Add an answer's tokens, and return their columns."""
        start = len(self.ids)
        self.answer_starts += [start] * len(tokens)
        self.steps += range(1, len(tokens) + 1)
        self.ids += tokens
        return range(start, len(self.ids))

    @property
    def positions(self) -> list[int]:
        """Position ids in which each answer carries on from the context."""
        last = self.steps.count(0) - 1
        return [last + step if step else column for column, step in enumerate(self.steps)]


class Packer:
    """Packs a batch's records into rows, and notes in a layout where each answer's tokens are predicted."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.rows: list[PackedRow] = []

    def add(
        self,
        context: list[int],
        answers: Sequence[Answer],
        capacity: int,
        *,
        start: Sequence[int] = (),
        after: Sequence[int] = (),
        share_prefixes: bool = False,
    ) -> None:
        """Add the batch's next record.

        Args:
            context: The tokens that open each of the record's rows.
            answers: The tokens to score behind the context. Each is predicted at the column before its own, so an
                answer's last token is never fed.
            capacity: How many tokens may follow the context in one row. With 0, each answer that feeds any gets a row.
            start: Tokens that are fed before each answer, and not scored.
            after: Tokens that are scored after each answer.
            share_prefixes: Whether to feed nothing for an answer whose fed tokens begin a longer answer too.
        """
        layout, rows = self.layout, self.rows
        example, first_row, last_column = len(layout.blanks), len(rows), len(context) - 1
        layout.blanks.append((first_row, last_column + len(start)))
        order = sorted(enumerate(answers), key=lambda item: -len(item[1])) if share_prefixes else enumerate(answers)
        slot_after: dict[Answer, Slot] = {}  # for each prefix that was fed, the slot that predicts its next token
        for index, answer in order:
            scored = (*answer, *after)
            fed = (*start, *scored[:-1])
            if fed in slot_after:
                slots = [slot_after[fed[:end]] for end in range(len(fed) + 1)]
            else:
                if len(rows) == first_row or _overflows(len(rows[-1].ids) - len(context), len(fed), capacity):
                    rows.append(PackedRow(example, list(context), [0] * len(context), [0] * len(context)))
                slots = [(len(rows) - 1, column) for column in (last_column, *rows[-1].append(fed))]
                if share_prefixes:
                    slots = [slot_after.setdefault(fed[:end], slot) for end, slot in enumerate(slots)]
            layout.add_terms(example, index, scored, slots[len(start) :], len(answer))

    @property
    def is_packed(self) -> bool:
        """Whether any row holds several answers. If none does, the network's own mask and positions are right."""
        return any(row.steps.count(1) > 1 for row in self.rows)

    def position_ids(self) -> Tensor:
        """[rows, columns]."""
        return padded([row.positions for row in self.rows], 0)

    def attention_mask(self, bidirectional_context: bool = False) -> Tensor:
        """[rows, 1, queries, keys], added to attention's scores: a token sees the context and its own answer so far."""
        starts = padded([row.answer_starts for row in self.rows], -1)
        causal = torch.ones(starts.shape[1], starts.shape[1], dtype=torch.bool).tril()
        is_context = (starts == 0)[:, None, :]
        visible = causal & (is_context | (starts[:, :, None] == starts[:, None, :]))
        if bidirectional_context:
            visible |= is_context
        return torch.zeros(visible.shape).masked_fill_(~visible, -torch.inf)[:, None]


def packed_shape(context: int, lengths: Sequence[int], capacity: int) -> Shape:
    """The shape that `Packer` gives a context of this length, with answers that feed these numbers of tokens."""
    used = [0]
    for length in lengths:
        if _overflows(used[-1], length, capacity):
            used.append(0)
        used[-1] += length
    return Shape(len(used), context + max(used))


def _overflows(used: int, length: int, capacity: int) -> bool:
    """Whether an answer needs a new row. An empty row takes an answer of any length."""
    return used > 0 and length > 0 and used + length > capacity
