"""Prompt-based fine-tuning: the whole model learns to fill the blank with the right label's words."""

from flagprompt.cloze import collate_strategy
from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.models import ClozeModel
from flagprompt.predictors import Predictor


def fit(job: Job) -> Predictor:
    index, *others = job.prompt.pattern or (0,)
    if others:
        raise FlagpromptError("finetune trains through one pattern; give --pattern once")
    pvp = job.task.pvp(index)
    model = ClozeModel.from_pretrained(job.model, input_form=job.prompt.input_form)
    return job.train_one(model, collate_strategy(job.task, model.tokenizer, pvp, job.prompt.max_length))
