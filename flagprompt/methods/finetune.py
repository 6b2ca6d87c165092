"""Prompt-based fine-tuning: the whole model learns to fill the blank with the right label's words."""

from flagprompt.cloze import collate_strategy
from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.methods.prompts import with_written_pvps
from flagprompt.models import ClozeModel
from flagprompt.predictors.base import Predictor


def fit(job: Job) -> Predictor:
    index, *others = job.prompt.pattern or (0,)
    if others:
        raise FlagpromptError("finetune trains through one pattern; give --pattern once")
    model = ClozeModel.from_pretrained(job.model_to_train(), input_form=job.prompt.input_form)
    task = with_written_pvps(job.task, model.tokenizer.form)
    return job.train_one(model, collate_strategy(task, model.tokenizer, index, job.prompt.max_length))
