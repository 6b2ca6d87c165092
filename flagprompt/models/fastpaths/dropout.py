"""Faster dropout for training in bf16 on a CPU.

There torch draws a mask one number at a time, and attention with dropout falls back on fp32 products.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from flagprompt.models.activations import layers_of

_LEVELS = 2**16  # of one random number, so a rate is met to within 1 / _LEVELS


def patch_bert_layers(network: nn.Module) -> None:
    """The patch is inside each layer, and not around the pass, so a checkpointed layer draws the same masks again."""
    for part in (part for layer in layers_of(network) for part in (layer.attention, layer.output)):
        part.forward = partial(_forward, part)  # type: ignore[union-attr]


def _forward(part: Any, *arguments: Any, **settings: Any) -> Any:
    with _Replacing() if part.training and torch.is_autocast_enabled("cpu") else nullcontext():
        return type(part).forward(part, *arguments, **settings)


class _Replacing(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        own = _REPLACEMENTS.get(func)
        result = None if own is None else own(*args, **kwargs or {})
        return func(*args, **kwargs or {}) if result is None else result


def _dropout(values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    return values * _kept(values, p) / (1 - p) if training and 0 < p < 1 and not inplace else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not 0 < dropout_p < 1 or is_causal or enable_gqa:
        return None
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT  # [rows, heads, queries, keys]
    if attn_mask is not None:
        added = torch.where(attn_mask, 0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
        # Finite, since a padding token may have nothing to attend to.
        scores += added.to(scores.dtype).clamp(min=torch.finfo(scores.dtype).min / 2)
    return (scores.softmax(-1) * _kept(scores, dropout_p)) @ value / (1 - dropout_p)


def _kept(like: Tensor, rate: float) -> Tensor:
    """Ones, and zeros at this rate. They follow from torch's random state."""
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(like.numel() // 4 + 1)
    is_kept = bits.view(np.uint16)[: like.numel()] >= min(round(rate * _LEVELS), _LEVELS - 1)
    return torch.from_numpy(is_kept.view(np.uint8)).view(like.shape).to(like.dtype)


_REPLACEMENTS: dict[Any, Callable[..., Tensor | None]] = {
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
}
