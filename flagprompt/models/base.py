"""What every model shares: weights that load late, onto chosen hardware, and that can be saved."""

import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from flagprompt.cloze import Batch, Record, TokenizerAdapter
from flagprompt.cloze.records import padded
from flagprompt.errors import FlagpromptError, located
from flagprompt.hub import Source, weight_files
from flagprompt.models.family import Family
from flagprompt.models.hardware import Hardware
from flagprompt.models.layout import Shape
from flagprompt.models.loading import fingerprint, quietly


@dataclass
class ClozeOutput:
    scores: Tensor  # [examples, answers] in fp32; -inf where not valid
    valid: Tensor  # [examples, answers]; False past the end of an example's answers
    states: Tensor | None = None  # [examples, width]: what the output layer reads at the blank
    logits: Tensor | None = None  # [positions, vocabulary]

    @classmethod
    def of(cls, batch: Batch, scores: Tensor, **extras: Tensor | None) -> "ClozeOutput":
        valid = padded([[True] * len(record.answers) for record in batch.records], False, scores.device)
        return cls(scores.masked_fill(~valid, -torch.inf), valid, **extras)


class Model(nn.Module, ABC):
    """No weights are read until something needs them, so that bad input fails first and an engine can shard them."""

    kind: ClassVar[str]

    def __init__(self, source: Source, family: Family, tokenizer: TokenizerAdapter) -> None:
        super().__init__()
        self.source, self.family, self.tokenizer = source, family, tokenizer
        self.hardware = Hardware(torch.device("cpu"), "fp32")
        self.trained_as: str | None = None  # names the training that changed the weights since they were read
        self._network: Any = None
        self._is_narrowed = False
        self.eval()

    @abstractmethod
    def _load(self) -> nn.Module: ...

    @abstractmethod
    def forward(self, batch: Batch) -> ClozeOutput: ...

    @abstractmethod
    def shape(self, batch: Batch, record: Record) -> Shape:
        """The room that a record takes up in a batch of this sort."""

    @property
    def network(self) -> Any:
        """The transformers model."""
        if self._network is None:
            self.materialize(self.hardware, trainable=True)
        return self._network

    @property
    def identity(self) -> str:
        return self.trained_as or fingerprint(self.source.folder)

    def materialize(self, hardware: Hardware, trainable: bool = False) -> None:
        """Put the weights on a device. Those read only for scoring are kept in its precision."""
        if self._is_narrowed and (trainable or hardware.precision != self.hardware.precision):
            self._network, self._is_narrowed = None, False
        if self._network is None:
            with located(self.source.name), torch.inference_mode(False):
                self._network = self._load().train(self.training)
                self._is_narrowed = not trainable and hardware.precision != "fp32"
                if self._is_narrowed:
                    _narrow(self._network, hardware.dtype)
                self._network.to(hardware.device)
        elif hardware.device != self.hardware.device:
            self._network.to(hardware.device)
        self.hardware = hardware

    def _fit_embeddings(self, network: Any) -> None:
        """Give the adapter's added tokens a row each."""
        rows = network.config.get_text_config().vocab_size
        vocabulary = self.tokenizer.vocabulary
        if set(range(rows, vocabulary.size)) - vocabulary.reserved:
            raise FlagpromptError(f"the tokenizer has {vocabulary.size:,} tokens, but the model only {rows:,}")
        if len(self.tokenizer) > rows:
            with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
                network.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
                # The mean, not a random draw, so that every load gives the same model.
                for layer in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
                    layer.weight[rows:] = layer.weight[:rows].mean(0)

    def save(self, folder: Path) -> None:
        """Write a folder that transformers can load too."""
        folder.mkdir(parents=True, exist_ok=True)
        files = weight_files(self.source.folder)
        if self._is_narrowed and files and files[0].suffix == ".safetensors":
            # What is in memory has lost digits; the files have not.
            for file in [*files, *self.source.folder.glob("model*.json"), self.source.folder / "config.json"]:
                shutil.copyfile(file, folder / file.name)
        else:
            self.materialize(self.hardware, trainable=True)
            with quietly():
                self.network.save_pretrained(folder)
        self.tokenizer.vocabulary.save(folder)


def _narrow(network: Any, dtype: torch.dtype) -> None:
    """Cast the layers' matrices once. Autocast would give the same numbers, but cast them on every call."""
    output_layer = network.get_output_embeddings()
    for module in network.modules():
        if isinstance(module, nn.Linear | Conv1D) and module is not output_layer:
            module.to(dtype)
