"""auto with labelled rows: extract features, cross-fit the base learners, stack them, and build the head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.sparse import csr_array

from flagprompt.methods.auto.advice import labelling_advice
from flagprompt.methods.auto.base_learners import BaseLearner, fit_learners
from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.estimate import cross_validate
from flagprompt.methods.auto.features import FeaturesByModel, concatenated, extract, name_embeddings
from flagprompt.methods.auto.folds import Folds
from flagprompt.methods.auto.routing import rows_of_main_head, stacked_predictor
from flagprompt.methods.auto.rows import within_budget
from flagprompt.methods.auto.self_training import is_better, self_trained, with_real_shares
from flagprompt.methods.auto.stacking import (
    LearnersByModel,
    Stack,
    fit_stack,
    has_room_to_gain,
    select_stack,
    with_order,
)
from flagprompt.methods.job import Job
from flagprompt.predictors.base import Array
from flagprompt.predictors.explaining.heads import record_origins
from flagprompt.predictors.head import FEWEST_OOD_ROWS, Head, centroid_distances, ood_features
from flagprompt.predictors.stacked import StackedPredictor
from flagprompt.predictors.training_record import ChosenModel
from flagprompt.predictors.windows import Windowed
from flagprompt.tasks import Example
from flagprompt.utils.reporting import log

# With twice as many rows, the first this many decide which models are worth running on the rest.
_PILOT_ROWS = 600
# In these features, rows of an unknown label lie far from the known labels' centroids.
_OOD_FEATURES = ("states", "embedding")
# With no student to teach, the unlabeled rows get these shares of the time. A language model's rows cost most.
_SHARE_FOR_ENCODERS, _SHARE_FOR_A_CLOZE = 0.5, 0.15
_MOST_PSEUDO_LABELS = 2_000_000  # rows times labels


@dataclass(frozen=True)
class Teacher:
    """A fitted run, with what a faster first stage can be made from."""

    predictor: StackedPredictor
    stack: Stack
    rows: Sequence[Example]
    folds: Folds
    features: FeaturesByModel
    unlabeled: Sequence[Example]  # those that its models have read
    unlabeled_features: FeaturesByModel
    alone: Callable[[Candidate], tuple[StackedPredictor, Stack]]  # fits a run on one model


def learn(
    job: Job, rows: Sequence[Example], unlabeled: Sequence[Example], candidates: list[Candidate], teaches: bool
) -> Teacher:
    """`rows` are those of `labelled_rows`, in its order. If it `teaches`, it reads the unlabeled rows for a student."""
    names_of = cache(partial(name_embeddings, job))

    def cross_fit(features: FeaturesByModel, folds: Folds) -> dict[Candidate, list[BaseLearner]]:
        calibrate = job.prompt.calibrate is not False
        return {each: fit_learners(features[each], folds, names_of(each), calibrate) for each in features}

    folds = Folds.stratified(job.task, rows)
    pilot = rows if len(rows) < 2 * _PILOT_ROWS else rows[:_PILOT_ROWS]
    pilot_folds = Folds.stratified(job.task, pilot)
    features = extract(job, [each for each in candidates if each.is_cloze or each.is_required], pilot)
    by_model = cross_fit(features, pilot_folds)
    if not by_model or has_room_to_gain(by_model, pilot_folds):
        more = extract(job, [each for each in candidates if each not in features], pilot)
        features, by_model = features | more, by_model | cross_fit(more, pilot_folds)
    if len(pilot) < len(rows):
        rest = extract(job, select_stack(by_model, pilot_folds).candidates, rows[len(pilot) :])
        features = {each: concatenated([features[each], rest[each]]) for each in rest}
        by_model = cross_fit(features, folds)
    stack = select_stack(by_model, folds)
    advice = labelling_advice(job.task, rows, folds, stack, features, cross_fit)

    estimate, stack = cross_validate(job.task, rows, by_model, folds), with_order(stack, job.task.label_values, folds)
    if not teaches:
        share = _SHARE_FOR_A_CLOZE if stack.candidates[0].is_cloze else _SHARE_FOR_ENCODERS
        unlabeled = within_budget(unlabeled, share) if job.task.is_single_label else []
    seen = extract(job, stack.candidates, unlabeled) if unlabeled else {}
    # What a model makes of a language that it can't read must not become a pseudo-label, or count in the shares.
    usable = rows_of_main_head(stack.candidates, unlabeled)
    read = {each: {name: feature.of_rows(usable) for name, feature in seen[each].items()} for each in seen}
    needs_shares = len(usable) > 0 and job.task.is_single_label
    is_affordable = len(rows) <= 2 * len(usable) <= 2 * _MOST_PSEUDO_LABELS / len(folds.counts)
    if needs_shares and is_affordable and not job.task.is_pair:
        heads = self_trained(stack, by_model, features, read, folds, names_of)
        if is_better(fit_stack(heads, folds), stack, folds, len(usable)):
            by_model, needs_shares = by_model | heads, False  # their pseudo-labels had the shares
        else:
            log.info("self-training on the unlabeled rows did not help in cross-validation, so it is left out")

    def stack_on(chosen: Sequence[Candidate]) -> Stack:
        own = with_order(fit_stack({each: by_model[each] for each in chosen}, folds), job.task.label_values, folds)
        return with_real_shares(own, by_model, read) if needs_shares and read.keys() >= set(chosen) else own

    def head_on(chosen: Sequence[Candidate]) -> Head:
        own = stack if chosen == stack.candidates else stack_on(chosen)
        return _build_head(own, stack.candidates, by_model, features, folds)

    def alone(candidate: Candidate) -> tuple[StackedPredictor, Stack]:
        if candidate not in features:
            features.update(more := extract(job, [candidate], rows))
            by_model.update(cross_fit(more, folds))
        own = stack_on([candidate])
        return stacked_predictor(job, [candidate], lambda kept: _build_head(own, kept, by_model, features, folds)), own

    stack = stack_on(stack.candidates) if seen else stack
    predictor = stacked_predictor(job, stack.candidates, head_on)
    record_origins(predictor.head, rows, [features[each] for each in stack.candidates])
    kept = {each.model_name for each in stack.candidates}
    predictor.training = {
        "chose": _summary(stack, by_model),
        "left_out": sorted({each.model_name for each in candidates} - kept),
        "estimate": estimate,
        **advice,
    }
    return Teacher(predictor, stack, rows, folds, features, unlabeled, seen, alone)


def _build_head(
    stack: Stack, kept: list[Candidate], by_model: LearnersByModel, features: FeaturesByModel, folds: Folds
) -> Head:
    """The weighted learners as one head, with out-of-distribution statistics from the out-of-fold scores.

    `kept` are all the run's models, by whose order the terms are named.
    """
    bias = stack.offset + sum(weight * learner.bias for learner, weight in stack.weights.items())
    head = Head({}, bias, ordinal=stack.ordinal)
    scores, testable = stack.held_out(), folds.validation.testable
    detects_ood = not folds.is_regression and testable.sum() >= FEWEST_OOD_ROWS
    distances = {}
    for candidate in stack.candidates:
        for learner in by_model[candidate]:
            name = f"{kept.index(candidate)}.{learner.feature}"
            weights = learner.term.weights * np.float32(stack.weights[learner])
            term = head.terms[name] = replace(learner.term, weights=weights)
            term.calibration = stack.weights[learner] * learner.bias
            if detects_ood and learner.feature in _OOD_FEATURES:
                feature = features[candidate][learner.feature]
                scaled = feature.holding(term.scaled(feature.values))
                term.centroids = _centroids(scaled.mean(), folds.targets)
                distances[name] = _held_out_distances(scaled, folds, scores.argmax(axis=1))
    if detects_ood:
        head.calibrate_ood(ood_features(scores, [distances[name] for name in sorted(distances)])[testable])
    return head


def _centroids(scaled: Array, targets: csr_array) -> Array:
    """[labels, width]"""
    return targets.T @ scaled / np.maximum(targets.sum(axis=0), 1)[:, None]


def _held_out_distances(scaled: Windowed, folds: Folds, predicted: Array) -> Array:
    """[validated rows]: the squared distance of each to its predicted label's centroid in the other folds."""
    distances, rows, means = np.zeros(len(predicted)), folds.validation.rows, scaled.mean()
    for in_fold, validated in folds:
        centroids = _centroids(means[~in_fold], folds.targets[~in_fold])
        distances[validated] = centroid_distances(scaled.of_rows(rows[validated]), centroids[predicted[validated]])
    return distances


def _summary(stack: Stack, by_model: LearnersByModel) -> list[ChosenModel]:
    """Each model that was kept, with its learners' shares of the standard deviation of the scores."""
    spreads = {
        learner: weight * float((learner.held_out - learner.held_out.mean(axis=1, keepdims=True)).std())
        for learner, weight in stack.weights.items()
    }
    total = sum(spreads.values()) or 1
    return [
        {
            "model": candidate.model_name,
            "pattern": candidate.extractor[0].strategy.pvp.pattern if candidate.is_cloze else None,
            "shares": {learner.title: round(spreads[learner] / total, 3) for learner in by_model[candidate]},
        }
        for candidate in stack.candidates
    ]
