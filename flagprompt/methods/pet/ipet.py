"""iPET (Schick and Schütze, 2021): generations of PET's models, each trained on more rows labelled by the last."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.methods.pet.pet import distil
from flagprompt.methods.pet.teachers import Teachers, TeacherScores, merged
from flagprompt.predictors.base import Array, Predictor, log_softmax
from flagprompt.tasks import Example, Task


def fit(job: Job) -> Predictor:
    if len(job.pvps(job.cloze_model())) * job.settings.repetitions < 2:
        raise FlagpromptError("in ipet the models label rows for one another; give two patterns, or --repetitions 2")
    return distil(job, "ipet", _generations)


def _generations(teachers: Teachers) -> list[TeacherScores]:
    job, settings = teachers.job, teachers.job.settings
    lessons = teachers.generation(0)
    for number in range(1, settings.generations):
        generator = np.random.default_rng([job.options.seed, number])
        extra_rows = []
        for index in range(len(lessons)):
            # Never the model's own forerunner, whose mistakes it would only learn again.
            others = [*lessons[:index], *lessons[index + 1 :]]
            chosen = generator.choice(len(others), max(1, round(settings.teacher_share * len(others))), replace=False)
            scores, growth = merged([others[each] for each in chosen]), settings.growth**number
            extra_rows.append(grown(job.task, teachers.labelled, teachers.unlabeled, scores, growth, generator))
        lessons = teachers.generation(number, extra_rows, lessons)
    return lessons


def grown(
    task: Task,
    labelled: Sequence[Example],
    unlabeled: Sequence[Example],
    scores: Array,
    growth: float,
    generator: np.random.Generator,
) -> list[Example]:
    """The rows that make a training set `growth` times as large, with its labels' shares kept.

    Each is drawn in proportion to the probability of its predicted label. A label with too few such rows repeats them.
    """
    shares = np.exp(log_softmax(scores))
    guesses = [task.outcomes_of(row)[best] for row, best in zip(unlabeled, shares.argmax(axis=1), strict=True)]
    is_fixed = task.kind == "single-label"  # a choice's place in its row is no class
    kinds = Counter(row.label if is_fixed else None for row in labelled)
    rows = []
    for kind, count in kinds.items():
        fitting = np.flatnonzero([not is_fixed or guess == kind for guess in guesses])
        if len(fitting):
            wanted, weights = int(count * growth) - count, shares[fitting].max(axis=1)
            drawn = generator.choice(fitting, wanted % len(fitting), replace=False, p=weights / weights.sum())
            rows += [
                replace(unlabeled[index], label=guesses[index])
                for index in [*fitting] * (wanted // len(fitting)) + [*drawn]
            ]
    return rows
