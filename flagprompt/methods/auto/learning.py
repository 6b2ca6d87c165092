"""auto with labelled rows: extract features, cross-fit the base learners, stack them, and build the head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.sparse import csr_array

from flagprompt.methods.auto.advice import labelling_advice
from flagprompt.methods.auto.base_learners import BaseLearner, fit_learners
from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.estimate import cross_validate
from flagprompt.methods.auto.features import FeaturesByModel, concatenated, extract, name_embeddings, of_rows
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


class StackFitter:
    """Holds each model's features of the labelled rows and its base learners, and makes stacks and runs of them."""

    def __init__(self, job: Job, rows: Sequence[Example]) -> None:
        self.job, self.rows, self.folds = job, rows, Folds.stratified(job.task, rows)
        self.features: FeaturesByModel = {}
        self.by_model: dict[Candidate, list[BaseLearner]] = {}
        self._names_of = cache(partial(name_embeddings, job))
        self._for_shares: FeaturesByModel = {}  # of the unlabeled rows to whose label shares a stack's prior is moved

    def cross_fit(self, features: FeaturesByModel, folds: Folds) -> dict[Candidate, list[BaseLearner]]:
        calibrate = self.job.prompt.calibrate is not False
        return {each: fit_learners(features[each], folds, self._names_of(each), calibrate) for each in features}

    def try_models(self, candidates: Sequence[Candidate]) -> None:
        """Fit the learners of those models that are worth running on all the rows."""
        job, rows = self.job, self.rows
        pilot = rows if len(rows) < 2 * _PILOT_ROWS else rows[:_PILOT_ROWS]
        folds = Folds.stratified(job.task, pilot)
        self._add([each for each in candidates if each.is_cloze or each.is_required], pilot, folds)
        if not self.by_model or has_room_to_gain(self.by_model, folds):
            self._add(candidates, pilot, folds)
        if len(pilot) < len(rows):
            rest = extract(job, select_stack(self.by_model, folds).candidates, rows[len(pilot) :])
            self.features = {each: concatenated([self.features[each], rest[each]]) for each in rest}
            self.by_model = self.cross_fit(self.features, self.folds)

    def use_unlabeled(self, stack: Stack, rows: Sequence[Example], features: FeaturesByModel) -> None:
        """Self-train the stack's heads on these rows if that helps. Otherwise later stacks take their label shares."""
        # What a model makes of a language that it can't read must not become a pseudo-label, or count in the shares.
        usable, folds = rows_of_main_head(stack.candidates, rows), self.folds
        if not len(usable) or not self.job.task.is_single_label:
            return
        read = of_rows(features, usable)
        is_affordable = len(self.rows) <= 2 * len(usable) <= 2 * _MOST_PSEUDO_LABELS / len(folds.counts)
        if is_affordable and not self.job.task.is_pair:
            heads = self_trained(stack, self.by_model, self.features, read, folds, self._names_of)
            if is_better(fit_stack(heads, folds), stack, folds, len(usable)):
                self.by_model |= heads  # their pseudo-labels had the shares
                return
            log.info("self-training on the unlabeled rows did not help in cross-validation, so it is left out")
        self._for_shares = read

    def stack_on(self, chosen: Sequence[Candidate]) -> Stack:
        """A stack of just these models. Any that hasn't read the rows does so now."""
        self._add(chosen, self.rows, self.folds)
        stack = fit_stack({each: self.by_model[each] for each in chosen}, self.folds)
        stack = with_order(stack, self.job.task.label_values, self.folds)
        has_shares = self._for_shares.keys() >= set(chosen)
        return with_real_shares(stack, self.by_model, self._for_shares) if has_shares else stack

    def predictor(self, stack: Stack) -> StackedPredictor:
        return stacked_predictor(self.job, stack.candidates, partial(self._head_on, stack))

    def _head_on(self, whole: Stack, chosen: Sequence[Candidate]) -> Head:
        stack = whole if chosen == whole.candidates else self.stack_on(chosen)
        return _build_head(stack, whole.candidates, self.by_model, self.features, self.folds)

    def _add(self, candidates: Sequence[Candidate], rows: Sequence[Example], folds: Folds) -> None:
        more = extract(self.job, [each for each in candidates if each not in self.features], rows)
        self.features |= more
        self.by_model |= self.cross_fit(more, folds)


@dataclass(frozen=True)
class FittedStack:
    """A fitted run, with what a faster first stage can be made from."""

    predictor: StackedPredictor
    stack: Stack
    fitter: StackFitter
    unlabeled: Sequence[Example]  # those that its models have read
    unlabeled_features: FeaturesByModel


def learn(
    job: Job, rows: Sequence[Example], unlabeled: Sequence[Example], candidates: list[Candidate], *, teaches: bool
) -> FittedStack:
    """`rows` are those of `labelled_rows`, in its order. If it `teaches`, it reads the unlabeled rows for a student."""
    task, fitter = job.task, StackFitter(job, rows)
    fitter.try_models(candidates)
    stack = select_stack(fitter.by_model, fitter.folds)
    advice = labelling_advice(task, rows, fitter.folds, stack, fitter.features, fitter.cross_fit)
    estimate = cross_validate(task, rows, fitter.by_model, fitter.folds)
    stack = with_order(stack, task.label_values, fitter.folds)

    if not teaches:
        share = _SHARE_FOR_A_CLOZE if stack.candidates[0].is_cloze else _SHARE_FOR_ENCODERS
        unlabeled = within_budget(unlabeled, share) if task.is_single_label else []
    unlabeled_features = extract(job, stack.candidates, unlabeled) if unlabeled else {}
    if unlabeled:
        fitter.use_unlabeled(stack, unlabeled, unlabeled_features)
        stack = fitter.stack_on(stack.candidates)

    predictor = fitter.predictor(stack)
    record_origins(predictor.head, rows, [fitter.features[each] for each in stack.candidates])
    kept = {each.model_name for each in stack.candidates}
    predictor.training = {
        "chose": _summary(stack, fitter.by_model),
        "left_out": sorted({each.model_name for each in candidates} - kept),
        "estimate": estimate,
        **advice,
    }
    return FittedStack(predictor, stack, fitter, unlabeled, unlabeled_features)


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
