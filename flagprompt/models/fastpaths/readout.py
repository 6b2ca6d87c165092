"""Makes a network compute only the slots and the vocabulary rows that are asked for.

Its layers keep their places, classes and hooks, and outside `reading` they behave as they always did.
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


@dataclass
class Readout:
    slots: Tensor  # [slots, 2]: rows and columns
    tokens: Tensor | None  # [tokens]; None for the whole vocabulary
    positions: Tensor | None = None  # [rows, columns], where a network can't be given them as an input
    states: Tensor | None = None  # [slots, width]; set if the output layer ran
    context: Tensor | None = None  # [examples, width]; set by an encoder-decoder model
    is_gathered: bool = False

    def gather(self, states: Tensor) -> Tensor:
        """[rows, columns, width] to [1, slots, width], unless an earlier layer has done that."""
        if self.is_gathered:
            return states
        self.is_gathered = True
        return states[self.slots[:, 0], self.slots[:, 1]][None]


# A context variable, so that threads can share a model.
_current: ContextVar[Readout | None] = ContextVar("readout", default=None)


def mean_state(states: Tensor, attention_mask: Tensor) -> Tensor:
    """[rows, columns, width] to [rows, width], over the real tokens."""
    weights = attention_mask[..., None].float()
    return (states.float() * weights).sum(1) / weights.sum(1)


def current() -> Readout | None:
    return _current.get()


def note_context(states: Tensor, attention_mask: Tensor) -> None:
    if (readout := _current.get()) is not None:
        readout.context = mean_state(states.detach(), attention_mask)


def install(layer: nn.Module | None) -> None:
    if type(layer) is nn.Linear:
        layer.forward = partial(_project, layer)  # type: ignore[method-assign]


def install_on_last_layer(layer: Any) -> None:
    """No token sees another after a BERT-shaped model's last attention, so the other tokens can stop there."""
    layer.feed_forward_chunk = partial(_feed_forward, layer)


def _feed_forward(layer: Any, states: Tensor) -> Tensor:
    readout = _current.get()
    # Not in training, where a checkpointed layer runs again after the readout has ended.
    if readout is not None and not torch.is_grad_enabled():
        states = readout.gather(states)
    return type(layer).feed_forward_chunk(layer, states)


@contextmanager
def reading(readout: Readout) -> Iterator[None]:
    token = _current.set(readout)
    try:
        yield
    finally:
        _current.reset(token)


def _project(layer: nn.Linear, states: Tensor) -> Tensor:
    readout = _current.get()
    if readout is None or states.dim() != 3:
        return functional.linear(states, layer.weight, layer.bias)
    readout.states = readout.gather(states)[0].float()
    weight: Tensor = layer.weight
    bias: Tensor | None = layer.bias
    if readout.tokens is not None:
        # Where there is a gradient to add to, a few rows' gradients needn't be spread over a matrix of zeros first.
        is_sparse = weight.is_leaf and weight.grad is not None and weight.is_cpu
        weight = functional.embedding(readout.tokens, weight, sparse=is_sparse)
        bias = None if bias is None else bias[readout.tokens]
    # Always in fp32: GPT-2's logits lie near -100, where bf16 counts in halves.
    with torch.autocast(states.device.type, enabled=False):
        return functional.linear(readout.states, weight.float(), None if bias is None else bias.float())[None]
