"""Dynamic int8 quantization of the linear layers, with weights scaled per channel and activations per token.

A few activation channels of a language model are outliers, which would use up the 8 bits. So, as in SmoothQuant (Xiao
et al., 2023), each channel is centred and part of its scale is moved into the weights. One fixed text calibrates this.
torchao 0.18 is not used because, with roberta-base on a CPU, its int8 is both slower and further from fp32.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flagprompt.cloze import Batch, Record
from flagprompt.models.base import Model
from flagprompt.models.fastpaths import readout
from flagprompt.models.fastpaths.onednn import Product, multiplying_by
from flagprompt.tasks import PVP
from flagprompt.tasks.kinds import SINGLE_LABEL

_CALIBRATION_TEXT = (
    "Will it rain on Monday? The forecast says no, but I took my old umbrella anyway. It was a long walk to the "
    "station, and 3 of the trains were late. Maria, who runs a small shop in Lisbon, thinks that prices won't fall."
)
_ANSWER_TOKENS = 12
_LARGEST_ACTIVATION = 255
# Without VNNI, pairs of products are summed in 16 bits, and weights of the full size overflow that too often.
_LARGEST_WEIGHT = 127 if any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni"))) else 100


class _Layer(NamedTuple):
    factors: Tensor  # [inputs]: activations are smoothed as x * factors + offsets
    offsets: Tensor  # [inputs]
    packed: Tensor  # the int8 weights, in oneDNN's layout
    scales: Tensor  # [outputs]
    zeros: Tensor  # [outputs]: the weights' zero points, all 0
    sums: Tensor  # [outputs]: each output's sum of weights, which corrects for the activations' zero point
    bias: Tensor  # [outputs]: it includes the product with the mean that centring took away


def quantize(model: Model) -> Product:
    """Calibrate and quantize a copy of the linear layers' weights, and return the product that uses it."""
    layers: dict[nn.Module, _Layer] = {}

    def measure(layer: Any, states: Tensor) -> None:
        # A layer that sees only the blank costs next to nothing, and its errors would go straight into the scores.
        if layer not in layers and not getattr(readout.current(), "is_gathered", False):
            layers[layer] = _quantized(layer, states.flatten(0, -2))

    [ids], (opening, _, closing) = model.tokenizer.encode([_CALIBRATION_TEXT]), model.tokenizer.frame
    ids = ids[: (model.tokenizer.limit or 512) // 2]
    record = Record(opening + ids[:-_ANSWER_TOKENS], closing, (tuple(ids[-_ANSWER_TOKENS:]),), (0,), 1, None)
    with multiplying_by(measure):
        model(Batch((record,), PVP(""), SINGLE_LABEL, single_token=False))
    return lambda layer, states: _product(layers[layer], states) if layer in layers else None


def _quantized(layer: Any, states: Tensor) -> _Layer:
    weight = layer.weight if type(layer) is nn.Linear else layer.weight.T.contiguous()
    variance, mean = torch.var_mean(states, 0, correction=0)
    # One short text underestimates the variance of the small channels, so it gets a floor.
    spread, weight_spread = (_floored(each) for each in (variance, weight.square().mean(0)))
    smoothing = (spread / weight_spread).sqrt()
    smoothed = weight * smoothing
    scales = (smoothed.abs().amax(1) / _LARGEST_WEIGHT).clamp_(min=1e-30)
    rounded = smoothed.div_(scales[:, None]).round_()
    packed, zeros = torch.ops.onednn.qlinear_prepack(rounded.to(torch.int8), None), torch.zeros(len(scales)).long()
    bias = weight @ mean + (0 if layer.bias is None else layer.bias)
    return _Layer(1 / smoothing, -mean / smoothing, packed, scales, zeros, rounded.sum(1) * scales, bias)


def _floored(variance: Tensor) -> Tensor:
    return (variance + 0.1 * variance.mean() + 1e-20).sqrt()


def _product(layer: _Layer, states: Tensor) -> Tensor:
    """[..., inputs] to [..., outputs]. Each token has its own range, so other rows can't change its rounding."""
    smoothed = torch.addcmul(layer.offsets, states, layer.factors)
    lowest = smoothed.amin(-1, keepdim=True)
    step = ((smoothed.amax(-1, keepdim=True) - lowest) / _LARGEST_ACTIVATION).clamp_(min=1e-30)
    rounded = torch.addcdiv(0.5 - lowest / step, smoothed, step, out=smoothed).to(torch.uint8)
    product = torch.ops.onednn.qlinear_pointwise(
        rounded, 1.0, 0, layer.packed, layer.scales, layer.zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return torch.addcmul(layer.bias, product, step, out=product).addcmul_(lowest, layer.sums)
