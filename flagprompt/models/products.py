"""The layers' matrix products while scoring on an x86 processor: through oneDNN, in fp32 or in int8.

torch's own fp32 product is MKL's, which is slower on few rows, and on AMD's processors on any number.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from flagprompt.models.activations import layers_of

_FEWEST_WEIGHTS = 2**16  # below this, a call to oneDNN costs more than it saves
_ZERO = 128  # of an unsigned byte

_precision: ContextVar[str | None] = ContextVar("precision", default=None)


class _Quantized(NamedTuple):
    made_from: tuple[int, int]  # the weight's address and version
    packed: Tensor
    scales: Tensor  # [outputs]
    zeros: Tensor  # [outputs]


# Kept outside the layers, since oneDNN's tensors can be neither copied nor saved.
_quantized: WeakKeyDictionary[nn.Module, _Quantized] = WeakKeyDictionary()


def has_onednn(device: torch.device) -> bool:
    is_x86 = bool(torch.cpu.get_capabilities().get("avx2"))
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def install(network: nn.Module) -> None:
    for layer in (module for block in layers_of(network) for module in block.modules()):
        if type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward, layer)


@contextmanager
def multiplying_in(precision: str | None) -> Iterator[None]:
    """Outside this, or in any precision but fp32 and int8, the layers are as they always were."""
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


def _forward(layer: Any, states: Tensor) -> Tensor:
    precision = _precision.get()
    if precision == "int8":
        return _int8_product(layer, states)
    if precision == "fp32" and type(layer) is nn.Linear and layer.weight.numel() >= _FEWEST_WEIGHTS:
        return torch.ops.mkldnn._linear_pointwise(states, layer.weight, layer.bias, "none", [], "")
    if torch.is_grad_enabled():
        _quantized.pop(layer, None)  # the weight is about to change
    return type(layer).forward(layer, states)


def _int8_product(layer: Any, states: Tensor) -> Tensor:
    """Each token has a scale of its own, so that a row's neighbours don't change its rounding."""
    weight, scales = _quantized_weight(layer), _scales(states, 127)
    rounded = torch.addcdiv(states.new_tensor(_ZERO + 0.5), states, scales).to(torch.uint8)
    product = torch.ops.onednn.qlinear_pointwise(
        rounded, 1.0, _ZERO, weight.packed, weight.scales, weight.zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return product.mul_(scales) if layer.bias is None else torch.addcmul(layer.bias, product, scales, out=product)


def _quantized_weight(layer: Any) -> _Quantized:
    made_from = (layer.weight.data_ptr(), layer.weight._version)
    if (known := _quantized.get(layer)) is None or known.made_from != made_from:
        weight = layer.weight if type(layer) is nn.Linear else layer.weight.T.contiguous()
        # Without VNNI, pairs of products are summed in 16 bits, which leaves room for weights of only 7.
        features = torch.cpu.get_capabilities()
        scales = _scales(weight, 127 if features.get("avx512_vnni") or features.get("avx_vnni") else 63)
        packed = torch.ops.onednn.qlinear_prepack((weight / scales).round().to(torch.int8), None)
        zeros = torch.zeros(len(weight), dtype=torch.long)
        known = _quantized[layer] = _Quantized(made_from, packed, scales.flatten(), zeros)
    return known


def _scales(rows: Tensor, largest: int) -> Tensor:
    """[..., 1]: what each row is divided by, to lie within `largest` of zero."""
    return (torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)) / largest).clamp_(min=1e-30)
