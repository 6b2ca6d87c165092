"""EncoderModel: a network with no head, whose pooled states are a text's embedding."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModel

from flagprompt.cloze import Batch, Record, TokenizerAdapter
from flagprompt.cloze.records import sent
from flagprompt.errors import FlagpromptError, located
from flagprompt.models.base import ClozeOutput, Model
from flagprompt.models.families.detection import find_family
from flagprompt.models.families.layout import Shape
from flagprompt.models.families.masked import encoder_inputs
from flagprompt.models.fastpaths.readout import mean_state
from flagprompt.models.loading import check_files, check_none_missing, load_network
from flagprompt.utils.hub import POOLING_FILE, fetch

_LENGTH_FILE = "sentence_bert_config.json"


class EncoderModel(Model):
    """Its `states` are the embeddings. It scores no answers, so every label gets 0."""

    kind = "encoder"
    _pooling: dict[str, Any]

    @classmethod
    def from_pretrained(cls, name: str | Path, *, revision: str | None = None) -> Self:
        with located(name):
            source = fetch(name, revision)
            check_files(source.folder)
            family = find_family(source.folder)
            if family.config.is_encoder_decoder or not family.has_classifier:
                raise FlagpromptError(f"a {family.name} model is no sentence encoder; give it as the model instead")
            vocabulary = family.vocabulary(source.folder)
            form = family.plain_form(vocabulary)
            limits = [form.limit, _settings(source.folder / _LENGTH_FILE).get("max_seq_length")]
            form = replace(form, limit=min(filter(None, limits), default=None))
            model = cls(source, family, TokenizerAdapter(vocabulary, form))
            model._pooling = _settings(source.folder / POOLING_FILE)
        return model

    @staticmethod
    def is_one(name: str | Path) -> bool:
        """Whether a checkpoint was published as a sentence encoder."""
        with located(name):
            return (fetch(name).folder / "modules.json").is_file()

    def _load(self) -> nn.Module:
        network, missing = load_network(AutoModel, self.source.folder, self.family.config)
        check_none_missing([name for name in missing if "pooler" not in name])
        self._fit_embeddings(network)
        return network

    def shape(self, batch: Batch, record: Record) -> Shape:
        return Shape(1, len(record.before) + len(record.after))

    def forward(self, batch: Batch, states: bool = True) -> ClozeOutput:
        rows = [record.before + record.after for record in batch.records]
        inputs = encoder_inputs(rows, self.tokenizer, self.family.config)
        embeddings = self.embed({name: sent(tensor, self.hardware.device) for name, tensor in inputs.items()})
        return ClozeOutput.of(batch, embeddings.new_zeros(len(batch), len(batch.records[0].answers)), states=embeddings)

    def embed(self, inputs: dict[str, Tensor]) -> Tensor:
        """[rows, width], each of length 1."""
        network, mask = self.network, inputs["attention_mask"]
        states = self._run(lambda: network(**inputs).last_hidden_state)
        mode = self._pooling.get("pooling_mode")
        if self._pooling.get("pooling_mode_cls_token") or mode == "cls":
            mask = mask.cumsum(1) == 1
        elif self._pooling.get("pooling_mode_lasttoken") or mode == "lasttoken":
            mask = (mask.cumsum(1) == mask.sum(1, keepdim=True)) & mask.bool()
        return torch.nn.functional.normalize(mean_state(states, mask), dim=1)

    def save(self, folder: Path) -> None:
        super().save(folder)
        for name in (POOLING_FILE, _LENGTH_FILE):
            if (self.source.folder / name).is_file():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self.source.folder / name, folder / name)


def _settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError):
        raise FlagpromptError(f"its {path.name} is damaged") from None
