"""EncoderModel: a sentence encoder, whose pooled hidden states are a text's embedding."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForTextEncoding

from flagprompt.cloze import Batch, Record, TokenizerAdapter
from flagprompt.cloze.records import sent
from flagprompt.errors import FlagpromptError, located
from flagprompt.models.base import ClozeOutput, Model
from flagprompt.models.checksums import files_of
from flagprompt.models.families import find_family
from flagprompt.models.families.family import Family
from flagprompt.models.families.layout import Shape
from flagprompt.models.families.masked import encoder_inputs
from flagprompt.models.loading import check_files, check_none_missing, load_network
from flagprompt.models.pooling import load_layers, pool
from flagprompt.utils.encoder_config import (
    MODULES_FILE,
    SETTINGS_FILES,
    EncoderConfig,
    read_encoder_config,
)
from flagprompt.utils.hub import Source, fetch

# Encoder-decoders whose encoder is published alone, as in sentence-T5 and GTR.
_T5_TYPES = ("t5", "mt5", "umt5")


class EncoderModel(Model):
    """Embeds texts as sentence-transformers does. The output's `states` are the embeddings, and its scores are 0."""

    kind = "encoder"

    def __init__(self, source: Source, family: Family, tokenizer: TokenizerAdapter, config: EncoderConfig) -> None:
        super().__init__(source, family, tokenizer)
        self.config = config
        width = getattr(family.config, "hidden_size", None)
        # In a tuple, since a copy of a frozen model drops its submodules.
        self._layers = (load_layers(source.folder, config.layers, width and width * len(config.pooling)),)
        self._skipped_tokens = _prompt_length(config.prompt, tokenizer) * (not config.include_prompt)

    @classmethod
    def from_pretrained(
        cls, name: str | Path, *, revision: str | None = None, config: EncoderConfig | None = None
    ) -> Self:
        """`config` is what a run stored. Without one, sentence-transformers' files say what the encoder does."""
        with located(name):
            source = fetch(name, revision, modules=config is None or any(each.has_weights for each in config.layers))
            config = config or read_encoder_config(source.folder)
            folder = source.folder / (config.network if config else "")
            check_files(folder)
            family = find_family(folder)
            is_t5_encoder = config is not None and family.config.model_type in _T5_TYPES
            if not is_t5_encoder and (family.name == "seq2seq" or not family.has_classifier):
                raise FlagpromptError(f"a {family.name} model is no sentence encoder; give it as the model instead")
            config = config or _plain_config(family.config)
            vocabulary = family.vocabulary(folder)
            if config.max_seq_length is not None:
                vocabulary.set_limit(config.max_seq_length)
            form = family.plain_form(vocabulary)
            form = replace(form, keeps_frame=form.left_to_right, lower_case=config.do_lower_case)
            return cls(source, family, TokenizerAdapter(vocabulary, form), config)

    @staticmethod
    def is_one(name: str | Path) -> bool:
        """Whether a checkpoint was published as a sentence encoder."""
        with located(name):
            folder = fetch(name).folder
            try:
                folder = fetch(name, modules=True).folder
            except FlagpromptError:
                # With no hub to ask, a cached checkpoint is what its config says: a bare network, or a language model.
                if not (folder / MODULES_FILE).is_file():
                    names = find_family(folder).config.architectures or [""]
                    return names[0].endswith("Model") and "LMHead" not in names[0]
            return (folder / MODULES_FILE).is_file()

    @property
    def layers(self) -> nn.Module:
        """The modules that follow the pooling."""
        return self._layers[0]

    def _load(self) -> nn.Module:
        network_class = AutoModelForTextEncoding if self.family.config.model_type in _T5_TYPES else AutoModel
        network, missing = load_network(network_class, self.source.folder / self.config.network, self.family.config)
        check_none_missing([name for name in missing if "pooler" not in name])
        self._fit_embeddings(network)
        return network

    def shape(self, batch: Batch, record: Record) -> Shape:
        return Shape(1, max(len(record.before) + len(record.after), 1))

    def forward(self, batch: Batch, states: bool = True) -> ClozeOutput:
        # With some tokenizers, an empty text has no tokens at all.
        rows = [record.before + record.after or [self.tokenizer.get_command("CLS").id] for record in batch.records]
        inputs = encoder_inputs(rows, self.tokenizer, self.family.config)
        self.layers.to(self.hardware.device)
        embeddings = self.embed({name: sent(tensor, self.hardware.device) for name, tensor in inputs.items()})
        return ClozeOutput.of(batch, embeddings.new_zeros(len(batch), len(batch.records[0].answers)), states=embeddings)

    def embed(self, inputs: dict[str, Tensor]) -> Tensor:
        """[rows, width] embeddings of unit norm."""
        network, mask = self.network, inputs["attention_mask"]
        states = self._run(lambda: network(**inputs).last_hidden_state)
        embeddings = self.layers(pool(states, mask * (mask.cumsum(1) > self._skipped_tokens), self.config.pooling))
        return torch.nn.functional.normalize(embeddings[:, : self.config.truncate_dim], dim=1)

    def save(self, folder: Path) -> None:
        """Write a folder that sentence-transformers can load too."""
        source, network = self.source.folder, self.source.folder / self.config.network
        super().save(folder / self.config.network)
        for path in files_of(source):
            if path.parent != network or path.name in SETTINGS_FILES:
                (folder / path.parent.relative_to(source)).mkdir(exist_ok=True)
                shutil.copyfile(path, folder / path.relative_to(source))

    def move_to(self, folder: Path) -> None:
        self._set_folder(folder, folder / self.config.network)


def _plain_config(config: Any) -> EncoderConfig:
    """What sentence-transformers makes of a checkpoint that has none of its files."""
    is_causal = (config.architectures or [""])[0].endswith("ForCausalLM") and getattr(config, "is_causal", True)
    return EncoderConfig(pooling=("lasttoken",) if is_causal else ("mean",))


def _prompt_length(prompt: str, tokenizer: TokenizerAdapter) -> int:
    """How many leading tokens `include_prompt=False` leaves out of the pooling, as sentence-transformers counts."""
    if not prompt:
        return 0
    vocabulary = tokenizer.vocabulary
    if prompt[0].isspace() or any(token and token in prompt for token in map(vocabulary.token, vocabulary.reserved)):
        raise FlagpromptError(
            f"its prompt {prompt!r} opens with a space or holds a special token; neither is supported"
        )
    opening, _, closing = tokenizer.frame
    return len(opening + tokenizer.encode([prompt])[0] + closing[:-1])
