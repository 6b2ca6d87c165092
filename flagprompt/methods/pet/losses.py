"""The auxiliary language modelling loss of PET's teachers (Schick and Schütze, 2021)."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from flagprompt.cloze import Batch, Record, TokenizerAdapter
from flagprompt.methods.masking import Corrupted, maskable, score_with
from flagprompt.models import Model
from flagprompt.training import LabelLoss, Objective

_UNLABELED_A_ROW = 3
# As in BERT: the share of the tokens to predict, and of those, the shares that are masked and that are randomised.
_PREDICTED, _MASKED, _SWAPPED = 0.15, 0.8, 0.1


class WithLanguageModelling(Objective):
    """(1 - alpha) times the labels' loss, plus alpha times masked language modelling on unlabeled rows."""

    def __init__(self, labels: LabelLoss, unlabeled: Sequence[Record], alpha: float) -> None:
        super().__init__()
        self.labels, self.unlabeled, self.alpha = labels, unlabeled, alpha

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, unlabeled={len(self.unlabeled)}"

    def forward(self, model: Model, batch: Batch) -> tuple[Tensor, int]:
        output, masked_log_probs = score_with(model, batch, self.corrupt(model.tokenizer, batch))
        width = max(len(record.answers) for record in batch.records)
        language = torch.stack([-own.sum() / max(len(own), 1) for own in masked_log_probs]).sum() / _UNLABELED_A_ROW
        labels = self.labels.of_scores(output.scores[: len(batch), :width], batch)
        return (1 - self.alpha) * labels + self.alpha * language, len(batch)

    def corrupt(self, tokenizer: TokenizerAdapter, batch: Batch) -> list[Corrupted]:
        """For each of the batch's rows, a few unlabeled rows with random tokens masked."""
        generators = map(batch.generator, batch.records)
        return [
            _corrupted(tokenizer, generator.choice(self.unlabeled), generator)
            for generator in generators
            for _ in range(_UNLABELED_A_ROW)
        ]


def _corrupted(tokenizer: TokenizerAdapter, record: Record, generator: Random) -> Corrupted:
    """BERT's masking of one row. The blank stays a mask, and nothing is predicted for it."""
    mask = tokenizer.get_command("MASK").id
    ids = [*record.before, mask, *record.after]
    positions = maskable(tokenizer, ids)
    originals = {at: ids[at] for at in generator.sample(positions, round(_PREDICTED * len(positions) + 0.49))}
    for position in originals:
        draw = generator.random()
        if draw < _MASKED + _SWAPPED:
            ids[position] = mask if draw < _MASKED else generator.randrange(tokenizer.vocabulary.size)
    return Corrupted(ids, originals)
