"""A soft verbalizer (WARP: Hambardzumyan et al., 2021): fine-tuning with a trained vector in place of label words.

As in OpenPrompt, a label's vector starts as the mean of its words' output embeddings.
"""

from flagprompt.cloze.records import Answer
from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.models.soft_verbalizer_model import SoftVerbalizerModel
from flagprompt.predictors.base import Predictor
from flagprompt.tasks import Example


def fit(job: Job) -> Predictor:
    model, strategy = job.one_cloze()
    if strategy.scores_what_follows:
        raise FlagpromptError(
            f"a soft verbalizer reads a left-to-right model at the blank, so it would never see the end of the pattern "
            f"{strategy.pvp.pattern!r}; pick a pattern that ends with {{mask}}"
        )
    [record] = strategy.encode([Example(dict.fromkeys(job.task.fields, "x"))])  # every row has the same answers
    words: list[list[Answer]] = [[] for _ in job.task.outcomes]
    for answer, label in zip(record.answers, record.answer_labels, strict=True):
        words[label].append(answer)
    return job.train_one(SoftVerbalizerModel.over(model, words), strategy)
