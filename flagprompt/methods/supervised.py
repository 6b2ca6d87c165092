"""Ordinary fine-tuning under a new classification head: the baseline, and the usual way for full training sets."""

from flagprompt.cloze import head_strategy
from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.models import HeadModel
from flagprompt.predictors.base import Predictor


def fit(job: Job) -> Predictor:
    if job.prompt.pattern or job.prompt.input_form != "auto":
        raise FlagpromptError("supervised uses no prompt; leave out --pattern and --input-form, or use finetune")
    model = HeadModel.from_pretrained(job.model_to_train(), job.task)
    return job.train_one(model, head_strategy(job.task, model.tokenizer, job.prompt.max_length))
