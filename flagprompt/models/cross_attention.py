"""T5's cross-attention for answers of a few tokens, without projecting the whole input to keys and values.

A query's product with every key equals the product of the query, taken back through the key matrix, with the input's
own states. Values likewise. That spares each answer's row a sixth of what encoding the input costs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flagprompt.models.readout import is_reading

_MOST_QUERIES = 8


def install(network: nn.Module) -> None:
    for name, module in network.named_modules():
        if name.endswith(".EncDecAttention"):
            module.forward = partial(_forward, module)


def _forward(attention: Any, queries: Tensor, *others: Any, **named: Any) -> Any:
    # peft wraps the matrices, and ZeRO's stage 3 fills them only while they are called.
    is_plain = all(type(layer) is nn.Linear and layer.weight.numel() for layer in (attention.k, attention.v))
    is_scoring = is_reading() and not (torch.is_grad_enabled() or attention.training or others)
    if not (is_plain and is_scoring and queries.shape[1] <= _MOST_QUERIES):
        return type(attention).forward(attention, queries, *others, **named)

    states, mask = named["key_value_states"], named.get("mask")  # [rows, input, width], [rows, 1, queries, input]
    rows, length, width = queries.shape
    keys, values = (layer.weight.view(-1, attention.key_value_proj_dim, width) for layer in (attention.k, attention.v))
    asked = attention.q(queries).view(rows, length, *keys.shape[:2])
    sought = torch.einsum("rqhd,hdw->rhqw", asked, keys).flatten(1, 2)
    scores = (sought @ states.mT).float().view(rows, len(keys), length, -1)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    found = (scores.softmax(-1).flatten(1, 2) @ states).view(rows, len(keys), length, width)
    return attention.o(torch.einsum("rhqw,hdw->rqhd", found, values).flatten(2)), named.get("position_bias"), None
