"""SoftVerbalizerModel: a language model that scores each label with a trained vector at the blank."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional

from flagprompt.cloze import Batch, Record
from flagprompt.cloze.records import Answer
from flagprompt.errors import FlagpromptError
from flagprompt.models.base import ClozeOutput
from flagprompt.models.cloze_model import ClozeModel
from flagprompt.models.families.layout import Shape
from flagprompt.models.fastpaths.readout import Readout, reading
from flagprompt.models.loading import check_none_missing
from flagprompt.utils.hub import weight_files


class LabelVectors(nn.Module):
    """A linear layer that stays in fp32, as the output layer that it stands in for does."""

    def __init__(self, labels: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(labels, width)), nn.Parameter(torch.zeros(labels))

    def forward(self, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return functional.linear(states.float(), self.weight.float(), self.bias.float())


class SoftVerbalizerModel(ClozeModel):
    """A cloze model whose network has one more module, `label_vectors`, which reads the output layer's input.

    Being in the network, the vectors are sharded, checkpointed and saved with its other weights.
    """

    added_modules = ("label_vectors",)
    _words: Sequence[Sequence[Answer]]  # for each label, the phrases that its vector starts from
    _has_saved_vectors: bool  # whether the network's files have the vectors, which then replace that start

    @classmethod
    def over(cls, model: ClozeModel, words: Sequence[Sequence[Answer]], trained: bool = False) -> Self:
        """The same checkpoint with a vector for each label's `words`. If `trained`, the checkpoint has the vectors."""
        soft = cls(model.source, model.family, model.tokenizer)
        soft.tokenizer_path, soft._words, soft._has_saved_vectors = model.tokenizer_path, words, trained
        return soft

    @property
    def identity(self) -> str:
        # So that plain fine-tuning never resumes this training, nor this one that.
        return f"{super().identity}+label-vectors"

    def move_to(self, folder: Path) -> None:
        super().move_to(folder)
        self._has_saved_vectors = self.adapter is None

    @torch.no_grad()
    def _load(self) -> nn.Module:
        network: Any = super()._load()
        if type(layer := network.get_output_embeddings()) is not nn.Linear:
            raise self._unsuited()
        vectors = network.label_vectors = LabelVectors(len(self._words), layer.in_features)
        if self._has_saved_vectors:
            vectors.load_state_dict(_saved_vectors(self.source.folder))
            return network
        for label, phrases in enumerate(self._words):
            for tokens in map(list, phrases):
                vectors.weight[label] += layer.weight[tokens].float().mean(0) / len(phrases)
                if layer.bias is not None:
                    vectors.bias[label] += layer.bias[tokens].float().mean() / len(phrases)
        return network

    def as_read(self, batch: Batch) -> Batch:
        """The batch with one single-token answer for each label, so that its blank is one position wide."""
        return replace(batch, records=tuple(map(self._as_read, batch.records)), single_token=True)

    def _as_read(self, record: Record) -> Record:
        labels = tuple(range(len(self._words)))
        return Record(record.before, record.after, tuple(zip(labels)), labels, len(labels), record.target)

    def shape(self, batch: Batch, record: Record) -> Shape:
        return super().shape(replace(batch, single_token=True), self._as_read(record))

    def forward(self, batch: Batch, states: bool = False, logits_at: Sequence[tuple[int, int]] = ()) -> ClozeOutput:
        """As `ClozeModel`'s, but each answer gets its label's score, and there are no logits over the vocabulary."""
        if logits_at:
            raise FlagpromptError("a soft verbalizer scores only its labels, so it gives no logits over the vocabulary")
        output = super().forward(self.as_read(batch), states)
        scores = output.scores[:, list(batch.records[0].answer_labels)]
        return ClozeOutput.of(batch, scores, states=output.states, context=output.context)

    def read(self, inputs: dict[str, Tensor], slots: Tensor, tokens: Tensor | None) -> tuple[Tensor, Readout]:
        """The [slots, labels] scores, whatever the `tokens`."""
        network, request = self.network, self._request(inputs, slots, tokens)

        def work() -> Tensor:  # ZeRO's stage 3 must see the vectors used inside the pass
            self.family.logits(network, inputs)
            if request.states is None:
                raise self._unsuited()
            return network.label_vectors(request.states)

        with reading(request):
            return self._run(work), request

    def _unsuited(self) -> FlagpromptError:
        kind = self.family.config.model_type
        return FlagpromptError(
            f"{kind} models have no plain output layer for a soft verbalizer; use the method finetune"
        )


def _saved_vectors(folder: Path) -> dict[str, Tensor]:
    """transformers loads only the tensors that its own class declares."""
    wanted = {"label_vectors.weight": "weight", "label_vectors.bias": "bias"}
    found: dict[str, Tensor] = {}
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            found |= {wanted[key]: file.get_tensor(key) for key in wanted.keys() & file.keys()}
    check_none_missing([key for key, name in wanted.items() if name not in found])
    return found
