"""Left-to-right models (GPT-2, Llama): the blank is only the place where the answer is scored."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from flagprompt.cloze import Batch, InputForm, Record, TokenizerAdapter
from flagprompt.cloze.records import padded
from flagprompt.cloze.tokenization.vocabularies import Vocabulary
from flagprompt.models.families.family import Family
from flagprompt.models.families.layout import Layout, Rows, Shape, text_inputs
from flagprompt.models.families.packing import PACKED_TOKENS, PackedRow, pack, packed_shape, visibility
from flagprompt.models.families.plans import TensorPlan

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

    def _room(self, record: Record) -> int:
        """Packing needs a model that takes any mask and any positions. Others get a row for each answer."""
        window = getattr(self.config, "sliding_window", None)
        longest = len(record.before) + max(map(len, record.answers)) + len(record.after)
        can_pack = self.config.model_type in self.plain_output_types and (window is None or longest <= window)
        return max(PACKED_TOKENS, len(record.before)) if can_pack else 0

    @property
    def can_share_prefix(self) -> bool:
        return self.config.model_type in self.plain_output_types and not getattr(self.config, "sliding_window", None)

    def shape(self, record: Record) -> Shape:
        return packed_shape(len(record.before), _fed_lengths(record), self._room(record))

    def lay_out(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout:
        layout = Layout(batch.pvp.score == "mean")
        rows: list[PackedRow] = []
        can_pack = all(self._room(record) for record in batch.records)
        for example, record in enumerate(batch.records):
            blank = len(record.before) - 1
            layout.blanks.append((len(rows), blank))
            for group in pack(_fed_lengths(record), self._room(record) if can_pack else 0):
                row = PackedRow(list(record.before))
                for index in group:
                    tokens = [*record.answers[index], *record.after]
                    slots = [(len(rows), column) for column in (blank, *row.add(tokens[:-1]))]
                    layout.read(example, index, tokens, slots, len(record.answers[index]))
                rows.append(row)
        layout.inputs = text_inputs([row.ids for row in rows], tokenizer.get_command("PAD").id)
        if any(row.is_packed for row in rows):
            positions = padded([row.positions for row in rows], 0)
            layout.inputs |= {"attention_mask": visibility(rows), "position_ids": positions}
        return layout

    def graph_inputs(
        self, rows: Rows, example: Layout, tokenizer: TokenizerAdapter
    ) -> tuple[dict[str, Tensor], Tensor]:
        return {"input_ids": rows.ids, "attention_mask": rows.mask}, rows.blanks - 1


def _fed_lengths(record: Record) -> list[int]:
    """The last token of an answer and the text after it is predicted, but never fed."""
    return [len(answer) + len(record.after) - 1 for answer in record.answers]
