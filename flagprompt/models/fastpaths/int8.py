"""Matrix products in 8 bits.

A few of a language model's channels are far larger than the rest, and would leave those no digits. So each channel is
centred and evened out with its weights (after Xiao et al., 2023), by what it holds for one fixed text.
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

_TEXT = (
    "Will it rain on Monday? The forecast says no, but I took my old umbrella anyway. It was a long walk to the "
    "station, and 3 of the trains were late. Maria, who runs a small shop in Lisbon, thinks that prices won't fall."
)
_ANSWER_TOKENS = 12
_LARGEST_STATE = 255
# Without VNNI, pairs of products are summed in 16 bits, and weights of the full size overflow that too often.
_LARGEST_WEIGHT = 127 if any(map(torch.cpu.get_capabilities().get, ("avx512_vnni", "avx_vnni"))) else 100


class _Layer(NamedTuple):
    factors: Tensor  # [inputs]
    offsets: Tensor  # [inputs]
    packed: Tensor
    scales: Tensor  # [outputs]
    zeros: Tensor  # [outputs]
    sums: Tensor  # [outputs]: of each one's weights
    bias: Tensor  # [outputs]


def quantize(model: Model) -> Product:
    """The model's own weights stay as they are."""
    layers: dict[nn.Module, _Layer] = {}

    def measure(layer: Any, states: Tensor) -> None:
        # A layer that sees only the blank costs next to nothing, and its errors would go straight into the scores.
        if layer not in layers and not getattr(readout.current(), "is_gathered", False):
            layers[layer] = _quantized(layer, states.flatten(0, -2))

    [ids], (opening, _, closing) = model.tokenizer.encode([_TEXT]), model.tokenizer.frame
    ids = ids[: (model.tokenizer.limit or 512) // 2]
    record = Record(opening + ids[:-_ANSWER_TOKENS], closing, (tuple(ids[-_ANSWER_TOKENS:]),), (0,), 1, None)
    with multiplying_by(measure):
        model(Batch((record,), PVP(""), SINGLE_LABEL, single_token=False))
    return lambda layer, states: _product(layers[layer], states) if layer in layers else None


def _quantized(layer: Any, states: Tensor) -> _Layer:
    weight = layer.weight if type(layer) is nn.Linear else layer.weight.T.contiguous()
    variance, mean = torch.var_mean(states, 0, correction=0)
    # So short a text says little about the quiet channels.
    spread, weight_spread = (_floored(each) for each in (variance, weight.square().mean(0)))
    evening = (spread / weight_spread).sqrt()
    evened = weight * evening
    scales = (evened.abs().amax(1) / _LARGEST_WEIGHT).clamp_(min=1e-30)
    rounded = evened.div_(scales[:, None]).round_()
    packed, zeros = torch.ops.onednn.qlinear_prepack(rounded.to(torch.int8), None), torch.zeros(len(scales)).long()
    bias = weight @ mean + (0 if layer.bias is None else layer.bias)
    return _Layer(1 / evening, -mean / evening, packed, scales, zeros, rounded.sum(1) * scales, bias)


def _floored(variance: Tensor) -> Tensor:
    return (variance + 0.1 * variance.mean() + 1e-20).sqrt()


def _product(layer: _Layer, states: Tensor) -> Tensor:
    """Each token has a range of its own, so that a row's neighbours don't change its rounding."""
    evened = torch.addcmul(layer.offsets, states, layer.factors)
    lowest = evened.amin(-1, keepdim=True)
    step = ((evened.amax(-1, keepdim=True) - lowest) / _LARGEST_STATE).clamp_(min=1e-30)
    rounded = torch.addcdiv(0.5 - lowest / step, evened, step, out=evened).to(torch.uint8)
    product = torch.ops.onednn.qlinear_pointwise(
        rounded, 1.0, 0, layer.packed, layer.scales, layer.zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return torch.addcmul(layer.bias, product, step, out=product).addcmul_(lowest, layer.sums)
