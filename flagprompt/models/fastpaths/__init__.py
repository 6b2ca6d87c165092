"""Optimizations that give the same scores with less arithmetic, and the one function that patches them in.

A patch overwrites a method on one module object, never on its class. The module keeps its class, parameter names and
hooks, so peft, sharding and export still work.
"""

import os
from typing import Any

from torch import nn
from transformers.activations import NewGELUActivation

from flagprompt.errors import FlagpromptError
from flagprompt.models.fastpaths import dropout, onednn, readout, t5_attention

SWITCH, GRAPHS_SWITCH = "FLAGPROMPT_FAST_PATHS", "FLAGPROMPT_CUDA_GRAPHS"


def are_enabled() -> bool:
    """Whether the environment allows the fast paths. A model asks once, when it is created."""
    return _is_on(SWITCH, default="1")


def wants_cuda_graphs() -> bool:
    return _is_on(GRAPHS_SWITCH, default="0")


def _is_on(switch: str, default: str) -> bool:
    value = os.environ.get(switch) or default
    if value not in ("0", "1"):
        raise FlagpromptError(f"the environment variable {switch} must be 0 or 1, not {value!r}")
    return value == "1"


def install(network: Any, is_cloze: bool) -> None:
    """Apply every speed patch that suits a transformers model. Only a cloze model has a blank to read out."""
    _fuse_gelu(network)
    onednn.patch_linear_layers(network)
    if network.config.model_type in readout.BERT_TYPES:
        dropout.patch_bert_layers(network)
    if not is_cloze:
        return
    readout.patch_output_layer(network.get_output_embeddings())
    if network.config.model_type in readout.BERT_TYPES and not network.config.chunk_size_feed_forward:
        readout.patch_last_feed_forward(network.base_model.encoder.layer[-1])
    if network.config.model_type in t5_attention.T5_TYPES:
        t5_attention.patch_decoder(network)


def _fuse_gelu(network: nn.Module) -> None:
    """transformers computes the tanh GELU in eight elementwise operations, and torch has one kernel for it."""
    for module in list(network.modules()):
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:
                setattr(module, name, nn.GELU("tanh"))
