"""Activation checkpointing: a layer keeps only its input, and runs again in the backward pass."""

from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from flagprompt.errors import FlagpromptError


def set_checkpointing(network: Any, enabled: bool) -> None:
    if network.supports_gradient_checkpointing:
        if enabled:
            network.gradient_checkpointing_enable({"use_reentrant": False})
        elif network.is_gradient_checkpointing:
            network.gradient_checkpointing_disable()
        return
    # transformers offers none for ALBERT and a few others.
    layers = [module for module in network.modules() if type(module).__name__.endswith(("Layer", "Block"))]
    if enabled and not layers:
        raise FlagpromptError(f"{type(network).__name__} has no layers whose activations could be checkpointed")
    for layer in layers:
        vars(layer).pop("forward", None)
        if enabled:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
