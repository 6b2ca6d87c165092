"""Finds a network's blocks, and checkpoints their activations: each keeps only its input, and runs again later."""

import re
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from flagprompt.errors import FlagpromptError


def layers_of(network: nn.Module) -> list[nn.Module]:
    """The transformer blocks that a text passes through, so not those of a vision or audio tower."""
    modules = [module for name, module in network.named_modules() if not re.search("vision|visual|audio", name)]
    layers: list[nn.Module] = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    return layers or [module for module in modules if type(module).__name__.endswith(("Layer", "Block"))]


def linear_layers_of(network: nn.Module) -> dict[str, nn.Module]:
    """The linear layers inside those blocks, by their paths. So no embeddings or heads are among them."""
    inside = {module for layer in layers_of(network) for module in layer.modules()}
    return {
        name: each for name, each in network.named_modules() if each in inside and isinstance(each, nn.Linear | Conv1D)
    }


def set_checkpointing(network: nn.Module, enabled: bool | None) -> None:
    """Wrap each block in torch's `checkpoint`, or unwrap it.

    transformers' own switch leaves out ALBERT, and has different names in the supported versions.
    """
    layers = layers_of(network)
    if enabled and not layers:
        raise FlagpromptError(f"{type(network).__name__} has no layers whose activations could be checkpointed")
    for layer in layers:
        vars(layer).pop("forward", None)
        if enabled:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
