"""T-Few (Liu et al., 2022): IA3, trained with a language-model, an unlikelihood and a length-normalised loss."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flagprompt.cloze import Batch, collate_strategy
from flagprompt.methods.adapet import answer_targets
from flagprompt.methods.job import Job
from flagprompt.models import Model
from flagprompt.options import TrainingOptions
from flagprompt.parallel.config import Config
from flagprompt.predictors.base import Predictor
from flagprompt.tasks import PVP
from flagprompt.training import LabelLoss, Objective

_STEPS, _BATCH_SIZE, _LR, _WARMUP = 1000, 8, 3e-3, 0.06  # the paper's


def fit(job: Job) -> Predictor:
    model, strategy = job.one_cloze()
    # Only the PVP's text is used, since the paper has its own loss, and ranks answers by their mean log-probability.
    given = strategy.pvp
    pvp = PVP(
        given.pattern, given.verbalizer, "mean", list_options=given.list_options, demonstrations=given.demonstrations
    )
    strategy = collate_strategy(job.task, model.tokenizer, pvp, job.prompt.max_length)
    rows = [row for row in job.train if row.label is not None]
    weights = LabelLoss.usual(strategy(rows), job.options.balance).label_weights if rows else None
    job = replace(job, options=with_papers_defaults(job.options, len(rows)))
    return job.train_one(model, strategy, TFewLoss(None if weights is None else weights.tolist()))


def with_papers_defaults(options: TrainingOptions, rows: int) -> TrainingOptions:
    """The paper's settings, wherever neither the options nor their DeepSpeed config has one."""
    config = Config.load(options.deepspeed_config)
    given = config.as_options(options) | options.changed()
    usual: dict[str, Any] = {"peft": "ia3", "batch_size": _BATCH_SIZE, "weight_decay": 0.0}
    if options.peft in (None, "ia3"):
        usual["lr"] = _LR
    if options.epochs is None:
        usual["steps"] = max(_STEPS, math.ceil(rows / given.get("batch_size", _BATCH_SIZE)))  # no row goes unseen
    if config.scheduler(options) is None:
        usual["warmup"] = _WARMUP
    return replace(options, **{name: value for name, value in usual.items() if name not in given})


class TFewLoss(Objective):
    """For each row, the sum of three losses. With p a token's probability over the whole vocabulary, they are:

    - language model: the mean of -log p over the right answer's tokens;
    - unlikelihood: the mean of -log(1 - p) over all the wrong answers' tokens;
    - length-normalised: the cross-entropy over the answers' mean log p.
    """

    label_weights: Tensor | None  # [labels]; a row's loss is multiplied by its label's

    def __init__(self, label_weights: Sequence[float] | None = None) -> None:
        super().__init__()
        self.register_buffer("label_weights", None if label_weights is None else torch.tensor(label_weights))

    def forward(self, model: Model, batch: Batch) -> tuple[Tensor, int]:
        output = model(replace(batch, single_token=False))
        values, terms = output.token_scores
        indices = defaultdict(list)  # of each answer's terms, in order
        for index, term in enumerate(terms):
            indices[term.example, term.answer].append(index)
        weights = values.new_zeros(2, len(batch), len(terms), device="cpu")  # of wrong and of right tokens
        for example, record in enumerate(batch.records):
            for answer, is_right in answer_targets(batch, record).items():
                # Any later terms are the text after the blank, which a left-to-right model scores too.
                weights[int(is_right), example, indices[example, answer][: len(record.answers[answer])]] = 1
        wrong, right = (weights / weights.sum(-1, keepdim=True).clamp(min=1)).to(values.device)
        log_complements = torch.log(-torch.expm1(values.clamp(max=-1e-7)))
        targets, log_shares = batch.targets(values.device), batch.label_scores(output.scores).log_softmax(-1)
        log_right_share = log_shares.masked_fill(targets == 0, -torch.inf).logsumexp(-1)
        losses = -(right * values).sum(-1) - (wrong * log_complements).sum(-1) - log_right_share  # [examples]
        if self.label_weights is not None:
            losses = losses * (targets * self.label_weights).sum(-1)
        return losses.sum(), len(batch)
