"""Packs a padded batch into one of a few fixed shapes, with several short rows to a line.

A block-diagonal attention mask keeps the rows of a line from seeing each other, and each keeps its own positions.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from flagprompt.cloze.records import sent

_WIDTH_STEP = 128
_LINE_COUNT_BITS = 3  # counts of lines go 1 to 8, 10, 12, 14, 16, 20 and so on


@dataclass(frozen=True)
class PackedRows:
    """Where each token of a [rows, columns] batch stands in [lines, width], and the way back."""

    rows: Tensor  # [lines, width]: the row that each token comes from; -1 for padding
    columns: Tensor  # [lines, width]: its column in that row
    places: Tensor  # [rows, columns]: each token's index in the flattened lines; 0 for padding

    @classmethod
    def plan(cls, lengths: list[int], columns: int, device: torch.device) -> Self:
        """Pack rows of these lengths by first-fit decreasing."""
        width = _round_up(max(lengths), _WIDTH_STEP)
        used: list[int] = []
        places = np.zeros((len(lengths), columns), np.int64)
        for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
            line = next((line for line, taken in enumerate(used) if taken + lengths[row] <= width), len(used))
            if line == len(used):
                used.append(0)
            places[row, : lengths[row]] = line * width + used[line] + np.arange(lengths[row])
            used[line] += lengths[row]
        lines = _round_up(len(used), 2 ** max(0, len(used).bit_length() - _LINE_COUNT_BITS))
        is_real = np.arange(columns) < np.array(lengths)[:, None]
        sources = np.zeros((2, lines * width), np.int64)
        sources[0] = -1
        sources[:, places[is_real]] = is_real.nonzero()
        source_rows, source_columns = sent(torch.from_numpy(sources), device).view(2, lines, width)
        return cls(source_rows, source_columns, sent(torch.from_numpy(places), device))

    def pack(self, values: Tensor) -> Tensor:
        """[rows, columns] to [lines, width]."""
        return values[self.rows, self.columns]

    def visibility(self, is_visible: Tensor) -> Tensor:
        """[rows, queries, keys] to [lines, queries, keys]. Padding sees padding, so that no softmax is empty."""
        rows, columns = self.rows[:, :, None], self.columns[:, :, None]
        return (rows == rows.mT) & (is_visible[rows, columns, columns.mT] | (rows < 0))

    def unpack(self, states: Tensor) -> Tensor:
        """[lines, width, features] to [rows, columns, features]."""
        # Its backward pass, unlike that of indexing, doesn't sort the indices.
        return states.flatten(0, 1).index_select(0, self.places.flatten()).unflatten(0, self.places.shape)


def _round_up(number: int, step: int) -> int:
    return math.ceil(number / step) * step
