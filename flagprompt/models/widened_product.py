"""The output layer's product in fp32, from weights that are held in 16 bits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_WIDENED_AT_ONCE = 2**22  # weights


def widened_linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` in fp32. A large frozen weight is widened a part at a time, in the backward pass too."""
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    if weight.dtype == torch.float32 or is_trained or weight.numel() <= _WIDENED_AT_ONCE:
        return functional.linear(states.float(), weight.float(), None if bias is None else bias.float())
    logits = _WidenedProduct.apply(states.float(), weight.detach())
    return logits if bias is None else logits + bias.float()


class _WidenedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor) -> Tensor:
        ctx.weight, logits = weight, states.new_empty(*states.shape[:-1], len(weight))
        for tokens, part in _widened_parts(weight):
            logits[..., tokens] = functional.linear(states, part)
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None]:
        return sum(gradient[..., tokens] @ part for tokens, part in _widened_parts(ctx.weight)), None


def _widened_parts(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each range of rows in fp32. They share one buffer, since glibc would keep every new one that is freed."""
    rows = max(_WIDENED_AT_ONCE // weight.shape[1], 1)
    buffer = weight.new_empty(rows, weight.shape[1], dtype=torch.float32)
    for start in range(0, len(weight), rows):
        part = weight[start : start + rows]
        yield slice(start, start + rows), buffer[: len(part)].copy_(part)
