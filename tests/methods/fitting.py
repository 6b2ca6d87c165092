"""What the methods' tests share."""

from flagprompt import (
    Example,
    MethodOptions,
    PromptOptions,
    ScoringOptions,
    TrainingOptions,
    fit,
)
from samples import (
    reviews,
    two_patterns,
)

ROWS, TEXTS = reviews(12), [Example(row.fields) for row in reviews(36)[12:]]


EXACT = ScoringOptions(precision="fp32")


def train(model, method, task=None, rows=ROWS, unlabeled=(), dev=None, **given):
    given = {"steps": 2, "lr": 3e-3, "precision": "fp32"} | given
    groups = {"prompt": PromptOptions, "settings": MethodOptions, "options": TrainingOptions}
    options = {name: group.picked(given) for name, group in groups.items()}
    return fit(task or two_patterns(), rows, method=method, model=model, unlabeled=unlabeled, dev=dev, **options)


def accuracy(predictor, rows=ROWS):
    return predictor.evaluate(rows).metrics["accuracy"]
