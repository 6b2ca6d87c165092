"""HeadModel: a pretrained network under an ordinary classification head."""

from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from flagprompt.cloze import Batch, Record, TokenizerAdapter
from flagprompt.cloze.records import sent
from flagprompt.errors import FlagpromptError, located
from flagprompt.io.cells import as_text
from flagprompt.models.base import ClozeOutput, Model
from flagprompt.models.families import find_family
from flagprompt.models.families.layout import Shape
from flagprompt.models.families.masked import encoder_inputs
from flagprompt.models.loading import check_files, check_none_missing, load_network
from flagprompt.tasks import Task
from flagprompt.utils.hub import fetch


class HeadModel(Model):
    """A pretrained model under an ordinary classification head, with no pattern and no blank.

    The method `supervised` trains one, and so can PET for its student. The head has one output for each label. For a
    choice task it has a single output, which scores each choice in a row of its own.

    Examples:
        >>> from flagprompt import load_task
        >>> task = load_task("examples/tickets/task.toml")
        >>> model = HeadModel.from_pretrained("FacebookAI/roberta-base", task)
        >>> model.network.config.id2label
        {0: 'billing', 1: 'delivery', 2: 'bug', 3: 'praise'}
    """

    kind = "head"
    _must_have_head = False

    @classmethod
    def from_pretrained(
        cls, name: str | Path, task: Task, *, revision: str | None = None, trained: bool = False
    ) -> Self:
        """Read a model's config and tokenizer. Its weights are loaded when they are first needed.

        Args:
            name: A hub name or a folder.
            task: The task, whose labels size the head.
            revision: A branch, tag or commit on the hub.
            trained: Whether the checkpoint must already have such a head. If not, a missing one starts at random.

        Returns:
            The model, in evaluation mode.

        Raises:
            FlagpromptError: If the model can't be found, or its family takes no classification head.
        """
        with located(name):
            source = fetch(name, revision)
            check_files(source.folder)
            family = find_family(source.folder)
            if not family.has_classifier:
                kind = family.config.model_type
                raise FlagpromptError(f"{kind} models take no classification head; use the method finetune")
            vocabulary = family.vocabulary(source.folder)
            form = family.plain_form(vocabulary)
        model = cls(source, family, TokenizerAdapter(vocabulary, form))
        model._must_have_head = trained
        names = ["score"] if task.is_choice else [as_text(label) for label in task.outcomes]
        family.config.id2label = dict(enumerate(names))
        family.config.label2id = {name: index for index, name in enumerate(names)}
        if form.left_to_right:
            # Such a head reads the last token that is not padding.
            family.text_config.pad_token_id = model.tokenizer.get_command("PAD").id
        return model

    def _load(self) -> nn.Module:
        network: Any
        network, missing = load_network(AutoModelForSequenceClassification, self.source.folder, self.family.config)
        if not self._must_have_head:
            missing = [
                name for name in missing if name.startswith(f"{network.base_model_prefix}.") and "pooler" not in name
            ]
        check_none_missing(missing)
        self.family.prepare(network)
        self._fit_embeddings(network)
        return network

    def shape(self, batch: Batch, record: Record) -> Shape:
        rows = _rows(batch, record)
        return Shape(len(rows), max(map(len, rows)))

    def forward(self, batch: Batch, states: bool = False) -> ClozeOutput:
        """Score every label, or every choice, of every record.

        Args:
            batch: Examples that were encoded for a head.
            states: Must be false, since there is no blank to give states at.

        Returns:
            An output whose `scores` are the head's logits, [examples, labels] or [examples, choices].
        """
        if states:
            raise FlagpromptError("a model under a classification head has no blank, and so no states there")
        rows = [row for record in batch.records for row in _rows(batch, record)]
        inputs = encoder_inputs(rows, self.tokenizer, self.family.config)
        network = self.network
        inputs = {name: sent(tensor, self.hardware.device) for name, tensor in inputs.items()}
        scores = self._run(lambda: network(**inputs).logits).float()
        if batch.is_choice:
            by_example = scores[:, 0].split([len(record.answers) for record in batch.records])
            scores = torch.nn.utils.rnn.pad_sequence(list(by_example), batch_first=True)
        return ClozeOutput.of(batch, scores)


def _rows(batch: Batch, record: Record) -> list[list[int]]:
    answers = record.answers if batch.is_choice else [()]
    return [[*record.before, *answer, *record.after] for answer in answers]
