"""Frozen weights in 4-bit NormalFloat (nf4), as in QLoRA (Dettmers et al., 2023), through bitsandbytes."""

import logging
import math
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from flagprompt.errors import FlagpromptError, require
from flagprompt.models.activations import linear_layers_of
from flagprompt.utils.memory import trim_heap

_BLOCK, _PART = 64, 2**20  # how many weights share a scale, and how many are quantized at once
_BYTES_TO_TRIM_FOR = 2**22  # packed. For a smaller matrix, trimming would take longer than the product
NF4_BYTES = 0.5 + 4 / _BLOCK  # for each weight: four bits, and its share of a block's fp32 scale


def bitsandbytes() -> Any:
    """Import the library. On some processors that would fetch a kernel from the hub and run it, if it found how."""
    if "bitsandbytes" in sys.modules:
        return require("bitsandbytes", "quantization")
    kernels, complaints = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], complaints.disabled = None, True  # type: ignore[assignment]
    try:
        return require("bitsandbytes", "quantization")
    finally:
        complaints.disabled = False
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
        if on_mac := sys.modules.get("bitsandbytes.backends.mps.ops"):  # it would fetch its own at the first product
            vars(on_mac)["_kernel_load_failed"] = True


def peft() -> Any:
    """Import peft, which imports bitsandbytes wherever that is installed."""
    if find_spec("bitsandbytes"):
        bitsandbytes()
    import peft

    return peft


def is_saved_in_nf4(config: Any) -> bool:
    """Whether a checkpoint holds nf4 weights. Any other quantized form is refused, as its loader may fetch kernels."""
    found = [getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    for settings in filter(None, found):
        wanted = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
        if not isinstance(settings, dict) or settings.get("load_in_8bit") or not wanted.items() <= settings.items():
            raise FlagpromptError(
                "it is quantized, and not in bitsandbytes' nf4; give the full model, with the quantization nf4 to save "
                "memory, or the precision int8 to score faster on a CPU"
            )
        bitsandbytes()
    return any(found)


def is_quantized(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "quant_state")


def quantizable(network: Any) -> list[str]:
    """The paths of the blocks' matrices, less an adapter's, and those whose own model reads or casts them."""
    # T5's relatives cast the input of `wo` to its weight's dtype, which would be that of the packed bytes.
    spared = {"lora_A", "lora_B", "router", "wo", *(network._keep_in_fp32_modules or ())}
    return [
        name
        for name, module in linear_layers_of(network).items()
        if type(module) in (nn.Linear, Conv1D) and spared.isdisjoint(name.split("."))
    ]


def quantize_layer(network: nn.Module, name: str, device: torch.device) -> None:
    """Replace one linear layer with its nf4 form on a device, as transformers' own loader would make it."""
    layers, plain = bitsandbytes().nn, network.get_submodule(name)
    weight = plain.get_parameter("weight").data
    weight = weight.T if isinstance(plain, Conv1D) else weight
    settings = {"compress_statistics": False, "quant_type": "nf4"}
    layer = layers.Linear4bit(weight.shape[1], weight.shape[0], bias=False, device="meta", **settings)
    packed, layer.quant_state = _quantized(weight, device)
    layer.weight = layers.Params4bit(packed, quant_state=layer.quant_state, bnb_quantized=True, **settings)
    layer.bias, layer.source_cls = plain.bias, type(plain)
    network.set_submodule(name, layer.train(plain.training))


def _quantized(weight: Tensor, device: torch.device) -> tuple[Tensor, Any]:
    """The packed weights and their scales. It goes in parts, as a CPU makes several fp32 copies of what it is given."""
    packed = torch.empty(math.ceil(weight.numel() / 2), 1, dtype=torch.uint8, device=device)
    scales = torch.empty(math.ceil(weight.numel() / _BLOCK), dtype=torch.float32, device=device)
    parts = weight.flatten().split(_PART), packed.split(_PART // 2), scales.split(_PART // _BLOCK)
    for part, own_packed, own_scales in zip(*parts, strict=True):
        bits, state = bitsandbytes().functional.quantize_4bit(part.to(device), blocksize=_BLOCK, quant_type="nf4")
        own_packed.copy_(bits)
        own_scales.copy_(state.absmax)
    state.absmax, state.shape = scales, weight.shape
    return packed, state


def follow_autocast(layer: Any) -> None:
    """Make an nf4 layer compute in the precision of the pass, as a plain one does.

    Its own `forward` keeps to one dtype. On some processors it also repacks the weights when it first scores, into a
    form that is always multiplied in bf16 and passes no gradient.
    """
    layer.forward = partial(_forward, layer)


def _forward(layer: Any, states: Tensor) -> Tensor:
    kind, state = states.device.type, layer.weight.quant_state
    state.dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states.dtype
    bias = None if layer.bias is None else layer.bias.to(state.dtype)
    if kind == "cpu" and layer.weight.numel() >= _BYTES_TO_TRIM_FOR:
        trim_heap()  # the unpacked copies of earlier layers leave gaps that would add a quarter to the peak
    return bitsandbytes().matmul_4bit(states.to(state.dtype), layer.weight, bias=bias, quant_state=state)


def dequantize_layer(network: nn.Module, name: str, dtype: torch.dtype) -> None:
    """Replace an nf4 layer with a plain one that has the values which it stands for."""
    layer: Any = network.get_submodule(name)
    layer.weight.quant_state.dtype = dtype
    weight = bitsandbytes().functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    is_transposed = layer.source_cls is Conv1D
    with torch.device("meta"):
        plain = Conv1D(*weight.shape) if is_transposed else nn.Linear(*weight.shape[::-1])
    plain.weight, plain.bias = nn.Parameter(weight.T.contiguous() if is_transposed else weight), layer.bias
    network.set_submodule(name, plain)
