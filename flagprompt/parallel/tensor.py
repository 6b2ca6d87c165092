"""Megatron-style tensor parallelism, applied with hooks so that a network's modules keep their classes and names.

A column-parallel layer computes a slice of its outputs on each rank. The row-parallel layer after it multiplies that
slice, and an all-reduce adds up the ranks' results. A family's `TensorPlan` says which layers are which.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed as dist, nn
from torch.nn import functional

from flagprompt.errors import FlagpromptError
from flagprompt.models.families.family import TensorPlan
from flagprompt.parallel.ranks import Group


@dataclass(frozen=True)
class Split:
    """How a tensor is sharded: along `dim`, and apart for each of the `fused` matrices in it, such as Q, K and V."""

    dim: int
    fused: int
    group: Group

    def shard(self, whole: Tensor) -> Tensor:
        """A copy of this rank's slice."""
        parts = whole.unflatten(self.dim, (self.fused, self.group.size, -1)).select(self.dim + 1, self.group.rank)
        return parts.clone(memory_format=torch.contiguous_format).flatten(self.dim, self.dim + 1)

    def join(self, shard: Tensor) -> Tensor:
        """The whole tensor, all-gathered from the ranks' slices."""
        shards = [torch.empty_like(shard) for _ in range(self.group.size)]
        dist.all_gather(shards, shard.contiguous(), self.group.handle)
        parts = torch.stack([each.unflatten(self.dim, (self.fused, -1)) for each in shards], self.dim + 1)
        return parts.flatten(self.dim, self.dim + 2)


def split_layers(network: nn.Module, plan: TensorPlan, group: Group) -> dict[nn.Parameter, Split]:
    """Make the layers work on shards, and say how to cut each parameter. The caller cuts them, one at a time."""
    splits: dict[nn.Parameter, Split] = {}
    parents = set()
    for pattern, fused in {**dict.fromkeys(plan.columns, 1), **plan.fused}.items():
        for name, whole in _matching(network, pattern):
            for layer in _cut_parts(whole, "lora_B"):
                # GPT-2's Conv1D and T5's table of position biases keep their outputs along the second dimension.
                splits[layer.weight] = Split(0 if isinstance(layer, nn.Linear) else 1, fused, group)
                if getattr(layer, "bias", None) is not None:
                    splits[layer.bias] = Split(0, fused, group)
                if not isinstance(layer, nn.Embedding):
                    layer.register_forward_pre_hook(lambda _, inputs: (_SumGradients.apply(inputs[0], group),))
                _shrink(layer, ("nf",), group.size)
            parents.add(network.get_submodule(name.rpartition(".")[0]))
    for parent in parents:
        _shrink(parent, plan.sizes, group.size)
    for pattern in plan.rows:
        for layer in (part for _, whole in _matching(network, pattern) for part in _cut_parts(whole, "lora_A")):
            splits[layer.weight] = Split(1 if isinstance(layer, nn.Linear) else 0, 1, group)
            layer.forward = partial(_row_forward, layer, group)
    for pattern in plan.shared:
        for _, layer in _matching(network, pattern):
            if layer.weight.requires_grad:
                layer.weight.register_hook(partial(_summed, group=group))
    return splits


def _matching(network: nn.Module, pattern: str) -> Iterator[tuple[str, Any]]:
    found = [(name, layer) for name, layer in network.named_modules() if re.search(rf"\.(?:{pattern})$", name)]
    if not found:
        raise FlagpromptError(
            f"the tensor-parallel plan expects layers named {pattern!r}, and {type(network).__name__} has none; "
            "use ZeRO stage 3 instead"
        )
    return iter(found)


def _cut_parts(layer: Any, lora_matrix: str) -> list[Any]:
    """The layer itself, or under LoRA, its frozen base and the LoRA matrix that has the sharded dimension."""
    return [layer.base_layer, *getattr(layer, lora_matrix).values()] if hasattr(layer, lora_matrix) else [layer]


def _shrink(module: nn.Module, attributes: tuple[str, ...], parts: int) -> None:
    for attribute in attributes:
        if hasattr(module, attribute):
            setattr(module, attribute, getattr(module, attribute) // parts)


def _row_forward(layer: Any, group: Group, inputs: Tensor) -> Tensor:
    partial_sum = functional.linear(inputs, layer.weight) if isinstance(layer, nn.Linear) else inputs @ layer.weight
    outputs = _SumOutputs.apply(partial_sum, group)
    return outputs if layer.bias is None else outputs + layer.bias.to(outputs.dtype)


def _summed(tensor: Tensor, group: Group) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group.handle)
    return total


class _SumGradients(torch.autograd.Function):
    """The identity, with an all-reduce in the backward pass. It stands before a column-parallel layer."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, group: Group) -> Tensor:
        context.group = group
        return inputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, context.group), None


class _SumOutputs(torch.autograd.Function):
    """An all-reduce, with the identity in the backward pass. It stands after a row-parallel layer."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, group: Group) -> Tensor:
        return _summed(outputs, group)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
