"""Left-to-right (causal) models, such as GPT-2 and Llama. There is no mask: each answer continues the text."""

from dataclasses import replace
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from flagprompt.cloze import Batch, InputForm, Record, TokenizerAdapter
from flagprompt.cloze.tokenization.vocabularies import Vocabulary
from flagprompt.models.families.family import Family, TensorPlan
from flagprompt.models.families.layout import Layout, Rows, Shape, text_inputs
from flagprompt.models.families.long_rows import longest_short_row, rotate_rows_apart, within_window
from flagprompt.models.families.packing import PACKED_TOKENS, Packer, packed_shape

_LLAMA_PLAN = TensorPlan(
    columns=("[qkv]_proj", "(gate|up)_proj"),
    rows=("o_proj", "down_proj"),
    counts=("num_attention_heads", "num_key_value_heads", "intermediate_size"),
)
_PLANS = {
    **dict.fromkeys(("llama", "mistral", "ministral", "ministral3", "qwen2", "gemma2"), _LLAMA_PLAN),
    **dict.fromkeys(("qwen3", "gemma3_text"), replace(_LLAMA_PLAN, shared=("[qk]_norm",))),
    "phi3": replace(
        _LLAMA_PLAN,
        columns=(),
        fused={"qkv_proj": ("num_attention_heads", "num_key_value_heads", "num_key_value_heads"), "gate_up_proj": 2},
        sizes=("config.num_attention_heads", "num_key_value_heads"),
    ),
    "gpt2": TensorPlan(
        columns=("c_fc",),
        fused={"c_attn": 3},
        rows=("c_proj",),
        counts=("n_head", "n_inner"),
        sizes=("split_size", "num_heads"),
    ),
}
# These hold one of the language models above, beside a vision tower that no text passes through.
_MULTIMODAL = ("gemma3", "mistral3")


class Causal(Family):
    name = "causal"
    auto_class = "AutoModelForCausalLM"
    plans = _PLANS
    plain_output_types = frozenset({*_PLANS, *_MULTIMODAL, "gpt_neox"})

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.model_type in _MULTIMODAL

    @property
    def network_class(self) -> Any:
        is_multimodal = self.config.model_type in _MULTIMODAL
        return transformers.AutoModelForImageTextToText if is_multimodal else super().network_class

    @property
    def has_classifier(self) -> bool:
        return self.config.model_type != "mistral3"

    @property
    def text_config(self) -> Any:
        return self.config.text_config if self.config.model_type in _MULTIMODAL else self.config

    def text_layers(self, network: Any) -> nn.Module:
        return network.base_model.language_model if self.config.model_type in _MULTIMODAL else network

    def prepare(self, network: Any) -> None:
        if self.config.model_type in _MULTIMODAL:
            network.base_model.vision_tower.requires_grad_(False)
            network.base_model.multi_modal_projector.requires_grad_(False)
        if self.config.model_type == "gemma2" and self.config.attn_logit_softcapping:
            network.set_attn_implementation("eager")  # torch's fused attention would leave the cap out
        if self.config.model_type == "phi3" and (longest_short := longest_short_row(self.config)):
            rotate_rows_apart(network.base_model, longest_short)

    def is_instruction_tuned(self, name: str, vocabulary: Vocabulary) -> bool:
        return vocabulary.has_chat_template

    def form(self, vocabulary: Vocabulary, instruction: bool) -> InputForm:
        return InputForm(left_to_right=True, instruction=instruction, limit=self.limit)

    def _capacity(self, record: Record) -> int:
        """How many answer tokens a row may hold. It is 0 unless the model honours a custom mask and position ids."""
        can_pack = self.text_config.model_type in self.plain_output_types
        return max(PACKED_TOKENS, len(record.before)) if can_pack else 0

    @property
    def can_share_prefix(self) -> bool:
        return self.fast_paths and self.text_config.model_type in self.plain_output_types

    def can_follow_prefix(self, record: Record) -> bool:
        longest_short = longest_short_row(self.text_config)
        return longest_short is None or len(record.before) + max(_fed_lengths(record)) <= longest_short

    def shape(self, record: Record) -> Shape:
        return packed_shape(len(record.before), _fed_lengths(record), self._capacity(record))

    def lay_out(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout:
        layout = Layout(batch.pvp.score == "mean")
        packer = Packer(layout)
        for record in batch.records:
            packer.add(record.before, record.answers, self._capacity(record), after=record.after)
        layout.inputs = text_inputs([row.ids for row in packer.rows], tokenizer.get_command("PAD").id)
        if packer.is_packed:
            layout.inputs |= {"attention_mask": packer.attention_mask(), "position_ids": packer.position_ids()}
        return layout

    def logits(self, network: nn.Module, inputs: dict[str, Any]) -> Tensor:
        if (mask := inputs["attention_mask"]).dim() == 4 and "position_ids" in inputs:
            inputs = inputs | {"attention_mask": within_window(mask, inputs["position_ids"], self.text_config)}
        return super().logits(network, inputs)

    def graph_inputs(
        self, rows: Rows, example: Layout, tokenizer: TokenizerAdapter
    ) -> tuple[dict[str, Tensor], Tensor]:
        return {"input_ids": rows.ids, "attention_mask": rows.mask}, rows.blanks - 1


def _fed_lengths(record: Record) -> list[int]:
    """The last token of an answer and the text after it is predicted, but never fed."""
    return [len(answer) + len(record.after) - 1 for answer in record.answers]
