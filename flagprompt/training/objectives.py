"""The losses that training minimises: the interface for one's own, and the default cross-entropy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from flagprompt.cloze import Batch, Record
from flagprompt.cloze.records import yes_scores
from flagprompt.models import Model

# Beta of the class-balanced loss (Cui et al., 2019). Rows of one label count less and less past 1 / (1 - beta) = 100.
_BETA = 0.99
_MARGIN = 1.0  # of PET's hinge loss


class Objective(nn.Module, ABC):
    """A training loss. Subclass it, write `forward`, and give an instance to `Trainer` or `Job.train_one`.

    It may have parameters of its own, such as a temperature, which are trained and checkpointed with the model's.
    Predictions come from the model's scores alone, so an objective that classifies with its parameters is an error.

    Attributes:
        only_shapes_loss: Set it to True on the class to turn that check off, for a head that is meant to be dropped.

    Examples:
        >>> from flagprompt import ClozeModel, Objective, Trainer, collate_strategy, load_task
        >>> class Brier(Objective):
        ...     def forward(self, model, batch):
        ...         probabilities = batch.label_scores(model(batch).scores).softmax(-1)  # [examples, labels]
        ...         return (probabilities - batch.targets(probabilities.device)).square().sum(), len(batch)
        >>> task = load_task("examples/tickets/task.toml")
        >>> model = ClozeModel.from_pretrained("FacebookAI/roberta-base")
        >>> rows, strategy = task.read("examples/tickets/train.csv"), collate_strategy(task, model.tokenizer)
        >>> predictor = Trainer(steps=2, objective=Brier()).train(model, rows, collate_fn=strategy)
        >>> [logged] = predictor.training["history"]
        >>> 0 <= logged["loss"] <= 2
        True
    """

    only_shapes_loss = False

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        objective = super().__new__(cls)
        # Resuming compares the constructor's arguments, since a parameter's starting value may be kept nowhere else.
        vars(objective)["_made_with"] = arguments, dict(sorted(settings.items()))
        return objective

    @property
    def is_built_in(self) -> bool:
        """Whether flagprompt defines it and all its submodules. If so, resuming compares its settings, not its code."""
        return all(type(module).__module__.startswith("flagprompt.") for module in self.modules())

    @abstractmethod
    def forward(self, model: Model, batch: Batch) -> tuple[Tensor, int | Tensor]:
        """Compute the summed loss of one micro-batch.

        The engine adds up the sums and the counts of all of a step's micro-batches and ranks, and minimises their
        ratio. For the split to change nothing, a row's loss must not depend on the other rows, and random draws must
        come from `batch.generator(record)`. Under ZeRO stage 3, every rank must call the model equally often, so call
        it once. The engine may call `forward` on a row again, as it does when memory runs out.

        Args:
            model: The model being trained. `model(batch).scores` is [examples, answers].
            batch: Some of the step's rows, encoded. `batch.label_scores(scores)` and `batch.targets(device)` are both
                [examples, labels].

        Returns:
            The sum of the losses, as a scalar tensor, and how many they are: `len(batch)` for a mean over rows, or
            the number of tokens for a mean over tokens.
        """


class LabelLoss(Objective):
    """The default loss: softmax cross-entropy over the labels, or binary cross-entropy in a multi-label task.

    A regression target is a soft label between the two label words. Where several choices are right, the loss is on
    the sum of their probabilities. If the PVP has `loss = "hinge"`, it is the hinge loss of Schick and Schütze (2021).

    Args:
        label_weights: A weight for each of the task's labels, in order, for a single-label task. By default, none.

    Examples:
        >>> from flagprompt import ClozeModel, LabelLoss, Trainer, collate_strategy, load_task
        >>> task = load_task("examples/tickets/task.toml")
        >>> first_label_twice = LabelLoss([2.0] + [1.0] * (len(task.labels) - 1))
        >>> model = ClozeModel.from_pretrained("FacebookAI/roberta-base")
        >>> rows, strategy = task.read("examples/tickets/train.csv"), collate_strategy(task, model.tokenizer)
        >>> predictor = Trainer(steps=2, objective=first_label_twice).train(model, rows, collate_fn=strategy)
        >>> [logged] = predictor.training["history"]
        >>> logged["loss"] > 0
        True
    """

    label_weights: Tensor | None  # [labels]

    def __init__(self, label_weights: Sequence[float] | None = None) -> None:
        super().__init__()
        self.register_buffer("label_weights", None if label_weights is None else torch.tensor(label_weights))

    @classmethod
    def balanced(cls, records: Sequence[Record]) -> Self:
        """Make the class-balanced loss (Cui et al., 2019), which weighs a label by 1 over its effective number of rows.

        With few rows, every label weighs the same in sum. With hundreds of rows a label, every row weighs the same.

        Args:
            records: The encoded training rows of a single-label task.

        Returns:
            A loss whose weights have a mean of 1 over these rows.
        """
        counts = torch.tensor([record.target for record in records]).sum(0)  # [labels]
        weights = 1 / (1 - _BETA ** counts.clamp(min=1))
        return cls((weights * counts.sum() / (weights @ counts)).tolist())

    @classmethod
    def usual(cls, records: Batch, balance: bool | None) -> Self:
        """Make the loss that `Trainer` uses when it is given none.

        Args:
            records: The encoded training rows.
            balance: The training option of that name.

        Returns:
            The balanced loss in a single-label task, unless `balance` is False. Otherwise the unweighted one.
        """
        return cls.balanced(records.records) if balance is not False and records.is_single_label else cls()

    def forward(self, model: Model, batch: Batch) -> tuple[Tensor, int]:
        """Return the sum of the rows' losses, and the number of rows."""
        return self.of_scores(model(batch).scores, batch), len(batch)

    def of_scores(self, answer_scores: Tensor, batch: Batch) -> Tensor:
        """Compute the loss from scores, for an objective that calls the model itself and adds a term of its own.

        Args:
            answer_scores: `model(batch).scores`, [examples, answers].
            batch: The rows that were scored.

        Returns:
            The sum of the rows' losses, as a scalar tensor.
        """
        scores = batch.label_scores(answer_scores)  # [examples, labels]
        log_probabilities, targets = scores.log_softmax(-1), batch.targets(scores.device)
        weights = batch.weights(scores.device)
        if batch.is_multi_label:
            scores = yes_scores(log_probabilities, scores.shape[1]) if batch.pvp.verbalizer else scores
            return functional.binary_cross_entropy_with_logits(scores, targets, weights, reduction="sum")
        weighted = weights * (targets if self.label_weights is None else targets * self.label_weights)
        if batch.pvp.loss == "hinge":
            return _hinge(scores, targets, weighted)
        if batch.is_choice:
            return -(weights * log_probabilities.masked_fill(targets == 0, -torch.inf).logsumexp(-1, True)).sum()
        return -(weighted * log_probabilities).sum()


def _hinge(scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The sum of the shortfalls from a margin between each right label and each wrong one. All are [examples, labels].

    A row's right labels share its weight.
    """
    rows, right = targets.nonzero(as_tuple=True)  # [pairs]
    shortfalls = (_MARGIN - scores[rows, right, None] + scores[rows]).relu()  # [pairs, labels]
    is_wrong = targets[rows] < targets[rows, right, None]
    return (shortfalls * is_wrong).sum(-1) @ (weights[rows, right] / targets.sum(-1)[rows])
