"""Makes a network's output layer compute only the slots and the vocabulary rows that are asked for.

The layer keeps its place, its class and its hooks, and outside `reading` it behaves as it always did.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass
class Readout:
    slots: Tensor  # [slots, 2]: rows and columns
    tokens: Tensor | None  # [tokens]; None for the whole vocabulary
    states: Tensor | None = None  # [slots, width]; set if the layer ran


# A context variable, so that threads can share a model.
_current: ContextVar[Readout | None] = ContextVar("readout", default=None)


def install(layer: nn.Module | None) -> None:
    if type(layer) is nn.Linear:
        layer.forward = partial(_project, layer)  # type: ignore[method-assign]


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
    readout.states = states[readout.slots[:, 0], readout.slots[:, 1]].float()
    rows = slice(None) if readout.tokens is None else readout.tokens
    bias = None if layer.bias is None else layer.bias[rows].float()
    # Always in fp32: GPT-2's logits lie near -100, where bf16 counts in halves.
    with torch.autocast(states.device.type, enabled=False):
        return functional.linear(readout.states, layer.weight[rows].float(), bias)[None]
