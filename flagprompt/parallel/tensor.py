"""Megatron-style tensor parallelism, applied with hooks so that a network's modules keep their classes and names.

A column-parallel layer computes a slice of its outputs on each rank. The row-parallel layer after it multiplies that
slice, and an all-reduce adds up the ranks' results. A family's `TensorPlan` says which layers are which. The word
embeddings and the output layer are split by token.
"""

import math
import re
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, distributed as dist, nn
from torch.nn import functional

from flagprompt.errors import FlagpromptError
from flagprompt.models.families.family import Family, TensorPlan
from flagprompt.models.fastpaths import readout
from flagprompt.parallel.ranks import Group


@dataclass(frozen=True)
class Split:
    """How a tensor is sharded: along `dim`, and apart for each matrix that is fused in it, such as Q, K and V.

    Every rank's slice has one size. Where a matrix doesn't divide, as a vocabulary may not, the last are padded.
    """

    dim: int
    sizes: tuple[int, ...]  # of the whole matrices, along `dim`
    group: Group

    @property
    def shares(self) -> list[int]:
        """The size of a rank's slice of each matrix."""
        return [math.ceil(size / self.group.size) for size in self.sizes]

    def shard(self, whole: Tensor) -> Tensor:
        """A copy of this rank's slice."""
        pieces = []
        for matrix, share in zip(whole.movedim(self.dim, 0).split(self.sizes), self.shares, strict=True):
            own = matrix[self.group.rank * share :][:share]
            pieces += [own, own.new_zeros(share - len(own), *own.shape[1:])]
        return torch.cat([piece.movedim(0, self.dim) for piece in pieces], self.dim)

    def join(self, shard: Tensor) -> Tensor:
        """The whole tensor, all-gathered from the ranks' slices."""
        shards = [shard.new_empty(shard.shape) for _ in range(self.group.size)]
        if self.group.handle is not None:
            dist.all_gather(shards, shard.contiguous(), self.group.handle)
        by_matrix = zip(*(each.split(self.shares, self.dim) for each in shards), strict=True)
        pieces = [
            piece.narrow(self.dim, 0, max(0, min(share, size - rank * share)))
            for slices, size, share in zip(by_matrix, self.sizes, self.shares, strict=True)
            for rank, piece in enumerate(slices)
        ]
        return torch.cat(pieces, self.dim)


def split_network(network: Any, family: Family, group: Group) -> dict[nn.Parameter, Split]:
    """Make the layers work on shards, and say how to cut each parameter. The caller cuts them, one at a time."""
    layers = _split_layers(family.text_layers(network), family.tensor_plan(group.size), family.text_config, group)
    return layers | _split_vocabulary(network, group)


