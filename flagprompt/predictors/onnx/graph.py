"""Traces a model, with the reading of its label scores, into one ONNX graph."""

import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from flagprompt.cloze import Batch, CollateStrategy
from flagprompt.errors import FlagpromptError, first_line
from flagprompt.models.base import Model
from flagprompt.models.cloze_model import ClozeModel
from flagprompt.models.encoder_model import EncoderModel
from flagprompt.models.families.layout import Rows
from flagprompt.models.families.masked import with_token_types
from flagprompt.models.hardware import Hardware
from flagprompt.models.loading import errors_only, quietly
from flagprompt.models.soft_verbalizer_model import SoftVerbalizerModel
from flagprompt.tasks import Example


def check_exportable(model: Model, strategy: CollateStrategy) -> None:
    """Raise unless every row's scores are read in the same way, which a fixed graph needs."""
    if strategy.task.is_choice:
        cause = "its answers come from each row"
    elif not isinstance(model, ClozeModel | EncoderModel):
        cause = "it has a classification head, which transformers' own exporters can take from its model folder"
    elif isinstance(model, ClozeModel) and not (
        _any_row(model, strategy).single_token or model.family.has_fixed_decoder_rows(model.tokenizer)
    ):
        cause = "its answers, or the text scored after them, take several tokens"
    else:
        return
    raise FlagpromptError(f"only auto and single-token runs can be exported, and this one can't: {cause}")


def _any_row(model: Model, strategy: CollateStrategy) -> Batch:
    """A batch of one row, with the answers that the model reads."""
    batch = strategy([Example(dict.fromkeys(strategy.task.fields, "x"))])
    return model.as_read(batch) if isinstance(model, SoftVerbalizerModel) else batch


def write_graph(model: Model, strategy: CollateStrategy, with_states: bool, path: Path) -> None:
    """The graph takes `input_ids` and `attention_mask`, [rows, tokens], and each row's blank position, [rows]."""
    model.materialize(Hardware(torch.device("cpu"), "fp32"))
    graph = _EncoderGraph(model) if isinstance(model, EncoderModel) else _ClozeGraph(model, strategy, with_states)
    # Sizes that no other dimension shares, and some padding, so that the tracer assumes neither away.
    mask = torch.ones(3, 11, dtype=torch.long)
    mask[0, -2:] = 0
    sample = (mask * model.tokenizer.get_command("EOS").id, mask, torch.tensor([2, 3, 4]))
    free = torch.export.Dim.DYNAMIC
    with (
        torch.no_grad(),
        quietly(),
        errors_only(logging.getLogger("torch.onnx")),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            torch.onnx.export(
                graph.eval(),
                sample,
                path,
                input_names=["input_ids", "attention_mask", "blanks"],
                output_names=list(graph(*sample)),
                dynamic_shapes=({0: free, 1: free}, {0: free, 1: free}, {0: free}),
                external_data=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            kind = model.family.config.model_type
            raise FlagpromptError(
                f"torch can't export a {kind} model: {first_line(error.__cause__ or error)}"
            ) from None


class _EncoderGraph(nn.Module):
    def __init__(self, model: EncoderModel) -> None:
        super().__init__()
        self.model, self.layers = model, model.layers.cpu()

    def forward(self, ids: Tensor, mask: Tensor, blanks: Tensor) -> dict[str, Tensor]:
        inputs = {"input_ids": ids, "attention_mask": mask}
        return {"states": self.model.embed(with_token_types(inputs, self.model.tokenizer, self.model.family.config))}


class _ClozeGraph(nn.Module):
    """Label scores from token ids. All rows have the same answers, so one row's layout says where to read them."""

    def __init__(self, model: Model, strategy: CollateStrategy, with_states: bool) -> None:
        super().__init__()
        assert isinstance(model, ClozeModel)
        batch = _any_row(model, strategy)
        self.model, self.with_states, self.is_single = model, with_states, batch.single_token
        self.example = model.family.lay_out(batch, model.tokenizer)
        first, terms = self.example.blanks[0], self.example.terms
        terms = [term._replace(slot=first) for term in terms] if self.is_single else terms
        slots = list(dict.fromkeys([first, *(term.slot for term in terms)]))
        self.offsets = torch.tensor([(row, column - first[1]) for row, column in slots])  # [slots, 2]
        self.rows_each = max(row for row, _ in slots) + 1
        self.term_slots = torch.tensor([slots.index(term.slot) for term in terms])
        self.tokens = torch.tensor([term.token for term in terms])
        labels = batch.records[0].answer_labels
        self.weights = torch.zeros(len(terms), max(labels) + 1)  # [terms, labels]
        for index, term in enumerate(terms):
            self.weights[index, labels[term.answer]] = term.weight / labels.count(labels[term.answer])

    def forward(self, ids: Tensor, mask: Tensor, blanks: Tensor) -> dict[str, Tensor]:
        model, count = self.model, ids.shape[0]
        inputs, columns = model.family.graph_inputs(Rows(ids, mask, blanks), self.example, model.tokenizer)
        slots = torch.stack([torch.arange(count) * self.rows_each, columns], 1)[:, None] + self.offsets
        values, read = model.read(inputs, slots.flatten(0, 1), self.tokens if self.is_single else None)
        if not self.is_single:
            values = values.log_softmax(-1).view(count, len(self.offsets), -1)[:, self.term_slots, self.tokens]
        outputs = {"scores": values @ self.weights}
        if self.with_states and read.states is not None:
            outputs["states"] = read.states.view(count, len(self.offsets), -1)[:, 0]
        if self.with_states and read.context is not None:
            outputs["context"] = read.context
        return outputs
