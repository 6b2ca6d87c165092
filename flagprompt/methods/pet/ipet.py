"""iPET (Schick and Schütze, 2021): generations of PET's models, each trained on more rows labelled by the last."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.methods.pet.pet import distil
from flagprompt.methods.pet.teachers import Teachers, TeacherScores, merged
from flagprompt.predictors.base import Array, Predictor, log_softmax
from flagprompt.tasks import Example, Task


def fit(job: Job) -> Predictor:
    settings = job.settings
    models = len(job.pvps(job.cloze_model())) * settings.repetitions
    if models < 2:
        raise FlagpromptError("in ipet the models label rows for one another; give two patterns, or --repetitions 2")
    if models == 2 and "teacher_share" in settings.changed():
        raise FlagpromptError("teacher_share has no effect on two models, as each has only the other to label its rows")
    most = max(_counts(job.task, [row for row in job.train if row.label is not None]).values(), default=0)
    if most and int(most * settings.growth ** (settings.generations - 1)) == most:
        raise FlagpromptError(f"growth {settings.growth:g} adds no row to so small a training set; raise it")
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

    Each is drawn in proportion to the probability of its label. A label with too few such rows repeats them.
    """
    logs, counts = log_softmax(scores), _counts(task, labelled)  # [unlabeled rows, outcomes]
    wanted = {kind: more for kind, count in counts.items() if (more := int(count * growth) - count)}
    if task.is_single_label:
        # A label that must borrow rows takes no more than its share of them.
        limits = [min(more, max(1, len(unlabeled) * counts[label] // len(labelled))) for label, more in wanted.items()]
        pools = _pools(logs, dict(zip(map(task.labels.index, wanted), limits, strict=True)))
    else:
        pools = [list(enumerate(logs.argmax(axis=1)))] * len(wanted)
    rows = []
    for pool, more in zip(pools, wanted.values(), strict=True):
        weights = np.maximum(np.exp([logs[pair] for pair in pool]), np.finfo(float).tiny)
        drawn = generator.choice(len(pool), more % len(pool), replace=False, p=weights / weights.sum())
        for row, outcome in pool * (more // len(pool)) + [pool[place] for place in drawn]:
            rows.append(replace(unlabeled[row], label=task.outcomes_of(unlabeled[row])[outcome]))
    return rows


def _counts(task: Task, labelled: Sequence[Example]) -> Counter[Any]:
    """The rows of each label. A choice's place in its row is no class, so those all count under None."""
    return Counter(row.label if task.is_single_label else None for row in labelled)


def _pools(logs: Array, limits: Mapping[int, int]) -> list[list[tuple[int, int]]]:
    """For each label in `limits`, the (row, label) pairs to draw from: the rows that are predicted to have it.

    A label that is never predicted takes up to its limit of the rows on which it is likeliest, as in the paper's iPET
    with no labelled rows. They leave the label that they had, unless it has no others.
    """
    pools: dict[int, list[int]] = defaultdict(list)
    guesses = logs.argmax(axis=1).tolist()
    for row, guess in enumerate(guesses):
        pools[guess].append(row)
    for label in sorted(limits.keys() - set(guesses)):
        likeliest = np.argsort(-logs[:, label], kind="stable").tolist()
        for row in likeliest:
            owner = pools[guesses[row]]
            if len(pools[label]) < limits[label] and len(owner) > 1 and row in owner:
                owner.remove(row)
                pools[label].append(row)
        pools[label] = pools[label] or likeliest[:1]
    return [[(row, label) for row in pools[label]] for label in limits]
