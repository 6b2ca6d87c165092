"""Ordinary fine-tuning under a new classification head: the baseline, and the usual way for full training sets."""

from flagprompt.cloze import head_strategy
from flagprompt.methods.job import Job
from flagprompt.models import HeadModel
from flagprompt.options import DEFAULT_MODEL
from flagprompt.predictors.base import Predictor


def fit(job: Job) -> Predictor:
    model = HeadModel.from_pretrained(job.model or DEFAULT_MODEL, job.task)
    return job.train_one(model, head_strategy(job.task, model.tokenizer, job.prompt.max_length))
