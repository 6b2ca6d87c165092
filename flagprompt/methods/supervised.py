"""Ordinary fine-tuning under a new classification head: the baseline, and the usual way for full training sets."""

from flagprompt.cloze import CollateStrategy, head_strategy
from flagprompt.methods.job import Job
from flagprompt.models import HeadModel, Model
from flagprompt.options import DEFAULT_MODEL
from flagprompt.predictors.base import Predictor


def fit(job: Job) -> Predictor:
    return job.train_one(*new_head(job))


def new_head(job: Job) -> tuple[Model, CollateStrategy]:
    """The job's model under an untrained classification head, and its collate strategy."""
    model = HeadModel.from_pretrained(job.model or DEFAULT_MODEL, job.task)
    return model, head_strategy(job.task, model.tokenizer, job.prompt.max_length)
