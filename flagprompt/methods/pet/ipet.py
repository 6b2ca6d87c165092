"""iPET (Schick and Schütze, 2021): self-training, in which each generation of teachers labels rows for the next."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flagprompt.errors import FlagpromptError
from flagprompt.methods.job import Job
from flagprompt.methods.pet.pet import distil
from flagprompt.methods.pet.teachers import Teachers, TeacherScores, ensemble_scores
from flagprompt.predictors.base import Array, Predictor, log_softmax
from flagprompt.tasks import Example, Task


def fit(job: Job) -> Predictor:
    settings = job.settings
    models = len(job.pvps(job.cloze_model())) * settings.repetitions
    if models < 2:
        raise FlagpromptError("in ipet the models label rows for one another; give two patterns, or --repetitions 2")
    if models == 2 and "teacher_share" in settings.changed():
        raise FlagpromptError("teacher_share has no effect on two models, as each has only the other to label its rows")
    most = max(_label_counts(job.task, [row for row in job.train if row.label is not None]).values(), default=0)
    if most and int(most * settings.growth ** (settings.generations - 1)) == most:
        raise FlagpromptError(f"growth {settings.growth:g} adds no row to so small a training set; raise it")
    return distil(job, "ipet", _generations)


def _generations(teachers: Teachers) -> list[TeacherScores]:
    """Train every generation, and give the last one's scores."""
    job, settings = teachers.job, teachers.job.settings
    results = teachers.generation(0)
    for number in range(1, settings.generations):
        generator = np.random.default_rng([job.options.seed, number])
        extra_rows = []
        for index in range(len(results)):
            # A model never learns from its own predecessor, whose mistakes it would only repeat.
            others = [*results[:index], *results[index + 1 :]]
            chosen = generator.choice(len(others), max(1, round(settings.teacher_share * len(others))), replace=False)
            scores, growth = ensemble_scores([others[each] for each in chosen]), settings.growth**number
            extra_rows.append(
                pseudo_labelled(job.task, teachers.labelled, teachers.unlabeled, scores, growth, generator)
            )
        results = teachers.generation(number, extra_rows, results)
    return results


def pseudo_labelled(
    task: Task,
    labelled: Sequence[Example],
    unlabeled: Sequence[Example],
    scores: Array,
    growth: float,
    generator: np.random.Generator,
) -> list[Example]:
    """Pseudo-labelled rows that make the training set `growth` times as large, with the same label proportions.

    `scores` is [unlabeled rows, outcomes]. A row is drawn in proportion to the probability of its predicted label. A
    label with too few such rows repeats them.
    """
    log_probs, counts = log_softmax(scores), _label_counts(task, labelled)  # [unlabeled rows, outcomes]
    wanted = {kind: more for kind, count in counts.items() if (more := int(count * growth) - count)}
    if task.is_single_label:
        # A label that is never predicted takes at most its share of the unlabeled rows.
        limits = [min(more, max(1, len(unlabeled) * counts[label] // len(labelled))) for label, more in wanted.items()]
        pools = _candidate_pools(log_probs, dict(zip(map(task.labels.index, wanted), limits, strict=True)))
    else:
        pools = [list(enumerate(log_probs.argmax(axis=1)))] * len(wanted)
    rows = []
    for pool, more in zip(pools, wanted.values(), strict=True):
        weights = np.maximum(np.exp([log_probs[pair] for pair in pool]), np.finfo(float).tiny)
        drawn = generator.choice(len(pool), more % len(pool), replace=False, p=weights / weights.sum())
        for row, outcome in pool * (more // len(pool)) + [pool[place] for place in drawn]:
            rows.append(replace(unlabeled[row], label=task.outcomes_of(unlabeled[row])[outcome]))
    return rows


def _label_counts(task: Task, labelled: Sequence[Example]) -> Counter[Any]:
    """How many rows each label has. A choice's position in its row is no class, so those all count under None."""
    return Counter(row.label if task.is_single_label else None for row in labelled)


def _candidate_pools(log_probs: Array, limits: Mapping[int, int]) -> list[list[tuple[int, int]]]:
    """For each label in `limits`, the (row, label) pairs to draw from: the rows that are predicted to have it.

    A label that is never predicted takes up to its limit of the rows on which it is likeliest, as in the paper's iPET
    with no labelled rows. Those rows leave their predicted label's pool, unless that would empty it.
    """
    pools: dict[int, list[int]] = defaultdict(list)
    predicted = log_probs.argmax(axis=1).tolist()
    for row, best in enumerate(predicted):
        pools[best].append(row)
    for label in sorted(limits.keys() - set(predicted)):
        likeliest = np.argsort(-log_probs[:, label], kind="stable").tolist()
        for row in likeliest:
            owner = pools[predicted[row]]
            if len(pools[label]) < limits[label] and len(owner) > 1 and row in owner:
                owner.remove(row)
                pools[label].append(row)
        pools[label] = pools[label] or likeliest[:1]
    return [[(row, label) for row in pools[label]] for label in limits]
