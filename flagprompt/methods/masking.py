"""Masked language modelling on copies of inputs, in the same forward pass as the batch that they came from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flagprompt.cloze import Batch, Record, TokenizerAdapter
from flagprompt.errors import FlagpromptError
from flagprompt.models import ClozeOutput, Model


class Corrupted(NamedTuple):
    """An input for masked language modelling."""

    ids: list[int]  # a whole input, some of whose tokens have been replaced
    originals: Mapping[int, int]  # by position, the tokens to be predicted


def require_masked(model: Model, what: str) -> None:
    if model.family.name != "masked":
        raise FlagpromptError(f"{what} needs a masked model, and {model.source.name} is {model.family.name}")


def maskable(tokenizer: TokenizerAdapter, ids: Sequence[int]) -> list[int]:
    """The positions of ordinary tokens."""
    commands = {command.id for command in tokenizer.commands.values()}
    return [position for position, token in enumerate(ids) if token >= 0 and token not in commands]


def score_with(model: Model, batch: Batch, copies: Sequence[Corrupted]) -> tuple[ClozeOutput, list[Tensor]]:
    """Run the batch and the masked copies together.

    Returns the model's output, whose first rows are the batch's, and for each copy the log-probabilities of its
    original tokens, [originals].
    """
    mask = model.tokenizer.get_command("MASK").id
    records, asked = list(batch.records), []
    for ids, originals in copies:
        blank = ids.index(mask)  # any one of its masks serves as the record's blank
        asked += [(len(records), position - blank) for position in originals]
        records.append(Record(ids[:blank], ids[blank + 1 :], ((mask,),), (0,), 1, None))
    output = model(batch.of(records), logits_at=asked)
    if not asked:
        return output, [output.scores.new_zeros(0) for _ in copies]
    tokens = torch.tensor([token for copy in copies for token in copy.originals.values()], device=output.logits.device)
    values = output.logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    return output, list(values.split([len(copy.originals) for copy in copies]))