def _split_layers(network: nn.Module, plan: TensorPlan, config: Any, group: Group) -> dict[nn.Parameter, Split]:
    splits: dict[nn.Parameter, Split] = {}
    parents = set()
    for pattern, fused in {**dict.fromkeys(plan.columns, 1), **plan.fused}.items():
        ratio = [1] * fused if isinstance(fused, int) else [getattr(config, key) for key in fused]
        for name, whole in _matching(network, pattern):
            for layer in _cut_parts(whole, "lora_B"):
                # GPT-2's Conv1D and T5's table of position biases keep their outputs along the second dimension.
                dim = 0 if isinstance(layer, nn.Linear) else 1
                sizes = tuple(layer.weight.shape[dim] * part // sum(ratio) for part in ratio)
                splits[layer.weight] = Split(dim, sizes, group)
                if getattr(layer, "bias", None) is not None:
                    splits[layer.bias] = Split(0, sizes, group)
                if not isinstance(layer, nn.Embedding):
                    layer.register_forward_pre_hook(lambda _, inputs: (_SumGradients.apply(inputs[0], group),))
                _shrink(layer, "nf", group.size)
            parents.add(network.get_submodule(name.rpartition(".")[0]))
    for parent, attribute in product(parents, plan.sizes):
        _shrink(parent, attribute, group.size)
    for pattern in plan.rows:
        for layer in (part for _, whole in _matching(network, pattern) for part in _cut_parts(whole, "lora_A")):
            dim = 1 if isinstance(layer, nn.Linear) else 0
            splits[layer.weight] = Split(dim, (layer.weight.shape[dim],), group)
            layer.forward = partial(_row_forward, layer, group)
    for pattern in plan.shared:
        for _, layer in _matching(network, pattern):
            if layer.weight.requires_grad:
                layer.weight.register_hook(partial(_summed, group=group))
    return splits


def _split_vocabulary(network: Any, group: Group) -> dict[nn.Parameter, Split]:
    """Give each rank a range of the tokens: their rows of the word embeddings, and of the output layer if any."""
    words, output = network.get_input_embeddings().weight, network.get_output_embeddings()
    split = Split(0, (len(words),), group)
    for table in network.modules():
        if isinstance(table, nn.Embedding) and table.weight is words:
            table.forward = partial(_embed, table.forward, split)  # type: ignore[method-assign]
            if table.padding_idx is not None:
                owner, row = divmod(table.padding_idx, split.shares[0])
                table.padding_idx = row if owner == group.rank else None
    if output is None:
        return {words: split}
    output.forward = partial(_project, output, split)
    return dict.fromkeys([words, *output.parameters()], split)


def _own_rows(ids: Tensor, split: Split) -> tuple[Tensor, Tensor]:
    """Each token's row in this rank's slice, and whether it has one. A token that doesn't gets row 0."""
    [share] = split.shares
    is_own = ids // share == split.group.rank
    return ids % share * is_own, is_own


def _embed(look_up: Callable[[Tensor], Tensor], split: Split, ids: Tensor) -> Tensor:
    """Each word comes from the rank that has it. Soft tokens have negative ids, and every rank has them all."""
    (rows, is_own), is_soft = _own_rows(ids, split), ids < 0
    found = look_up(torch.where(is_soft, ids, rows))
    return torch.where(is_soft[..., None], found, _SumOutputs.apply(found * is_own[..., None], split.group))


def _project(layer: nn.Linear, split: Split, states: Tensor) -> Tensor:
    """The same logits on every rank as a whole output layer's. Only those that a readout asks for are sent."""
    tokens = None
    if (request := readout.current()) is not None:
        states = request.gather(states).float()
        request.states, tokens = states[0], request.tokens
    states = _SumGradients.apply(states, split.group)
    if tokens is None:
        return _Join.apply(readout.token_logits(layer, states, None), replace(split, dim=-1))
    rows, is_own = _own_rows(tokens, split)
    return _SumOutputs.apply(readout.token_logits(layer, states, rows) * is_own, split.group)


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


def _shrink(module: Any, attribute: str, parts: int) -> None:
    """Divide an attribute, if the module has it. `config.` names one of its config's, which others then don't share."""
    if attribute.startswith("config.") and hasattr(module, "config"):
        module.config = copy(module.config)
        module, attribute = module.config, attribute.removeprefix("config.")
    if hasattr(module, attribute):
        setattr(module, attribute, getattr(module, attribute) // parts)


def _row_forward(layer: Any, group: Group, inputs: Tensor) -> Tensor:
    partial_sum = functional.linear(inputs, layer.weight) if isinstance(layer, nn.Linear) else inputs @ layer.weight
    outputs = _SumOutputs.apply(partial_sum, group)
    return outputs if layer.bias is None else outputs + layer.bias.to(outputs.dtype)


def _summed(tensor: Tensor, group: Group) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    if group.handle is not None:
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


class _Join(torch.autograd.Function):
    """An all-gather. Every rank goes on to compute the same loss, so each keeps its own slice of the gradient."""

    @staticmethod
    def forward(context: Any, shard: Tensor, split: Split) -> Tensor:
        context.split = split
        return split.join(shard)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.split.shard(gradient), None
