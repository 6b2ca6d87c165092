"""ADAPET (Tam et al., 2021): denser supervision from the same few rows, with no unlabeled text and one pattern."""

from dataclasses import replace
from random import Random

import torch
from torch import Tensor

from flagprompt.cloze import Batch, Record, TokenizerAdapter
from flagprompt.methods.job import Job
from flagprompt.methods.masking import Corrupted, maskable, require_masked, score_with
from flagprompt.models import Model
from flagprompt.models.families.layout import Term
from flagprompt.predictors.base import Predictor
from flagprompt.training import Objective

# The original code accumulates 16 rows in a step, and divides only this loss by 16.
_CONDITIONING_WEIGHT = 1 / 16


def fit(job: Job) -> Predictor:
    model, strategy = job.one_cloze()
    require_masked(model, "adapet")
    return job.train_one(model, strategy, AdapetLoss(job.settings.mask_ratio))


class AdapetLoss(Objective):
    """A weighted sum of two binary cross-entropies over the whole vocabulary, each a mean over its row's tokens.

    Decoupled labels: the right answer's tokens should be likely at the blank, and the others' unlikely. Label
    conditioning: with one answer filled in and some of the text masked, that text should be likely only if it is right.
    """

    def __init__(self, mask_ratio: float) -> None:
        super().__init__()
        self.mask_ratio = mask_ratio

    def extra_repr(self) -> str:
        return f"mask_ratio={self.mask_ratio}"

    def forward(self, model: Model, batch: Batch) -> tuple[Tensor, int]:
        drawn = [self.condition(model.tokenizer, batch, record) for record in batch.records if self.mask_ratio]
        output, masked_log_probs = score_with(model, replace(batch, single_token=False), [copy for copy, _ in drawn])
        assert output.token_scores is not None
        values, terms = output.token_scores
        losses = [
            _CONDITIONING_WEIGHT * _binary_cross_entropy(own, [is_right] * len(own))
            for own, (_, is_right) in zip(masked_log_probs, drawn, strict=True)
        ]
        for example, record in enumerate(batch.records):
            own = {index: term for index, term in enumerate(terms) if term.example == example}
            targets = _token_targets(batch, record, own)
            losses.append(_binary_cross_entropy(values[list(targets)], list(targets.values())))
        return torch.stack(losses).sum(), len(batch)

    def condition(self, tokenizer: TokenizerAdapter, batch: Batch, record: Record) -> tuple[Corrupted, bool]:
        """The input with a random answer filled in and some of the rest masked; and whether the answer is right."""
        generator: Random = batch.generator(record)
        targets = answer_targets(batch, record)
        index = generator.choice(list(targets))
        ids = [*record.before, *record.answers[index], *record.after]
        answer = range(len(record.before), len(ids) - len(record.after))
        positions = [position for position in maskable(tokenizer, ids) if position not in answer] or list(answer)
        count = max(1, int(generator.random() * self.mask_ratio * len(positions)))
        originals = {position: ids[position] for position in generator.sample(positions, count)}
        mask = tokenizer.get_command("MASK").id
        masked = [mask if position in originals else token for position, token in enumerate(ids)]
        return Corrupted(masked, originals), targets[index]


def answer_targets(batch: Batch, record: Record) -> dict[int, bool]:
    """Whether each answer is right, by its index.

    If several choices share the right label, as WSC's other noun phrases do, they are left out: none is known to be
    the right one.
    """
    assert record.target is not None
    labels = record.answer_labels
    targets = {index: record.target[label] > 0 for index, label in enumerate(labels)}
    is_shared = [batch.is_choice and labels.count(label) > 1 for label in labels]
    return {index: is_right for index, is_right in targets.items() if not (is_right and is_shared[index])}


def _token_targets(batch: Batch, record: Record, terms: dict[int, Term]) -> dict[int, bool]:
    """Whether each answer token is right. One that a right answer has in the same place is never counted as wrong."""
    targets = answer_targets(batch, record)
    right = {(term.slot[1], term.token) for term in terms.values() if targets.get(term.answer)}
    return {
        index: targets[term.answer]
        for index, term in terms.items()
        if term.answer in targets and (targets[term.answer] or (term.slot[1], term.token) not in right)
    }


def _binary_cross_entropy(log_probabilities: Tensor, are_right: list[bool]) -> Tensor:
    log_complements = torch.log(-torch.expm1(log_probabilities.clamp(max=-1e-7)))
    is_right = torch.tensor(are_right, dtype=torch.bool, device=log_probabilities.device)
    return -torch.where(is_right, log_probabilities, log_complements).sum() / max(len(are_right), 1)
