"""The blank-infilling GLM (Du et al., 2022), with the published checkpoints' parameter names."""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput


class GLMConfig(PreTrainedConfig):
    # transformers takes this name for GLM-4, so the class is never registered with it.
    model_type = "glm"

    def __init__(self, **settings: Any) -> None:
        dropouts = dict.fromkeys(("embedding_dropout_prob", "attention_dropout_prob", "output_dropout_prob"), 0.1)
        super().__init__(**{**dropouts, **settings, "tie_word_embeddings": True})


class GLMAttention(nn.Module):
    def __init__(self, config: GLMConfig) -> None:
        super().__init__()
        self.head_size = config.hidden_size // config.num_attention_heads
        self.dropout = config.attention_dropout_prob
        self.query_key_value = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        # Each [rows, heads, slots, head size].
        query, key, value = self.query_key_value(states).unflatten(-1, (3, -1, self.head_size)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, self.dropout if self.training else 0)
        return self.dense(mixed.transpose(1, 2).flatten(2))


class GLMFeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense_h_to_4h = nn.Linear(width, 4 * width)
        self.dense_4h_to_h = nn.Linear(4 * width, width)

    def forward(self, states: Tensor) -> Tensor:
        return self.dense_4h_to_h(functional.gelu(self.dense_h_to_4h(states)))


class GLMLayer(nn.Module):
    def __init__(self, config: GLMConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(config.hidden_size)
        self.attention = GLMAttention(config)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size)
        self.mlp = GLMFeedForward(config.hidden_size)
        self.dropout = nn.Dropout(config.output_dropout_prob)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        states = states + self.dropout(self.attention(self.input_layernorm(states), mask))
        return states + self.dropout(self.mlp(self.post_attention_layernorm(states)))


class GLMStack(nn.Module):
    def __init__(self, config: GLMConfig) -> None:
        super().__init__()
        self.position_embeddings = nn.Embedding(config.max_sequence_length + 1, config.hidden_size)
        self.block_position_embeddings = nn.Embedding(config.max_sequence_length + 1, config.hidden_size)
        self.dropout = nn.Dropout(config.embedding_dropout_prob)
        self.layers = nn.ModuleList(GLMLayer(config) for _ in range(config.num_layers))
        self.final_layernorm = nn.LayerNorm(config.hidden_size)

    def forward(self, words: Tensor, positions: Tensor, block_positions: Tensor, mask: Tensor) -> Tensor:
        states = self.dropout(
            words + self.position_embeddings(positions) + self.block_position_embeddings(block_positions)
        )
        for layer in self.layers:
            states = layer(states, mask)
        return self.final_layernorm(states)


class GLMForBlankInfilling(PreTrainedModel):
    config_class = GLMConfig
    base_model_prefix = "glm"
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "word_embeddings.weight"}
    _input_embed_layer = "word_embeddings"

    def __init__(self, config: GLMConfig) -> None:
        super().__init__(config)
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.transformer = GLMStack(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self, input_ids: Tensor, position_ids: Tensor, block_position_ids: Tensor, attention_mask: Tensor
    ) -> Any:
        """Ids are [rows, slots]. `attention_mask` is [rows, 1, slots, slots], and is added to attention's scores."""
        states = self.transformer(self.word_embeddings(input_ids), position_ids, block_position_ids, attention_mask)
        return MaskedLMOutput(logits=self.lm_head(states))
