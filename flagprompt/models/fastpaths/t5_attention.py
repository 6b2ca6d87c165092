"""Two patches for the attention of T5's decoder: position biases for packed rows, and cheaper cross-attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flagprompt.models.fastpaths.readout import current

T5_TYPES = ("t5", "mt5")
_MOST_QUERIES = 8  # with more, projecting the keys and values is cheaper


def patch_decoder(network: nn.Module) -> None:
    for name, module in network.named_modules():
        if name.endswith(".EncDecAttention"):
            module.forward = partial(_cross_attention, module)
        elif name == "decoder.block.0.layer.0.SelfAttention":
            module.compute_bias = partial(_position_bias, module)


def _position_bias(attention: Any, *lengths: Any, **named: Any) -> Tensor:
    """[rows, heads, queries, keys]. Where answers are packed in a row, each counts its positions from the opening."""
    bias = type(attention).compute_bias(attention, *lengths, **named)
    if (readout := current()) is None or readout.positions is None:
        return bias
    positions = readout.positions.to(bias.device)
    return bias[0][:, positions[:, :, None], positions[:, None, :]].transpose(0, 1)


def _cross_attention(attention: Any, queries: Tensor, *others: Any, **named: Any) -> Any:
    """Cross-attention by weight absorption, for a few queries.

    Projecting the encoder's states to keys and values costs a sixth of encoding them. Since q . (K h) = (K^T q) . h,
    the key matrix can be applied to the queries instead, and the value matrix after the weighted sum.
    """
    # peft wraps the matrices, and ZeRO's stage 3 fills them only while they are called.
    is_plain = all(type(layer) is nn.Linear and layer.weight.numel() for layer in (attention.k, attention.v))
    is_scoring = current() is not None and not (torch.is_grad_enabled() or attention.training or others)
    if not (is_plain and is_scoring and queries.shape[1] <= _MOST_QUERIES):
        return type(attention).forward(attention, queries, *others, **named)

    states, mask = named["key_value_states"], named.get("mask")  # [rows, input, width], [rows, 1, queries, input]
    rows, length, width = queries.shape
    keys, values = (layer.weight.view(-1, attention.key_value_proj_dim, width) for layer in (attention.k, attention.v))
    # r: rows, q: queries, h: heads, d: head size, w: width
    projected = attention.q(queries).view(rows, length, *keys.shape[:2])
    absorbed = torch.einsum("rqhd,hdw->rhqw", projected, keys).flatten(1, 2)
    scores = (absorbed @ states.mT).float().view(rows, len(keys), length, -1)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    mixed = (scores.softmax(-1).flatten(1, 2) @ states).view(rows, len(keys), length, width)
    return attention.o(torch.einsum("rhqw,hdw->rqhd", mixed, values).flatten(2)), named.get("position_bias"), None
