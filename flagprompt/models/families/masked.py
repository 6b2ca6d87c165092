"""Masked models (BERT, RoBERTa, ALBERT, DistilBERT, XLM-R, ModernBERT): an answer of n tokens stands as n masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from flagprompt.cloze import Batch, InputForm, Record, TokenizerAdapter
from flagprompt.cloze.tokenization.vocabularies import Vocabulary
from flagprompt.errors import FlagpromptError
from flagprompt.models.families.family import Family, Pass, TensorPlan
from flagprompt.models.families.layout import Layout, Rows, Shape, Slot, text_inputs
from flagprompt.models.families.stepwise import score_freely, score_stepwise
from flagprompt.models.fastpaths.readout import BERT_TYPES

_COUNTS = ("num_attention_heads", "intermediate_size")
_BERT_PLAN = TensorPlan(
    columns=(r"attention\.self\.(query|key|value)", r"intermediate\.dense"), rows=(r"output\.dense",), counts=_COUNTS
)
_PLANS = {
    **dict.fromkeys(BERT_TYPES, _BERT_PLAN),
    "albert": TensorPlan(columns=("query|key|value", "ffn"), rows=(r"attention\.dense", "ffn_output"), counts=_COUNTS),
    "distilbert": TensorPlan(columns=("[qkv]_lin", "lin1"), rows=("out_lin", "lin2"), counts=("n_heads", "hidden_dim")),
    "modernbert": TensorPlan(columns=(), fused={"Wqkv": 3, "Wi": 2}, rows=("Wo",), counts=_COUNTS),
}


class Masked(Family):
    name = "masked"
    auto_class = "AutoModelForMaskedLM"
    plans = _PLANS
    plain_output_types = frozenset(_PLANS)

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)

    def form(self, vocabulary: Vocabulary, instruction: bool) -> InputForm:
        if instruction:
            raise FlagpromptError("a masked model can't follow instructions; use the input form cloze")
        return InputForm(feeds=("MASK", "CLS", "SEP"), has_segments=True, limit=self.limit)

    def logits(self, network: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        if self.config.model_type in BERT_TYPES:
            # Given a 2D mask, transformers checks it for padding, which waits for the GPU. A 4D mask is used as it is.
            added = torch.where(inputs["attention_mask"] > 0, 0, -torch.inf)
            inputs = inputs | {"attention_mask": added[:, None, None]}
        return super().logits(network, inputs)

    def shape(self, record: Record) -> Shape:
        lengths = {record.masks or len(answer) for answer in record.answers}
        return Shape(len(lengths), len(record.before) + max(lengths) + len(record.after))

    def lay_out(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout:
        layout = Layout(batch.pvp.score == "mean")
        mask = tokenizer.get_command("MASK").id
        rows: list[list[int]] = []
        for example, record in enumerate(batch.records):
            start = len(record.before)
            layout.blanks.append((len(rows), start))
            row_of_length: dict[int, int] = {}
            for index, answer in enumerate(record.answers):
                if (length := record.masks or len(answer)) not in row_of_length:
                    row_of_length[length] = len(rows)
                    rows.append(record.before + [mask] * length + record.after)
                slots = [(row_of_length[length], start + offset) for offset in range(len(answer))]
                layout.add_terms(example, index, answer, slots, len(answer))
        layout.inputs = encoder_inputs(rows, tokenizer, self.config)
        return layout

    def graph_inputs(
        self, rows: Rows, example: Layout, tokenizer: TokenizerAdapter
    ) -> tuple[dict[str, Tensor], Tensor]:
        inputs = {"input_ids": rows.ids, "attention_mask": rows.mask}
        return with_token_types(inputs, tokenizer, self.config), rows.blanks

    def rescore(self, batch: Batch, tokenizer: TokenizerAdapter, run: Pass) -> Tensor | None:
        def read(rows: Sequence[Sequence[int]], slots: list[Slot]) -> Tensor:
            return run(Layout(False, encoder_inputs(rows, tokenizer, self.config)), slots).log_softmax(-1)

        if batch.pvp.decoding == "parallel":
            return None
        return (score_freely if batch.is_free else score_stepwise)(batch, tokenizer, read)


def encoder_inputs(rows: Sequence[Sequence[int]], tokenizer: TokenizerAdapter, config: Any) -> dict[str, Tensor]:
    """Padded ids, an attention mask and any token types, each [rows, longest]."""
    return with_token_types(text_inputs(rows, tokenizer.get_command("PAD").id), tokenizer, config)


def with_token_types(inputs: dict[str, Tensor], tokenizer: TokenizerAdapter, config: Any) -> dict[str, Tensor]:
    """Add BERT's segment ids to the inputs, if the model uses them."""
    if tokenizer.vocabulary.has_token_types and getattr(config, "type_vocab_size", 0) > 1:
        # No text encodes to SEP, so the first one ends the first segment.
        is_separator = (inputs["input_ids"] == tokenizer.get_command("SEP").id).long()
        inputs["token_type_ids"] = (is_separator.cumsum(1) > is_separator).long() * inputs["attention_mask"]
    return inputs
