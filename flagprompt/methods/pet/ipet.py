"""iPET (Schick and Schütze, 2021): self-training, in which each generation of teachers labels rows for the next."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.methods.pet.no_labels import check_without_labels, even_quotas, likeliest_rows
from flagprompt.methods.pet.pet import teach
from flagprompt.methods.pet.teachers import Teachers, TeacherScores, ensemble_of
from flagprompt.predictors.base import Array, Predictor, log_softmax
from flagprompt.tasks import Example, Task
from flagprompt.tasks.data.training_rows import training_rows

# From the log-probabilities, [rows, labels], and the quota of each label's index, to the rows that each draws from.
Pools = Callable[[Array, Mapping[int, int]], Mapping[int, list[int]]]


def fit(job: Job) -> Predictor:
    task, settings = job.task, job.settings
    # Training rows of which none has a label stay an error, as their labels' column may have been missed.
    labelled = training_rows(task, job.train, is_rest_used=True) if job.train else []
    if not labelled:
        check_without_labels(job)
    models = len(job.pvps(job.cloze_model())) * settings.repetitions
    if models < 2:
        raise FlagpromptError("in ipet the models label rows for one another; give two patterns, or --repetitions 2")
    if models == 2 and "teacher_share" in settings.changed():
        raise FlagpromptError("teacher_share has no effect on two models, as each has only the other to label its rows")
    first, last = 0 if labelled else 1, settings.generations - 1  # the generations that are trained
    if first < last and quotas_of(task, labelled, settings.growth, first) == quotas_of(
        task, labelled, settings.growth, last
    ):
        raise FlagpromptError(f"growth {settings.growth:g} adds no row to so small a training set; raise it")
    return teach(job, "ipet", labelled, _generations)


def _generations(teachers: Teachers) -> list[TeacherScores]:
    """Train every generation, and give the last one's scores."""
    job, settings = teachers.job, teachers.job.settings
    results = teachers.generation(0, is_last=False)
    for number in range(1, settings.generations):
        generator = np.random.default_rng([job.options.seed, number])
        quotas = quotas_of(job.task, teachers.labelled, settings.growth, number)
        pools = likeliest_rows if number == 1 and not teachers.labelled else predicted_rows
        extra_rows = []
        for index in range(len(results)):
            # A model never learns from its own predecessor, whose mistakes it would only repeat.
            others = [*results[:index], *results[index + 1 :]]
            chosen = generator.choice(len(others), max(1, round(settings.teacher_share * len(others))), replace=False)
            scores = ensemble_of([others[each] for each in chosen]).scores
            extra_rows.append(pseudo_labelled(job.task, teachers.unlabeled, scores, quotas, pools, generator))
        results = teachers.generation(number, extra_rows, is_last=number == settings.generations - 1)
    return results


def quotas_of(task: Task, labelled: Sequence[Example], growth: float, generation: int) -> dict[Any, int]:
    """How many pseudo-labelled rows each label gets, so that the training set grows with its proportions kept.

    A choice's position in its row is no class, so those all count under None.
    """
    if not labelled:
        return even_quotas(task, growth ** (generation - 1))
    counts = Counter(row.label if task.is_single_label else None for row in labelled)
    return {label: more for label, count in counts.items() if (more := int(count * growth**generation) - count)}


def pseudo_labelled(
    task: Task,
    unlabeled: Sequence[Example],
    scores: Array,
    quotas: Mapping[Any, int],
    pools: Pools,
    generator: np.random.Generator,
) -> list[Example]:
    """Fill each label's quota from its pool. `scores` is [unlabeled rows, outcomes].

    A row is drawn in proportion to the probability of that label. A label with too few rows repeats them.
    """
    log_probs = log_softmax(scores)
    if task.is_single_label:
        by_label = pools(log_probs, {task.labels.index(label): quota for label, quota in quotas.items()})
        candidates = [[(row, label) for row in rows] for label, rows in by_label.items()]
    else:
        candidates = [list(enumerate(log_probs.argmax(axis=1)))] * len(quotas)
    rows = []
    for pool, quota in zip(candidates, quotas.values(), strict=True):
        weights = np.maximum(np.exp([log_probs[pair] for pair in pool]), np.finfo(float).tiny)
        drawn = generator.choice(len(pool), quota % len(pool), replace=False, p=weights / weights.sum())
        for row, outcome in pool * (quota // len(pool)) + [pool[place] for place in drawn]:
            rows.append(replace(unlabeled[row], label=task.outcomes_of(unlabeled[row])[outcome]))
    return rows


def predicted_rows(log_probs: Array, quotas: Mapping[int, int]) -> dict[int, list[int]]:
    """For each label, the rows that are predicted to have it.

    A label that is never predicted takes the rows on which it is likeliest, up to its share of them all. Those rows
    leave their predicted label's pool, unless that would empty it.
    """
    pools: dict[int, list[int]] = defaultdict(list)
    predicted = log_probs.argmax(axis=1).tolist()
    for row, best in enumerate(predicted):
        pools[best].append(row)
    for label in sorted(quotas.keys() - set(predicted)):
        limit = min(quotas[label], max(1, len(predicted) * quotas[label] // sum(quotas.values())))
        likeliest = np.argsort(-log_probs[:, label], kind="stable").tolist()
        for row in likeliest:
            owner = pools[predicted[row]]
            if len(pools[label]) < limit and len(owner) > 1 and row in owner:
                owner.remove(row)
                pools[label].append(row)
        pools[label] = pools[label] or likeliest[:1]
    return {label: pools[label] for label in quotas}
