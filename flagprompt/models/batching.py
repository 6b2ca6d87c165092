"""Dynamic batching: records are sorted by length, and grouped by a budget of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from flagprompt.errors import FlagpromptError
from flagprompt.models.families.layout import Shape
from flagprompt.models.hardware import Hardware
from flagprompt.utils.launch import current_launch
from flagprompt.utils.reporting import log


@dataclass
class TokenBudget:
    """The limits on one batch."""

    tokens: int  # in a batch, padding included
    padding: int  # tokens of padding; past this many, one more forward pass is cheaper
    examples: int | None = None

    @classmethod
    def for_hardware(cls, hardware: Hardware, examples: int | None = None, rows: int | None = None) -> Self:
        """`rows` is how many there are to score, if that is known."""
        if hardware.device.type != "cpu":
            return cls(16384, 4096, examples)
        if rows is not None and rows <= 32:  # so few fill no batch, and differ too much in length to share one
            return cls(2048, 48, examples)
        # A CPU is at full speed by 2,048 tokens. In bf16 a token costs less, and a pass's overhead doesn't.
        return cls(2048, 96 if hardware.precision == "fp32" else 160, examples)

    def plan(self, shapes: Sequence[Shape]) -> list[list[int]]:
        """The indices of each batch. The longest come first, so that running out of memory happens early."""
        batches: list[list[int]] = []
        rows = width = real = 0
        for index in sorted(range(len(shapes)), key=lambda index: -shapes[index].length):
            shape = shapes[index]
            rows, real = rows + shape.rows, real + shape.tokens
            is_full = rows * width > self.tokens or rows * width - real > self.padding
            if not batches or is_full or len(batches[-1]) == self.examples:
                batches.append([])
                rows, width, real = shape.rows, shape.length, shape.tokens
            batches[-1].append(index)
        return batches

    def shrink(self, shapes: Sequence[Shape]) -> None:
        """Halve the budget after a batch of these shapes ran out of memory."""
        if current_launch() is not None:
            raise out_of_memory_on_ranks()
        if len(shapes) == 1:
            raise FlagpromptError(
                "a single row doesn't fit the device's memory; lower max_length, or when training, "
                "set checkpoint_activations"
            )
        self.tokens = sum(shape.rows for shape in shapes) * max(shape.length for shape in shapes) // 2
        log.warning("out of memory; going on with batches of at most %d tokens", self.tokens)


def out_of_memory_on_ranks() -> FlagpromptError:
    """One rank can't split its batch and try again, because the others are waiting for it in mid-pass."""
    return FlagpromptError(
        "a batch doesn't fit the device's memory; lower micro_batch_size (batch_size when only scoring) or max_length, "
        "or set checkpoint_activations"
    )
