"""Computes logits only at the positions and for the tokens that a score needs.

A language model's output layer normally projects every position onto the whole vocabulary. A cloze score needs a few
positions, and often a few tokens. Outside `reading`, the patched layers behave as the originals do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from flagprompt.models.widened_product import widened_linear

BERT_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")  # model types whose layers are copies of BERT's


@dataclass
class Readout:
    """What one forward pass is asked for, and the hidden states that it leaves behind."""

    slots: Tensor  # [slots, 2]: the row and column of each position to read
    tokens: Tensor | None  # [tokens]; None for the whole vocabulary
    positions: Tensor | None = None  # [rows, columns]: position ids for T5's decoder, which takes none as an input
    states: Tensor | None = None  # [slots, width]: the output layer's input; set if that is a linear layer
    context: Tensor | None = None  # [examples, width]: the encoder's mean state; set by an encoder-decoder model
    is_gathered: bool = False  # whether the pass has dropped every position but the slots

    def at_slots(self, values: Tensor) -> Tensor:
        """[rows, columns, width] to [slots, width]."""
        slots = self.slots.to(values.device)  # a device map may put the last layer on another GPU
        return values[slots[:, 0], slots[:, 1]]

    def gather(self, states: Tensor) -> Tensor:
        """[rows, columns, width] to [1, slots, width], unless an earlier layer has done that."""
        if self.is_gathered:
            return states
        self.is_gathered = True
        return self.at_slots(states)[None]


# A context variable, so that threads can share a model.
_current: ContextVar[Readout | None] = ContextVar("readout", default=None)


@contextmanager
def reading(readout: Readout) -> Iterator[None]:
    """Make a readout the current one for the forward pass inside the block."""
    token = _current.set(readout)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Readout | None:
    return _current.get()


def note_context(states: Tensor, attention_mask: Tensor) -> None:
    """Keep the mean of an encoder's [examples, columns, width] states, over the tokens that are not padding."""
    if (readout := _current.get()) is not None:
        weights = attention_mask[..., None].float()
        readout.context = (states.detach().float() * weights).sum(1) / weights.sum(1)


def patch_output_layer(layer: nn.Module | None) -> None:
    if type(layer) is nn.Linear:
        layer.forward = partial(_project, layer)  # type: ignore[method-assign]


def patch_last_feed_forward(layer: Any) -> None:
    """Positions don't interact after BERT's last attention, so its last feed-forward need run only on the slots."""
    layer.feed_forward_chunk = partial(_feed_forward, layer)


def hook_output_layer(layer: nn.Module | None) -> None:
    """With the fast paths off, an ordinary forward hook supplies the states and keeps the logits in fp32."""
    if type(layer) is nn.Linear:
        layer.register_forward_hook(_after_output_layer)


def _after_output_layer(layer: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    readout, states = _current.get(), inputs[0]
    if readout is None or states.dim() != 3:
        return logits
    readout.states = readout.at_slots(states).float()
    return logits if logits.dtype == torch.float32 else _linear_in_fp32(states, layer.weight, layer.bias)


def _feed_forward(layer: Any, states: Tensor) -> Tensor:
    readout = _current.get()
    # Not in training, where a checkpointed layer runs again after the readout has ended.
    if readout is not None and not torch.is_grad_enabled():
        states = readout.gather(states)
    return type(layer).feed_forward_chunk(layer, states)


def _project(layer: nn.Linear, states: Tensor) -> Tensor:
    readout = _current.get()
    if readout is None or states.dim() != 3:
        return functional.linear(states, layer.weight, layer.bias)
    readout.states = readout.gather(states)[0].float()
    return token_logits(layer, readout.states, readout.tokens)[None]


def token_logits(layer: nn.Linear, states: Tensor, tokens: Tensor | None) -> Tensor:
    """An output layer's logits in fp32, from [..., width] to [..., tokens]. None stands for all its tokens."""
    weight: Tensor = layer.weight
    bias: Tensor | None = layer.bias
    if tokens is not None:
        # A sparse gradient for these few rows can be added to an existing dense one, with no matrix of zeros to fill.
        is_sparse = weight.is_leaf and weight.grad is not None and weight.is_cpu
        weight = functional.embedding(tokens, weight, sparse=is_sparse)
        bias = None if bias is None else bias[tokens]
    return _linear_in_fp32(states, weight, bias)


def _linear_in_fp32(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """GPT-2's logits lie near -100, where bf16 rounds to the nearest half."""
    with torch.autocast(states.device.type, enabled=False):
        return widened_linear(states, weight, bias)
