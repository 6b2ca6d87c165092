"""`Family`: the interface that hides the differences between kinds of language model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import transformers
from torch import Tensor, nn

from flagprompt.cloze import Batch, InputForm, Record, TokenizerAdapter
from flagprompt.cloze.tokenization.vocabularies import Vocabulary, load_vocabulary
from flagprompt.errors import FlagpromptError
from flagprompt.models import fastpaths
from flagprompt.models.families.layout import Layout, Rows, Shape, Slot
from flagprompt.models.loading import check_none_missing, load_network
from flagprompt.options import FormName

Pass = Callable[[Layout, list[Slot]], Tensor]  # one forward pass, which gives [slots, vocabulary] logits

# These models number positions from the padding id plus one, so they can use fewer than their config says.
_OFFSET_POSITIONS = {"roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "data2vec-text"}


@dataclass(frozen=True, kw_only=True)
class TensorPlan:
    """Layers are named by regular expressions for the ends of their paths. The vocabulary is always split."""

    columns: tuple[str, ...]  # column-parallel: each rank computes some of the outputs
    rows: tuple[str, ...]  # row-parallel: each rank reads some of the inputs, and the results are summed
    counts: tuple[str, ...]  # config keys that the number of ranks must divide
    # Column-parallel layers that join several matrices: so many of one size, or in the ratio of these config keys.
    fused: Mapping[str, int | tuple[str, ...]] = field(default_factory=dict)
    shared: tuple[str, ...] = ()  # layers that stay whole, but see only the rank's own heads
    sizes: tuple[str, ...] = ()  # attributes of the split layers' parents that shrink with them


class Family(ABC):
    """How one kind of language model is given a cloze, and where its answers are read.

    An instance holds one checkpoint's config, and no weights. A subclass implements the five abstract methods. The
    others have defaults that suit a model with one stack of layers.
    """

    name: ClassVar[str]
    auto_class: ClassVar[str]  # the name of the transformers class that loads it with its language-model head
    plans: ClassVar[Mapping[str, TensorPlan]] = {}  # for tensor parallelism, by model type
    # Model types that treat each of their output layer's logits alike, so that it may compute only the answers' tokens.
    plain_output_types: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, config: Any) -> None:
        self.config = config
        # Fixed here, since some layouts are right only for a network that was patched.
        self.fast_paths = fastpaths.are_enabled()

    @classmethod
    def own_config(cls, folder: Path) -> Any:
        """Read the config of a checkpoint of this family that transformers would misread. Return None for any other."""
        return None

    @classmethod
    @abstractmethod
    def recognises(cls, config: Any) -> bool:
        """Whether a transformers config is of this family. Families are asked in the order of `FAMILIES`."""

    @abstractmethod
    def form(self, vocabulary: Vocabulary, instruction: bool) -> InputForm:
        """Describe the input that the model expects, so that the `cloze` package can encode it.

        With `instruction`, the model is to be asked about the cloze. A family that can't be raises FlagpromptError.
        """

    @abstractmethod
    def shape(self, record: Record) -> Shape:
        """The rows and columns that a record takes up when it is laid out, found without building tensors.

        It only decides which records share a batch, so an estimate costs speed or memory, and changes no score.
        """

    @abstractmethod
    def lay_out(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout:
        """Build the network's inputs for a batch, as CPU tensors, and say where each answer is read.

        The layout must have one blank for each record, in order, and one term for each scored token of each answer.
        No answer's score may depend on another answer, on another record or on padding.
        """

    def lay_out_to_score(self, batch: Batch, tokenizer: TokenizerAdapter) -> Layout:
        """Like `lay_out`, and with the same scores, but free to use shortcuts that allow no backward pass or export."""
        return self.lay_out(batch, tokenizer)

    @abstractmethod
    def graph_inputs(
        self, rows: Rows, example: Layout, tokenizer: TokenizerAdapter
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Do what `lay_out` does in tensor operations alone, so that it can be traced for export.

        The answers are single tokens, unless `has_fixed_decoder_rows`. `example` is the layout of any one record.

        Returns:
            The network's inputs, and [examples] columns at which each blank is predicted.
        """

    def has_fixed_decoder_rows(self, tokenizer: TokenizerAdapter) -> bool:
        """Whether a decoder's input is the same for every example. If so, answers of several tokens can be exported."""
        return False

    def decoder_opening(self, tokenizer: TokenizerAdapter) -> list[int]:
        """The ids that a separate decoder is fed first, whatever the record. A model with no such decoder has none."""
        return []

    def is_instruction_tuned(self, name: str, vocabulary: Vocabulary) -> bool:
        """Guess it from the config, the tokenizer and the model's name. This settles the input form `auto`."""
        return False

    def plain_form(self, vocabulary: Vocabulary) -> InputForm:
        """The form of a text with no blank, as a classification head or a sentence encoder reads it."""
        cloze = self.form(vocabulary, instruction=False)
        return InputForm(
            feeds=tuple(command for command in cloze.feeds if command != "MASK"),
            has_segments=cloze.has_segments,
            left_to_right=cloze.left_to_right,
            limit=cloze.limit,
        )

    def vocabulary(self, path: Path) -> Vocabulary:
        """Load the tokenizer in a folder or a SentencePiece file."""
        return load_vocabulary(path)

    def tokenizer(self, name: str, path: Path, form: FormName) -> TokenizerAdapter:
        """Load the tokenizer at `path`, and adapt it to the model called `name` in the given input form."""
        vocabulary = self.vocabulary(path)
        instruction = self.is_instruction_tuned(name, vocabulary) if form == "auto" else form == "instruction"
        return TokenizerAdapter(vocabulary, self.form(vocabulary, instruction))

    def load(self, folder: Path) -> nn.Module:
        """Load the network with its language-model head. A missing tensor is an error, and never starts at random."""
        network, missing = load_network(self.network_class, folder, self.config)
        prefix = f"{network.base_model_prefix}."
        if missing and network.base_model is not network and not any(name.startswith(prefix) for name in missing):
            check_none_missing(missing, "it has no language-model head, so it can't fill a blank")
        check_none_missing(missing)
        self.prepare(network)
        return network

    def prepare(self, network: Any) -> None:  # noqa: B027 (most families have nothing to do)
        """Make the changes that a newly loaded network needs to score and train rightly, whatever its head."""

    def text_layers(self, network: Any) -> nn.Module:
        """The module that holds the network's layers for text, and none of a vision tower's."""
        return network

    def can_follow_prefix(self, record: Record) -> bool:
        """Whether a shared prefix's keys and values are the same in front of this record as they are alone."""
        return True

    def logits(self, network: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
        """Run the network on a layout's inputs, and return its logits untouched.

        They are [rows, columns, vocabulary], or [1, slots, tokens] if the readout's patch is active.
        """
        return network(**inputs).logits

    def rescore(self, batch: Batch, tokenizer: TokenizerAdapter, run: Pass) -> Tensor | None:
        """Score a batch in several passes if its PVP's `decoding` calls for that, and otherwise return None.

        The result is [examples, answers]. Ranks may call `run` different numbers of times.
        """
        return None

    def tensor_plan(self, ranks: int) -> TensorPlan:
        """How to split the layers among tensor-parallel ranks. It is an error if there is no plan, or none fits."""
        instead = "use ZeRO stage 3 (in the DeepSpeed config), which shards any model"
        plan = self.plans.get(self.text_config.model_type)
        if plan is None:
            raise FlagpromptError(
                f"models of the type {self.config.model_type} have no tensor-parallel plan; {instead}"
            )
        for key in plan.counts:
            if (count := getattr(self.text_config, key) or 0) % ranks:
                raise FlagpromptError(
                    f"its {key}, {count}, doesn't divide among {ranks} ranks; "
                    f"pick another model_parallel_size, or {instead}"
                )
        return plan

    @property
    def has_classifier(self) -> bool:
        """Whether transformers can put a classification head on it."""
        return True

    @property
    def text_config(self) -> Any:
        """The config of `text_layers`."""
        return self.config

    @property
    def can_share_prefix(self) -> bool:
        """Whether tokens that open every row may be computed once, and reused from a key-value cache."""
        return False

    @property
    def network_class(self) -> Any:
        """The class whose `from_pretrained` loads the network with its language-model head."""
        return getattr(transformers, self.auto_class)

    @property
    def learning_rate(self) -> float:
        """The default for training all the weights."""
        return 2e-5

    @property
    def limit(self) -> int | None:
        """The most tokens that the position embeddings allow in one input, or None if they set no limit."""
        config = self.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None)
        if positions is None or positions < 0:
            return None
        return positions - (config.pad_token_id + 1 if config.model_type in _OFFSET_POSITIONS else 0)
