"""T5's decoder for a beam search in which every hypothesis is scored behind each of many inputs.

transformers' cache would copy an input's keys and values once for each hypothesis. Here the hypotheses are the queries
of one row for each input. They share its keys and values, and those of their own common prefixes (tree attention).
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

_MOST_LOGIT_ROWS = 512  # at once, since each is as wide as the vocabulary


class TreeDecoder:
    """Encodes each input once, and then feeds each token of the tree of hypotheses once. Use it without gradients."""

    def __init__(self, network: Any, inputs: Sequence[list[int]]) -> None:
        self._network, self._device = network, network.device
        self._layers = [block.layer for block in network.decoder.block]
        encoded = [network.encoder(torch.tensor([ids], device=self._device)).last_hidden_state[0] for ids in inputs]
        states = pad_sequence(encoded, batch_first=True)  # [inputs, longest, width]
        self._padding = pad_sequence([each.new_zeros(len(each)) for each in encoded], True, -torch.inf)[:, None, None]
        # For each layer: keys and values, [2, inputs, heads, tokens, head size].
        self._inputs = [_keys_and_values(cross.EncDecAttention, states) for _, cross, _ in self._layers]
        self._tree = [each[:, :, :, :0] for each in self._inputs]
        self._positions = torch.zeros(0, dtype=torch.long, device=self._device)  # [tree]
        self._is_own = torch.zeros(1, 0, dtype=torch.bool, device=self._device)  # [hypotheses, tree]
        self._length = 0

    def step(self, parents: list[int], tokens: list[int]) -> Tensor:
        """Extend the last step's hypotheses at the indices `parents` by `tokens`. The first step's parent is 0.

        Returns each new hypothesis's log-probabilities of the next token, summed over the inputs: [tokens, vocabulary].
        """
        is_own = self._is_own[parents]
        is_needed = is_own.any(0)  # a branch that has left the beam leaves the cache too
        self._is_own = torch.cat([is_own[:, is_needed], torch.eye(len(tokens), device=self._device).bool()], 1)
        self._positions = functional.pad(self._positions[is_needed], (0, len(tokens)), value=self._length)
        self._length += 1
        by_position = self._layers[0][0].SelfAttention.compute_bias(self._length, self._length)[:, :, -1:]
        bias = torch.where(self._is_own, by_position[..., self._positions], -torch.inf)  # [1, heads, hypotheses, tree]

        network = self._network
        words = network.decoder.embed_tokens(torch.tensor(tokens, device=self._device))
        states = words.expand(len(self._padding), -1, -1)  # [inputs, hypotheses, width]
        for index, (own, cross, feed_forward) in enumerate(self._layers):
            normed = own.layer_norm(states)
            kept = self._tree[index][:, :, :, is_needed]
            self._tree[index] = torch.cat([kept, _keys_and_values(own.SelfAttention, normed)], 3)
            states = states + _attend(own.SelfAttention, normed, self._tree[index], bias)
            normed = cross.layer_norm(states)
            states = feed_forward(states + _attend(cross.EncDecAttention, normed, self._inputs[index], self._padding))
        states = network.decoder.final_layer_norm(states)
        if network.config.scale_decoder_outputs:
            states = states * network.config.d_model**-0.5
        parts = states.split(max(1, _MOST_LOGIT_ROWS // len(tokens)))
        return torch.stack([network.lm_head(part).log_softmax(-1).sum(0) for part in parts]).sum(0)


def _by_head(attention: Any, states: Tensor) -> Tensor:
    """[inputs, tokens, heads * head size] to [inputs, heads, tokens, head size]."""
    return states.unflatten(-1, (-1, attention.key_value_proj_dim)).transpose(1, 2)


def _keys_and_values(attention: Any, states: Tensor) -> Tensor:
    return torch.stack([_by_head(attention, layer(states)) for layer in (attention.k, attention.v)])


def _attend(attention: Any, states: Tensor, keys_and_values: Tensor, bias: Tensor) -> Tensor:
    queries, (keys, values) = _by_head(attention, attention.q(states)), keys_and_values
    mixed = functional.scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)  # T5 doesn't scale
    return attention.o(mixed.transpose(1, 2).flatten(2))
