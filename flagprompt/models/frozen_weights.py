"""Puts a network's weights on their devices in their precision, one tensor at a time, straight from the files."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from flagprompt.errors import FlagpromptError
from flagprompt.models.adapters import trained_parameters
from flagprompt.models.mapped_pages import MappedPages
from flagprompt.models.quantization import follow_autocast, is_quantized, quantizable, quantize_layer
from flagprompt.utils.reporting import log

# From the path of a module or a tensor to its device. None leaves it in its file.
Placer = Callable[[str], torch.device | None]


def narrow_dtypes(network: Any, dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
    """The parameters that are held in 16 bits when the passes run in `dtype`. All others are held in fp32.

    Matrices take that dtype, as autocast would give it to them on every call. The word embeddings and the output
    layer stay as they are stored, and what is read from them is widened, so they cost no accuracy.
    """
    if dtype == torch.float32:
        return {}
    words, output = network.get_input_embeddings(), network.get_output_embeddings()
    dtypes: dict[Tensor, torch.dtype] = {}
    for module in network.modules():
        if isinstance(module, nn.Linear | Conv1D) and module is not output:
            dtypes |= dict.fromkeys(module.parameters(recurse=False), dtype)
        elif type(module).__name__.endswith("Experts"):  # a mixture's matrices, stacked in 3D tensors
            dtypes |= {each: dtype for each in module.parameters(recurse=False) if each.dim() == 3}
    tables = [each for each in network.modules() if isinstance(each, nn.Embedding)]
    tables = [each for each in tables if each.num_embeddings >= getattr(words, "num_embeddings", torch.inf)]
    dtypes |= {each.weight: each.weight.dtype for each in (*tables, output) if hasattr(each, "weight")}
    trained = set(trained_parameters(network).values())
    return {tensor: own for tensor, own in dtypes.items() if own.itemsize == 2 and tensor not in trained}


def quantize(network: Any, device_of: Placer) -> None:
    """Put the blocks' matrices in nf4, unless the checkpoint has them so already."""
    if not any(map(is_quantized, network.parameters())):
        if not (names := quantizable(network)):
            raise FlagpromptError(f"a {type(network).__name__} has no linear layers that nf4 could stand in for")
        if any(type(each).__name__.endswith("Experts") and not any(each.children()) for each in network.modules()):
            log.warning("bitsandbytes can't quantize this model's experts, so they keep the precision of the passes")
        pages = MappedPages()
        for name in names:
            stored = network.get_submodule(name).weight.data
            quantize_layer(network, name, device_of(name) or stored.device)
            pages.release(stored)
    for name, module in network.named_modules():
        if is_quantized(vars(module)["_parameters"].get("weight")):
            module.weight = module.weight.to(device_of(name))
            follow_autocast(module)


def convert(network: Any, dtypes: dict[Tensor, torch.dtype], device_of: Placer) -> None:
    """Move every tensor that isn't quantized, in fp32 unless `dtypes` has it."""
    pages = MappedPages()
    for name, tensor in [*network.named_parameters(), *network.named_buffers()]:
        if is_quantized(tensor) or (device := device_of(name)) is None:
            continue
        stored = tensor.data
        tensor.data = stored.to(device, dtypes.get(tensor, torch.float32) if stored.is_floating_point() else None)
        if dtypes and tensor.data_ptr() != stored.data_ptr():
            pages.release(stored)
    for module in network.modules():
        if isinstance(module, nn.Embedding) and module.weight in dtypes:
            module.register_forward_hook(_widen)


def _widen(table: nn.Module, ids: Any, vectors: Tensor) -> Tensor:
    """The residual stream takes its dtype from the embeddings, and should be in fp32."""
    return vectors.float()
