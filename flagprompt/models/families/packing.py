"""Several answers in one row, behind a context that is computed once. No answer sees another."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from flagprompt.cloze.records import padded
from flagprompt.models.families.layout import Shape

# Attention's cost grows with the square of a row, so past this many answer tokens a new row is cheaper.
PACKED_TOKENS = 512


@dataclass
class PackedRow:
    ids: list[int]
    owners: list[int] = field(init=False)  # 0 for the context, then the number of each token's answer
    steps: list[int] = field(init=False)  # 0 for the context, then each token's place in its answer, from 1

    def __post_init__(self) -> None:
        self.owners, self.steps = [0] * len(self.ids), [0] * len(self.ids)

    def add(self, tokens: Sequence[int]) -> range:
        """Append an answer, and return its columns."""
        start = len(self.ids)
        self.owners += [start] * len(tokens)
        self.steps += range(1, len(tokens) + 1)
        self.ids += tokens
        return range(start, len(self.ids))

    @property
    def positions(self) -> list[int]:
        """Each answer carries on from the context."""
        last = self.steps.count(0) - 1
        return [last + step if step else column for column, step in enumerate(self.steps)]

    @property
    def is_packed(self) -> bool:
        return self.steps.count(1) > 1


def pack(lengths: Sequence[int], room: int) -> list[list[int]]:
    """The answers' indices, in rows of at most `room` tokens. A longer answer has a row to itself."""
    rows: list[list[int]] = [[]]
    used = 0
    for index, length in enumerate(lengths):
        if length and used and used + length > room:
            rows.append([])
            used = 0
        rows[-1].append(index)
        used += length
    return rows


def packed_shape(context: int, lengths: Sequence[int], room: int) -> Shape:
    rows = pack(lengths, room)
    return Shape(len(rows), context + max(sum(lengths[index] for index in row) for row in rows))


def visibility(rows: Sequence[PackedRow], whole_context: bool = False) -> Tensor:
    """[rows, 1, queries, keys], added to attention's scores: a token sees the context and its own answer so far.

    The context is seen from left to right, unless `whole_context`.
    """
    owners = padded([row.owners for row in rows], -1)
    so_far = torch.ones(owners.shape[1], owners.shape[1], dtype=torch.bool).tril()
    is_context = (owners == 0)[:, None, :]
    visible = so_far & (is_context | (owners[:, :, None] == owners[:, None, :]))
    if whole_context:
        visible |= is_context
    return torch.zeros(visible.shape).masked_fill_(~visible, -torch.inf)[:, None]
