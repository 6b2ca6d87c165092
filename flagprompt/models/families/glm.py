"""GLM (Du et al., 2022): a bidirectional context with one mask, behind which each answer is written."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flagprompt.cloze import Batch, InputForm, Record, TokenizerAdapter
from flagprompt.cloze.records import padded
from flagprompt.cloze.tokenization.glm_vocabulary import GLMVocabulary
from flagprompt.cloze.tokenization.vocabularies import Vocabulary
from flagprompt.errors import FlagpromptError
from flagprompt.models.families.family import Family, TensorPlan
from flagprompt.models.families.layout import Layout, Rows, Shape
from flagprompt.models.families.packing import PACKED_TOKENS, Packer, packed_shape

_SIZES = ("num_layers", "hidden_size", "num_attention_heads", "max_sequence_length", "vocab_size")


class GLM(Family):
    name = "glm"
    has_classifier = False
    plain_output_types = frozenset({"glm"})
    plans = {  # noqa: RUF012
        "glm": TensorPlan(
            columns=("dense_h_to_4h",),
            fused={"query_key_value": 3},
            rows=(r"attention\.dense", "dense_4h_to_h"),
            counts=("num_attention_heads",),
        )
    }

    @classmethod
    def own_config(cls, folder: Path) -> Any:
        try:
            settings = json.loads((folder / "config.json").read_bytes())
        except ValueError:
            return None
        # The model type is "glm" for GLM-4 too, which is a left-to-right model and has no such key.
        if not isinstance(settings, dict) or "block_position_encoding" not in settings:
            return None
        if not settings["block_position_encoding"] or not all(isinstance(settings.get(key), int) for key in _SIZES):
            raise FlagpromptError(f"a GLM config.json needs block_position_encoding on, and {', '.join(_SIZES)}")

        from flagprompt.models.families.glm_network import GLMConfig

        # The dropped keys point to the hub's code and its heads.
        dropped = ("auto_map", "architectures")
        return GLMConfig(**{key: value for key, value in settings.items() if key not in dropped})

    @classmethod
    def recognises(cls, config: Any) -> bool:
        return hasattr(config, "block_position_encoding")

    @property
    def network_class(self) -> Any:
        from flagprompt.models.families.glm_network import GLMForBlankInfilling

        return GLMForBlankInfilling

    @property
    def limit(self) -> int:
        return self.config.max_sequence_length

    def vocabulary(self, path: Path) -> Vocabulary:
        return GLMVocabulary(path)

    def form(self, vocabulary: Vocabulary, instruction: bool) -> InputForm:
        if instruction:
            raise FlagpromptError("GLM can't follow instructions; use the input form cloze")
        return InputForm(blank_width=1, encodes_apart=True, limit=self.limit)

    def shape(self, record: Record) -> Shape:
        context = len(record.before) + 1 + len(record.after)
        return packed_shape(context, list(map(len, record.answers)), max(PACKED_TOKENS, context))

    def lay_out(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout:
        layout = Layout(batch.pvp.score == "mean")
        mask, start, pad = (tokenizer.get_command(name).id for name in ("MASK", "SOP", "PAD"))
        packer = Packer(layout)
        for record in batch.records:
            if (longest := max(map(len, record.answers))) > self.limit:
                raise FlagpromptError(f"an answer has {longest} tokens, above the model's limit of {self.limit}")
            context = [*record.before, mask, *record.after]
            packer.add(context, record.answers, max(PACKED_TOKENS, len(context)), start=[start])
        rows = packer.rows
        # GLM has two position ids. An answer's tokens all take the mask's position, and count up in the second.
        positions = [
            [len(batch.records[row.example].before) if step else column for column, step in enumerate(row.steps)]
            for row in rows
        ]
        layout.inputs = {
            "input_ids": padded([row.ids for row in rows], pad),
            "position_ids": padded(positions, 0),
            "block_position_ids": padded([row.steps for row in rows], 0),
            "attention_mask": packer.attention_mask(bidirectional_context=True),
        }
        return layout

    def graph_inputs(
        self, rows: Rows, example: Layout, tokenizer: TokenizerAdapter
    ) -> tuple[dict[str, Tensor], Tensor]:
        count, length = rows.ids.shape
        # Each row's SOP stands in one more column, behind any padding. It sees the context, and no other token sees it.
        is_start = torch.arange(length + 1) == length
        is_context = functional.pad(rows.mask, (0, 1)).bool()
        visible = is_context[:, None, :] | (is_start[:, None] & is_start)
        inputs = {
            "input_ids": functional.pad(rows.ids, (0, 1), value=tokenizer.get_command("SOP").id),
            "position_ids": torch.where(is_start, rows.blanks[:, None], torch.arange(length + 1)),
            "block_position_ids": is_start.long().expand(count, -1),
            "attention_mask": torch.where(visible, 0.0, -torch.inf)[:, None],
        }
        return inputs, rows.blanks * 0 + length
