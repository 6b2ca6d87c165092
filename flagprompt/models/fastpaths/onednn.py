"""Routes a network's linear layers to another matrix multiplication, such as oneDNN's, while scoring.

Outside `multiplying_by`, the patched layers behave as the originals do.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from flagprompt.models.activations import linear_layers_of

# Takes a linear layer and its input, and gives its output, or None to fall back on the layer's own `forward`.
Product = Callable[[Any, Tensor], Tensor | None]

_FEWEST_WEIGHTS = 2**16  # below this, a call to oneDNN costs more than it saves

_product: ContextVar[Product | None] = ContextVar("product", default=None)


def patch_linear_layers(network: nn.Module) -> None:
    for layer in linear_layers_of(network).values():
        if type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, states: Tensor) -> Tensor:
    result = None if (product := _product.get()) is None else product(layer, states)
    return type(layer).forward(layer, states) if result is None else result


@contextmanager
def multiplying_by(product: Product | None) -> Iterator[None]:
    token = _product.set(product)
    try:
        yield
    finally:
        _product.reset(token)


def has_onednn(device: torch.device) -> bool:
    is_x86 = bool(torch.cpu.get_capabilities().get("avx2"))
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def onednn_product(layer: Any, states: Tensor) -> Tensor | None:
    """torch's own fp32 product is MKL's, which is slower on few rows, and on recent AMD processors on any number."""
    if type(layer) is not nn.Linear or layer.weight.numel() < _FEWEST_WEIGHTS:
        return None
    return torch.ops.mkldnn._linear_pointwise(states, layer.weight, layer.bias, "none", [], "")
