"""Left-to-right (causal) models, such as GPT-2 and Llama. There is no mask: each answer continues the text."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from flagprompt.cloze import Batch, InputForm, Record, TokenizerAdapter
from flagprompt.cloze.tokenization.vocabularies import Vocabulary
from flagprompt.models.families.family import Family, TensorPlan
from flagprompt.models.families.layout import Layout, Rows, Shape, text_inputs
from flagprompt.models.families.packing import PACKED_TOKENS, Packer, packed_shape

_LLAMA_PLAN = TensorPlan(
    columns=("[qkv]_proj", "(gate|up)_proj"),
    rows=("o_proj", "down_proj"),
    counts=("num_attention_heads", "num_key_value_heads", "intermediate_size"),
)
_PLANS = {
    **dict.fromkeys(("llama", "mistral", "qwen2"), _LLAMA_PLAN),
    "qwen3": replace(_LLAMA_PLAN, shared=("[qk]_norm",)),
    "gpt2": TensorPlan(
        columns=("c_fc",),
        fused={"c_attn": 3},
        rows=("c_proj",),
        counts=("n_head", "n_inner"),
        sizes=("split_size", "num_heads"),
    ),
}


class Causal(Family):
    name = "causal"
    auto_class = "AutoModelForCausalLM"
    plans = _PLANS
    plain_output_types = frozenset({*_PLANS, "gpt_neox"})

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    def is_instruction_tuned(self, name: str, vocabulary: Vocabulary) -> bool:
        return vocabulary.has_chat_template

    def form(self, vocabulary: Vocabulary, instruction: bool) -> InputForm:
        return InputForm(left_to_right=True, instruction=instruction, limit=self.limit)

    def _capacity(self, record: Record) -> int:
        """How many answer tokens a row may hold. It is 0 unless the model honours a custom mask and position ids."""
        window = getattr(self.config, "sliding_window", None)
        longest = len(record.before) + max(map(len, record.answers)) + len(record.after)
        can_pack = self.config.model_type in self.plain_output_types and (window is None or longest <= window)
        return max(PACKED_TOKENS, len(record.before)) if can_pack else 0

    @property
    def can_share_prefix(self) -> bool:
        has_window = getattr(self.config, "sliding_window", None)
        return self.fast_paths and self.config.model_type in self.plain_output_types and not has_window

    def shape(self, record: Record) -> Shape:
        return packed_shape(len(record.before), _fed_lengths(record), self._capacity(record))

    def lay_out(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout:
        layout = Layout(batch.pvp.score == "mean")
        packer, capacities = Packer(layout), [self._capacity(record) for record in batch.records]
        can_pack = all(capacities)  # the whole batch has one kind of attention mask
        for record, capacity in zip(batch.records, capacities, strict=True):
            packer.add(record.before, record.answers, capacity if can_pack else 0, after=record.after)
        layout.inputs = text_inputs([row.ids for row in packer.rows], tokenizer.get_command("PAD").id)
        if packer.is_packed:
            layout.inputs |= {"attention_mask": packer.attention_mask(), "position_ids": packer.position_ids()}
        return layout

    def graph_inputs(
        self, rows: Rows, example: Layout, tokenizer: TokenizerAdapter
    ) -> tuple[dict[str, Tensor], Tensor]:
        return {"input_ids": rows.ids, "attention_mask": rows.mask}, rows.blanks - 1


def _fed_lengths(record: Record) -> list[int]:
    """The last token of an answer and the text after it is predicted, but never fed."""
    return [len(answer) + len(record.after) - 1 for answer in record.answers]
