"""auto with labelled rows: extract features, cross-fit the base learners, stack them, and build the head."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy.sparse import csr_array

from flagprompt.methods.auto.advice import labelling_advice
from flagprompt.methods.auto.base_learners import BaseLearner, fit_learners, ridge_learner
from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.estimate import cross_validate
from flagprompt.methods.auto.features import FeaturesByModel, concatenated, extract, name_embeddings
from flagprompt.methods.auto.folds import Folds
from flagprompt.methods.auto.routing import stacked_predictor
from flagprompt.methods.auto.stacking import LearnersByModel, Stack, fit_stack, has_room_to_gain, select_stack
from flagprompt.methods.job import Job
from flagprompt.predictors.base import Array
from flagprompt.predictors.explaining.heads import record_origins
from flagprompt.predictors.stacked import Head, StackedPredictor, centroid_distances, ood_features
from flagprompt.predictors.training_record import ChosenModel
from flagprompt.predictors.windows import Windowed
from flagprompt.tasks import Example
from flagprompt.utils.reporting import log

# With twice as many rows, the first this many decide which models are worth running on the rest.
_PILOT_ROWS = 600
# In these features, rows of an unknown label lie far from the known labels' centroids.
_OOD_FEATURES = ("states", "embedding")
_FEWEST_OOD_ROWS, _MOST_OOD_ROWS = 10, 1000


def learn(
    job: Job, rows: Sequence[Example], unlabeled: Sequence[Example], candidates: list[Candidate]
) -> StackedPredictor:
    """`rows` are those of `labelled_rows`, in its order. `unlabeled` are those to try self-training on."""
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

    first = stack.candidates[0]
    if unlabeled and first.is_cloze:
        log.info("the run keeps a language model, so the unlabeled rows only showed which languages to expect")
    elif unlabeled:
        embeddings = extract(job, [first], unlabeled)[first]["embedding"]
        self_trained = ridge_learner("embedding", features[first]["embedding"], folds, names_of(first), embeddings)
        other = fit_stack({each: by_model[each] for each in stack.candidates} | {first: [self_trained]}, folds)
        if other.loss < stack.loss:
            stack, by_model[first] = other, [self_trained]
        else:
            log.info("self-training on the unlabeled rows did not help in cross-validation, so it is left out")

    def head_on(chosen: Sequence[Candidate]) -> Head:
        own = stack if chosen == stack.candidates else fit_stack({each: by_model[each] for each in chosen}, folds)
        return _build_head(own, stack.candidates, by_model, features, folds)

    predictor = stacked_predictor(job, stack.candidates, head_on)
    record_origins(predictor.head, rows, [features[each] for each in stack.candidates])
    kept = {each.model_name for each in stack.candidates}
    predictor.training = {
        "chose": _summary(stack, by_model),
        "left_out": sorted({each.model_name for each in candidates} - kept),
        "estimate": cross_validate(job.task, rows, by_model, folds),
        **advice,
    }
    return predictor


def _build_head(
    stack: Stack, kept: list[Candidate], by_model: LearnersByModel, features: FeaturesByModel, folds: Folds
) -> Head:
    """The weighted learners as one head, with out-of-distribution statistics from the out-of-fold scores.

    `kept` are all the run's models, by whose order the terms are named.
    """
    head = Head({}, stack.offset + sum(weight * learner.bias for learner, weight in stack.weights.items()))
    scores, testable = stack.held_out(), folds.validation.testable
    detects_ood = not folds.is_regression and testable.sum() >= _FEWEST_OOD_ROWS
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
        found = ood_features(scores, [distances[name] for name in sorted(distances)])[testable]
        # Each is standardized, and the distances together weigh as much as the margin does.
        shares = np.array([1.0, *[1 / max(len(distances), 1)] * len(distances)])
        head.ood_weights = shares / np.maximum(found.std(axis=0), 1e-6)
        ood_scores = np.sort(found @ head.ood_weights)
        head.held_out_ood_scores = ood_scores[:: -(-len(ood_scores) // _MOST_OOD_ROWS)]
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
