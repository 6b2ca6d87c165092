"""Encoder-decoder models (T5, FLAN-T5, BART): the encoder reads the cloze once, and the decoder writes each answer."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from flagprompt.cloze import Batch, InputForm, Record, TokenizerAdapter
from flagprompt.cloze.records import padded
from flagprompt.cloze.tokenization.vocabularies import TransformersVocabulary, Vocabulary
from flagprompt.models.families.family import Family, TensorPlan
from flagprompt.models.families.layout import Layout, Rows, Shape, text_inputs
from flagprompt.models.families.packing import PACKED_TOKENS, Packer, packed_shape
from flagprompt.models.fastpaths.readout import note_context
from flagprompt.models.fastpaths.t5_attention import T5_TYPES

# The position biases have a column for each head, so each rank takes those of its own heads.
_T5_PLAN = TensorPlan(
    columns=(r"\w+Attention\.[qkv]", "relative_attention_bias", "wi(_[01])?"),
    rows=(r"\w+Attention\.o", "wo"),
    counts=("num_heads", "d_ff"),
    sizes=("n_heads", "inner_dim"),
)
# These decoders start from the last token of the input, which names its language.
_STARTS_FROM_LAST = ("mbart", "plbart")


class Seq2Seq(Family):
    name = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"
    plans = dict.fromkeys(T5_TYPES, _T5_PLAN)
    plain_output_types = frozenset({"t5", "mt5", "umt5"})

    @classmethod
    def recognises(cls, config: Any) -> bool:
        # The mapping also lists speech models with no encoder for text. A T5 that was saved as an encoder is still one.
        has_encoder = config.is_encoder_decoder or config.model_type in cls.plain_output_types
        return has_encoder and config.model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

    @property
    def learning_rate(self) -> float:
        # T5's weights are far larger than BERT's, so steps of the same size barely move them.
        return 3e-4 if "t5" in self.config.model_type else super().learning_rate

    def is_instruction_tuned(self, name: str, vocabulary: Vocabulary) -> bool:
        # A config has no flag for it. FLAN-T5's is T5 1.1's (gated) with a key left over from T5 1.0.
        has_flan_config = getattr(self.config, "is_gated_act", False) and hasattr(self.config, "n_positions")
        last_name = name.rstrip("/").rpartition("/")[2]
        is_named_so = bool(re.search(r"flan|instruct|\bm?t0", last_name, re.IGNORECASE))
        return has_flan_config or is_named_so or vocabulary.has_chat_template

    def form(self, vocabulary: Vocabulary, instruction: bool) -> InputForm:
        keeps_frame = isinstance(vocabulary, TransformersVocabulary)  # a bare SentencePiece file has none
        if instruction:
            return InputForm(blank_width=0, instruction=True, limit=self.limit, keeps_frame=keeps_frame)
        return InputForm(feeds=("MASK",), blank_width=1, limit=self.limit, keeps_frame=keeps_frame)

    def shape(self, record: Record) -> Shape:
        length, fed = len(record.before) + len(record.after), {answer[:-1] for answer in record.answers}
        if self._capacity and not torch.is_grad_enabled():
            return packed_shape(length + 1, list(map(len, fed)), self._capacity)
        # Each decoder row projects the encoder's states again, at about a sixth of their cost.
        return Shape(1 + len(fed) // 6, length + max(map(len, record.answers)))

    @property
    def _capacity(self) -> int:
        """How many answer tokens a decoder row may hold. Packing needs the patch for T5's position biases."""
        return PACKED_TOKENS if self.fast_paths and self.config.model_type in T5_TYPES else 0

    def lay_out(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout:
        return self._lay_out(batch, tokenizer, 0)

    def lay_out_to_score(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout:
        return self._lay_out(batch, tokenizer, self._capacity)

    def _lay_out(self, batch: Batch, tokenizer: TokenizerAdapter, capacity: int) -> Layout:
        layout = Layout(batch.pvp.score == "mean")
        mask, pad = tokenizer.get_command("MASK"), tokenizer.get_command("PAD").id
        blank = [] if tokenizer.form.instruction else [mask.id]
        start, rewrites = self.decoder_opening(tokenizer), not self.has_fixed_decoder_rows(tokenizer)
        packer = Packer(layout)
        for record in batch.records:
            # T5 replies with the sentinel and then the answer. BART rewrites the whole text, up to the answer.
            packer.add(start + (record.before if rewrites else blank), record.answers, capacity, share_prefixes=True)
        layout.inputs = text_inputs([record.before + blank + record.after for record in batch.records], pad)
        layout.inputs["decoder_input_ids"] = padded([row.ids for row in packer.rows], pad)
        layout.inputs["examples"] = torch.tensor([row.example for row in packer.rows])  # each row's encoder input
        if packer.is_packed:
            layout.inputs["decoder_attention_mask"] = packer.attention_mask()
            layout.inputs["decoder_positions"] = packer.position_ids()
        return layout

    def graph_inputs(
        self, rows: Rows, example: Layout, tokenizer: TokenizerAdapter
    ) -> tuple[dict[str, Tensor], Tensor]:
        prefixes, count = example.inputs["decoder_input_ids"], rows.ids.shape[0]
        examples = torch.arange(count)[:, None].expand(count, len(prefixes)).flatten()
        inputs = {"input_ids": rows.ids, "attention_mask": rows.mask, "examples": examples}
        if self.has_fixed_decoder_rows(tokenizer):
            return inputs | {"decoder_input_ids": prefixes.repeat(count, 1)}, rows.blanks * 0 + example.blanks[0][1]
        return inputs | {"decoder_input_ids": torch.cat([prefixes[:, :1].expand(count, 1), rows.ids], 1)}, rows.blanks

    def has_fixed_decoder_rows(self, tokenizer: TokenizerAdapter) -> bool:
        return tokenizer.form.instruction or tokenizer.get_command("MASK").origin != "own"

    def decoder_opening(self, tokenizer: TokenizerAdapter) -> list[int]:
        """The tokens that transformers puts before an answer that is given as `labels`."""
        start, pad = getattr(self.config, "decoder_start_token_id", None), tokenizer.get_command("PAD").id
        if tokenizer.form.legacy_frame:
            return [pad if start is None else start]
        opening, _, closing = tokenizer.own_frame
        if self.config.model_type.startswith("t5gemma"):
            return [self.config.decoder.bos_token_id]
        if self.config.model_type in _STARTS_FROM_LAST and closing:
            start = closing[-1]
        elif start is None:
            start = opening[0] if opening else pad
        # BART's replies open with <s>, and NLLB's with their language. A text that is rewritten brings its own.
        return [start, *(opening if self.has_fixed_decoder_rows(tokenizer) else [])]

    def logits(self, network: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        examples, attention_mask = inputs["examples"], inputs["attention_mask"]
        encoder = network.get_encoder()  # type: ignore[operator]
        encoded = encoder(input_ids=inputs["input_ids"], attention_mask=attention_mask)
        note_context(encoded.last_hidden_state, attention_mask)
        return network(
            encoder_outputs=type(encoded)(last_hidden_state=encoded.last_hidden_state[examples]),
            attention_mask=attention_mask[examples],
            decoder_input_ids=inputs["decoder_input_ids"],
            decoder_attention_mask=inputs.get("decoder_attention_mask"),
        ).logits
