"""Activation checkpointing: a layer keeps only its input, and runs again in the backward pass."""

from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from flagprompt.errors import FlagpromptError

# ZeRO stage 3 frees weights in hooks that an early stop would skip, and changes their shapes between the two runs.
_SETTINGS: dict[str, Any] = {"use_reentrant": False, "early_stop": False, "determinism_check": "none"}


def set_checkpointing(network: nn.Module, enabled: bool) -> None:
    """Not transformers' own switch, which leaves out ALBERT and goes by different names in supported versions."""
    modules = list(network.modules())
    layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    layers = layers or [module for module in modules if type(module).__name__.endswith(("Layer", "Block"))]
    if enabled and not layers:
        raise FlagpromptError(f"{type(network).__name__} has no layers whose activations could be checkpointed")
    for layer in layers:
        vars(layer).pop("forward", None)
        if enabled:
            layer.forward = partial(checkpoint, layer.forward, **_SETTINGS)
