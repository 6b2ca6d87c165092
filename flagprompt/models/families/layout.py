"""What a family makes of a batch: the network's inputs, and where each answer's tokens are read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from flagprompt.cloze.records import padded

Slot = tuple[int, int]  # a row and a column of the network's output


class Shape(NamedTuple):
    """The rows that a record takes up in a batch, and the length of the longest."""

    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length


class Rows(NamedTuple):
    """The inputs of an exported graph."""

    ids: Tensor  # [examples, longest]: the tokens before the blank, its mask if the family has one, and those after
    mask: Tensor  # [examples, longest]: 0 at padding
    blanks: Tensor  # [examples]: how many tokens come before the blank


class Term(NamedTuple):
    """One token's log-probability, as a part of one answer's score."""

    example: int
    answer: int
    slot: Slot
    token: int
    weight: float


@dataclass
class Layout:
    """A batch as one network reads it. An answer's score is the weighted sum of its terms."""

    is_mean: bool  # whether an answer's tokens are averaged, or summed
    inputs: dict[str, Tensor] = field(default_factory=dict)
    blanks: list[Slot] = field(default_factory=list)  # for each example, where its answers' first token is predicted
    terms: list[Term] = field(default_factory=list)
    prefix: list[int] = field(default_factory=list)  # tokens before every row, which come from the prefix cache

    def add_terms(self, example: int, answer: int, tokens: Sequence[int], slots: Sequence[Slot], length: int) -> None:
        """Add a term for each token. The first `length` are the answer; any text after it is always summed."""
        weight = 1 / length if self.is_mean else 1.0
        self.terms += [
            Term(example, answer, slot, token, weight if position < length else 1.0)
            for position, (token, slot) in enumerate(zip(tokens, slots, strict=True))
        ]


def text_inputs(rows: Sequence[Sequence[int]], pad: int) -> dict[str, Tensor]:
    """`input_ids` and `attention_mask`, both [rows, longest]."""
    ids = padded(rows, pad)
    lengths = torch.tensor([len(row) for row in rows])
    return {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1]) < lengths[:, None]).long()}
