"""Trains a network's body, which is all but its head, on packed rows whose passes are replayed as CUDA graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from flagprompt.models.fastpaths.cuda_graphs import CudaGraphs, Inputs
from flagprompt.models.fastpaths.packed_rows import PackedRows
from flagprompt.models.fastpaths.readout import BERT_TYPES

# These honour a 4D mask and position ids, and never wait for the device in mid-pass.
_CAUSAL_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
# Tokens times the width. A larger pass keeps the GPU busy by itself, and its recording would hold much memory.
_MOST_STATES = 2**23


class ReplayedBody:
    """Stands in for the body's `forward` in one micro-batch at a time."""

    def __init__(self, network: Any) -> None:
        self._body, self._config = network.base_model, network.config
        self._graphs = CudaGraphs(self._body, self._run) if network.device.type == "cuda" else self._run
        self._calls = 0

    @staticmethod
    def suits(network: Any) -> bool:
        config = network.config
        # Some rotary embeddings read the longest position back from the device, to choose their frequencies.
        rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
        is_known = config.model_type in (*BERT_TYPES, *_CAUSAL_TYPES) and rope_type not in ("dynamic", "longrope")
        return is_known and any(parameter.requires_grad for parameter in network.base_model.parameters())

    @contextmanager
    def patched(self) -> Iterator[None]:
        """The backward pass of the calls in this block must come before the next such block."""
        self._calls, self._body.forward = 0, self._forward
        try:
            yield
        finally:
            del self._body.forward

    def _forward(self, input_ids: Tensor, attention_mask: Tensor, **others: Any) -> Any:
        rows, columns = input_ids.shape
        is_visible = self._visibility(attention_mask).expand(rows, columns, columns)
        lengths = is_visible.diagonal(dim1=1, dim2=2).sum(1).tolist()
        is_large = sum(lengths) * self._config.hidden_size > _MOST_STATES
        is_windowed = columns > (getattr(self._config, "sliding_window", None) or columns)
        if is_large or is_windowed or others.get("output_hidden_states") or not torch.is_grad_enabled():
            return type(self._body).forward(self._body, input_ids, attention_mask=attention_mask, **others)

        packed = PackedRows.plan(lengths, columns, input_ids.device)
        given = {name: others.get(name) for name in ("token_type_ids", "position_ids")} | {"input_ids": input_ids}
        inputs = {name: packed.pack(tensor) for name, tensor in given.items() if tensor is not None}
        # RoBERTa numbers positions from its padding id plus one.
        first_position = getattr(getattr(self._body, "embeddings", None), "padding_idx", -1) + 1
        inputs.setdefault("position_ids", packed.columns + first_position)
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else torch.float32
        inputs["attention_mask"] = torch.where(packed.visibility(is_visible), 0, -torch.inf)[:, None].to(dtype)
        # A second replay would overwrite what the first one's backward pass needs.
        self._calls += 1
        states = packed.unpack((self._graphs if self._calls == 1 else self._run)(inputs))
        pooler = getattr(self._body, "pooler", None)
        return BaseModelOutputWithPoolingAndCrossAttentions(states, pooler and pooler(states))

    def _visibility(self, mask: Tensor) -> Tensor:
        """[rows, 1 or queries, keys], from a 2D mask of ones or a 4D mask that is added to attention's scores."""
        if mask.dim() == 4:
            return mask[:, 0] == 0
        is_real = mask[:, None] > 0
        return is_real if self._config.model_type in BERT_TYPES else is_real.expand(-1, mask.shape[1], -1).tril()

    def _run(self, inputs: Inputs) -> Tensor:
        return type(self._body).forward(self._body, **inputs).last_hidden_state
