"""Prompt-based fine-tuning: the whole model learns to fill the blank with the right label's words."""

from flagprompt.methods.job import Job
from flagprompt.predictors.base import Predictor


def fit(job: Job) -> Predictor:
    return job.train_one(*job.one_cloze())
