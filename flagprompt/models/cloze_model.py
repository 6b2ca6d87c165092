"""ClozeModel: a language model that scores how well each answer fills a blank."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from flagprompt.cloze import Batch, Record
from flagprompt.errors import FlagpromptError, located
from flagprompt.hub import fetch
from flagprompt.models import readout
from flagprompt.models.base import ClozeOutput, Model, TokenScores
from flagprompt.models.families import find_family
from flagprompt.models.layout import Layout, Shape, Slot
from flagprompt.models.loading import check_files
from flagprompt.models.readout import Readout
from flagprompt.options import FormName

_OTHER_HEADS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice")


class ClozeModel(Model):
    kind = "cloze"

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        revision: str | None = None,
        tokenizer: str | Path | None = None,
        input_form: FormName = "auto",
    ) -> Self:
        """`name` is a hub name or a folder. `tokenizer` may name another, or a SentencePiece file."""
        with located(name):
            source = fetch(name, revision)
            check_files(source.folder)
            family = find_family(source.folder)
            for architecture in family.config.architectures or []:
                if architecture.endswith(_OTHER_HEADS):
                    raise FlagpromptError(f"it is a {architecture}, with no language-model head to fill a blank")
            if tokenizer is None:
                return cls(source, family, family.tokenizer(str(name), source.folder, input_form))
        with located(tokenizer):
            path = Path(tokenizer) if Path(tokenizer).is_file() else fetch(tokenizer, weights=False).folder
            # With another tokenizer, the hub's name no longer describes the model.
            return cls(source._replace(revision=None), family, family.tokenizer(str(name), path, input_form))

    def _load(self) -> nn.Module:
        network = self.family.load(self.source.folder)
        self._fit_embeddings(network)
        readout.install(network.get_output_embeddings())  # type: ignore[operator]
        return network

    def shape(self, batch: Batch, record: Record) -> Shape:
        return self.family.shape(_first_answer(record) if batch.single_token else record)

    def forward(self, batch: Batch, states: bool = False, logits_at: Sequence[tuple[int, int]] = ()) -> ClozeOutput:
        """Score every answer of every record.

        `logits_at` lists (example, offset) for whole-vocabulary logits: offset 0 predicts the blank's first token, -1
        the token before it, and so on, along the example's first row.
        """
        if not (batch.single_token or states or logits_at or self.training):
            rescored = self.family.rescore(batch, self.tokenizer, lambda layout: self._term_values(layout, [])[0])
            if rescored is not None:
                return ClozeOutput.of(batch, rescored.to(self.hardware.device))

        laid_out = batch.of(map(_first_answer, batch.records)) if batch.single_token else batch
        layout = self.family.lay_out(laid_out, self.tokenizer)
        asked = [(layout.blanks[example][0], layout.blanks[example][1] + offset) for example, offset in logits_at]
        if any(column < 0 for _, column in asked):
            raise FlagpromptError("logits_at asks for a position before the first that this model predicts")
        count, token_scores = len(batch), None
        if batch.single_token:
            tokens = torch.tensor([answer[0] for answer in batch.records[0].answers], device=self.hardware.device)
            logits, read = self._logits(layout, layout.blanks + asked, None if asked else tokens)
            scores = logits[:count, tokens] if asked else logits
        else:
            values, logits, read = self._term_values(layout, layout.blanks + asked)
            token_scores = TokenScores(values, layout.terms)
            examples, answers, _, _, weights = zip(*layout.terms, strict=True)
            scores = values.new_zeros(count, max(answers) + 1)
            where = (scores.new_tensor(examples, dtype=torch.long), scores.new_tensor(answers, dtype=torch.long))
            scores = scores.index_put(where, values * values.new_tensor(weights), accumulate=True)
        if states and read.states is None:
            raise FlagpromptError(f"models of the type {self.family.config.model_type} don't give their states")
        return ClozeOutput.of(
            batch,
            scores,
            states=read.states[:count] if states and read.states is not None else None,
            token_scores=token_scores,
            context=read.context if states else None,
            logits=logits[count : count + len(asked)] if asked else None,
        )

    def _term_values(self, layout: Layout, first: list[Slot]) -> tuple[Tensor, Tensor, Readout]:
        """[terms] log-probabilities; then the logits and the readout of their slots, which start with `first`."""
        slots = first + sorted({term.slot for term in layout.terms}.difference(first))
        logits, read = self._logits(layout, slots, None)
        index_of = {slot: index for index, slot in enumerate(slots)}
        rows = torch.tensor([index_of[term.slot] for term in layout.terms], device=logits.device)
        tokens = torch.tensor([term.token for term in layout.terms], device=logits.device)
        return logits.log_softmax(-1)[rows, tokens], logits, read

    def _logits(self, layout: Layout, slots: list[Slot], tokens: Tensor | None) -> tuple[Tensor, Readout]:
        device = self.hardware.device
        inputs = {
            name: tensor.to(device, self.hardware.dtype if tensor.is_floating_point() else None)
            for name, tensor in layout.inputs.items()
        }
        return self.read(inputs, torch.tensor(slots, device=device), tokens)

    def read(self, inputs: dict[str, Tensor], slots: Tensor, tokens: Tensor | None) -> tuple[Tensor, Readout]:
        """[slots, tokens] logits in fp32. The readout has their states, if the output layer is a plain one."""
        network, device = self.network, self.hardware.device
        is_plain = self.family.config.model_type in self.family.plain_output_types
        request = Readout(slots, tokens if is_plain else None)
        with readout.reading(request):
            logits = self._run(lambda: self.family.logits(network, inputs))
        if request.states is None:
            logits, request.tokens = logits[request.slots[:, 0], request.slots[:, 1]].float(), None
        else:
            logits = logits[0].float()
        if tokens is not None:
            return (logits[:, tokens] if request.tokens is None else logits), request
        if self.tokenizer.added:
            logits = logits.index_fill(1, torch.tensor(list(self.tokenizer.added), device=device), -torch.inf)
        return logits, request


def _first_answer(record: Record) -> Record:
    """Single-token answers are all read at one slot, so laying out one lays out all."""
    return replace(record, answers=record.answers[:1])
