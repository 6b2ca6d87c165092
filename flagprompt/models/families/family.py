"""What a model family must say: its form of input, its network, and how a batch is laid out for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import transformers
from torch import Tensor, nn

from flagprompt.cloze import Batch, InputForm, Record, TokenizerAdapter
from flagprompt.cloze.tokenization.vocabularies import Vocabulary, load_vocabulary
from flagprompt.errors import FlagpromptError
from flagprompt.models.families.layout import Layout, Rows, Shape
from flagprompt.models.families.plans import TensorPlan
from flagprompt.models.loading import load_network
from flagprompt.options import FormName

# Their position ids start after the padding id, which takes rows from the table.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "data2vec-text"}


class Family(ABC):
    name: ClassVar[str]
    auto_class: ClassVar[str]
    has_classifier: ClassVar[bool] = True  # whether transformers can put a classification head on it
    plans: ClassVar[Mapping[str, TensorPlan]] = {}  # by model type
    # Model types whose logits are exactly their output layer's, so that it can compute only the rows that are needed.
    plain_output_types: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, config: Any) -> None:
        self.config = config

    @classmethod
    def own_config(cls, folder: Path) -> Any:
        """The config of a checkpoint of this family that transformers would misread, else None."""
        return None

    @classmethod
    @abstractmethod
    def recognises(cls, config: Any) -> bool: ...

    @abstractmethod
    def form(self, vocabulary: Vocabulary, instruction: bool) -> InputForm: ...

    @abstractmethod
    def shape(self, record: Record) -> Shape: ...

    @abstractmethod
    def lay_out(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout: ...

    def lay_out_to_score(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout:
        """With any shortcuts that a backward pass or an exported graph couldn't follow."""
        return self.lay_out(batch, tokenizer)

    @abstractmethod
    def graph_inputs(
        self, rows: Rows, example: Layout, tokenizer: TokenizerAdapter
    ) -> tuple[dict[str, Tensor], Tensor]:
        """`lay_out` in tensor operations, which can be exported: the inputs, and the column of each blank's slot.

        `example` is the layout of any one record. The answers are single tokens, unless `has_fixed_decoder_rows`.
        """

    def has_fixed_decoder_rows(self, tokenizer: TokenizerAdapter) -> bool:
        """Whether answers are read from rows that are the same for every example."""
        return False

    def decoder_opening(self, tokenizer: TokenizerAdapter) -> list[int]:
        """The ids that a separate decoder is fed first, whatever the record."""
        return []

    def is_instruction_tuned(self, name: str, vocabulary: Vocabulary) -> bool:
        return False

    def plain_form(self, vocabulary: Vocabulary) -> InputForm:
        """The form of a text with no blank in it."""
        cloze = self.form(vocabulary, instruction=False)
        return InputForm(
            feeds=tuple(command for command in cloze.feeds if command != "MASK"),
            has_segments=cloze.has_segments,
            left_to_right=cloze.left_to_right,
            limit=cloze.limit,
        )

    def vocabulary(self, path: Path) -> Vocabulary:
        return load_vocabulary(path)

    def tokenizer(self, name: str, path: Path, form: FormName) -> TokenizerAdapter:
        vocabulary = self.vocabulary(path)
        instruction = self.is_instruction_tuned(name, vocabulary) if form == "auto" else form == "instruction"
        return TokenizerAdapter(vocabulary, self.form(vocabulary, instruction))

    def load(self, folder: Path) -> nn.Module:
        network, missing = load_network(self.network_class, folder, self.config)
        if missing:
            prefix = f"{network.base_model_prefix}."
            is_head = network.base_model is not network and not any(name.startswith(prefix) for name in missing)
            lack = "it has no language-model head, so it can't fill a blank" if is_head else "its weights are partial"
            raise FlagpromptError(f"{lack} ({len(missing)} tensors are missing, such as {missing[0]})")
        return network

    def logits(self, network: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        return network(**inputs).logits

    def rescore(self, batch: Batch, tokenizer: TokenizerAdapter, run: Callable[[Layout], Tensor]) -> Tensor | None:
        """Scores from several passes, if the PVP asks for such decoding. `run` gives a layout's terms' values."""
        return None

    def tensor_plan(self, ranks: int) -> TensorPlan:
        instead = "use ZeRO stage 3 (in the DeepSpeed config), which shards any model"
        plan = self.plans.get(self.config.model_type)
        if plan is None:
            raise FlagpromptError(
                f"models of the type {self.config.model_type} have no tensor-parallel plan; {instead}"
            )
        for key in plan.counts:
            if (count := getattr(self.config, key) or 0) % ranks:
                raise FlagpromptError(
                    f"its {key}, {count}, doesn't divide among {ranks} ranks; "
                    f"pick another model_parallel_size, or {instead}"
                )
        return plan

    @property
    def can_share_prefix(self) -> bool:
        """Whether rows can stand behind the keys and values of tokens that were read before."""
        return False

    @property
    def network_class(self) -> Any:
        return getattr(transformers, self.auto_class)

    @property
    def learning_rate(self) -> float:
        return 2e-5

    @property
    def limit(self) -> int | None:
        config = self.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None)
        if positions is None or positions < 0:
            return None
        return positions - (config.pad_token_id + 1 if config.model_type in _OFFSET_POSITIONS else 0)
