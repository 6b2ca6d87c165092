"""Prefix caching: a left-to-right model computes the keys and values of shared demonstrations only once."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache


class Prefix(DynamicCache):
    """A key-value cache that is frozen after its first pass, and then broadcast to any number of rows."""

    def __init__(self, length: int, network: nn.Module) -> None:
        super().__init__()
        self.length, self.is_read = length, False
        # Supported versions of transformers have either name.
        self.argument = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"

    def update(self, keys: Tensor, values: Tensor, layer: int, *others: Any, **named: Any) -> tuple[Tensor, Tensor]:
        """Keys and values are [rows, heads, tokens, head size]."""
        if not self.is_read:
            return super().update(keys, values, layer, *others, **named)
        held, rows = self.layers[layer], (len(keys), -1, -1, -1)
        return torch.cat([held.keys.expand(rows), keys], 2), torch.cat([held.values.expand(rows), values], 2)

    def in_front_of(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        """Add this cache to inputs that were laid out without the prefix, and shift their mask and positions."""
        ids, mask, length = inputs["input_ids"], inputs["attention_mask"], self.length
        positions = inputs.get("position_ids", torch.arange(ids.shape[1], device=ids.device)[None])
        return {
            "input_ids": ids,
            "attention_mask": functional.pad(mask, (length, 0), value=0 if mask.is_floating_point() else 1),
            "position_ids": positions + length,
            self.argument: self,
        }
