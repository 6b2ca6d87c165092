"""What training minimises."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from flagprompt.cloze import Batch, Record
from flagprompt.cloze.records import yes_scores
from flagprompt.models import Model

# A label's rows count for less and less as they pass 1 / (1 - this) = 100 (Cui et al., 2019).
_OVERLAP = 0.99


class Objective(nn.Module, ABC):
    """A loss. Parameters of its own are trained and checkpointed with the model's, but play no part in predictions.

    One that classifies with them is therefore an error, unless it sets `only_shapes_loss`.
    """

    only_shapes_loss = False

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        objective = super().__new__(cls)
        # Part of its identity, since a parameter's starting value may be nowhere else.
        vars(objective)["_made_with"] = arguments, dict(sorted(settings.items()))
        return objective

    @property
    def is_built_in(self) -> bool:
        return all(type(module).__module__.startswith("flagprompt.") for module in self.modules())

    @abstractmethod
    def forward(self, model: Model, batch: Batch) -> tuple[Tensor, int | Tensor]:
        """The sum of the batch's losses, and how many there are.

        The engine divides by the count over the whole step, so the way in which a step is split changes nothing.
        """


class LabelLoss(Objective):
    """Cross-entropy over the labels, or in a multi-label task, over each label's yes and no.

    A regression target is a mix of the two label words. Where several choices are right, their probabilities add up.
    """

    label_weights: Tensor | None  # [labels]

    def __init__(self, label_weights: Sequence[float] | None = None) -> None:
        super().__init__()
        self.register_buffer("label_weights", None if label_weights is None else torch.tensor(label_weights))

    @classmethod
    def balanced(cls, records: Sequence[Record]) -> Self:
        """Labels with few rows weigh the same in sum. With hundreds of rows each, every row weighs the same."""
        counts = torch.tensor([record.target for record in records]).sum(0)
        weights = 1 / (1 - _OVERLAP ** counts.clamp(min=1))
        return cls((weights * counts.sum() / (weights @ counts)).tolist())

    @classmethod
    def usual(cls, records: Batch, balance: bool | None) -> Self:
        return cls.balanced(records.records) if balance is not False and records.is_single_label else cls()

    def forward(self, model: Model, batch: Batch) -> tuple[Tensor, int]:
        return self.of_scores(model(batch).scores, batch), len(batch)

    def of_scores(self, answer_scores: Tensor, batch: Batch) -> Tensor:
        """The sum of the rows' losses."""
        scores = batch.label_scores(answer_scores)  # [examples, labels]
        log_probabilities, targets = scores.log_softmax(-1), batch.targets(scores.device)
        if batch.is_multi_label:
            scores = yes_scores(log_probabilities, scores.shape[1]) if batch.pvp.verbalizer else scores
            return functional.binary_cross_entropy_with_logits(scores, targets, reduction="sum")
        if batch.is_choice:
            return -log_probabilities.masked_fill(targets == 0, -torch.inf).logsumexp(-1).sum()
        if self.label_weights is not None:
            targets = targets * self.label_weights
        return -(targets * log_probabilities).sum()
