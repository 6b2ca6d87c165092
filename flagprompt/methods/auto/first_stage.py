"""Makes a fitted run faster where that pays: with a student, or with an early exit after its cheapest encoder."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from flagprompt.methods.auto.candidates import Candidate
from flagprompt.methods.auto.cost import cost, cost_of_a_token
from flagprompt.methods.auto.features import for_head, reads_in_windows
from flagprompt.methods.auto.learning import FittedStack
from flagprompt.methods.auto.rows import within_budget
from flagprompt.methods.auto.student import EncoderStudent, ScoredRows, keep_neighbours, train_student
from flagprompt.methods.auto.threshold import Threshold, pick_threshold, regrets
from flagprompt.methods.job import Job
from flagprompt.predictors.base import Array, Predictor
from flagprompt.predictors.cascade import LEAST_FIT, Cascade, must_pass_on
from flagprompt.predictors.stacked import StackedPredictor
from flagprompt.predictors.training_record import FirstStage
from flagprompt.tasks import Example
from flagprompt.utils.reporting import counted, log

_FEWEST_TO_TEACH, _FEWEST_A_LABEL, _MOST_TO_TEACH = 500, 10, 5000  # rows, labelled or not
_FEWEST_FOR_AN_EXIT = 12
_ROWS_TO_TELL_LENGTH = 200
_LEAST_SPEEDUP = 1.25
_PRICE_OF_SPEED = 0.02  # in accuracy: what one first stage may lose more than another, if it is twice as fast


class _CheckedStage(NamedTuple):
    """A possible first stage, with how it did on held-out rows."""

    stage: StackedPredictor
    threshold: Threshold
    speedup: float
    taught_on: int  # rows; 0 for an early exit
    checked_on: int

    @property
    def merit(self) -> float:
        return _PRICE_OF_SPEED * math.log2(self.speedup) - self.threshold.loss


def cheapest_encoder(job: Job, candidates: Sequence[Candidate]) -> Candidate | None:
    """The model that a first stage is made of. There is none for pairs, since an encoder reads their texts apart."""
    if job.task.is_pair or not job.task.has_classes:
        return None
    encoders = [each for each in reversed(candidates) if not each.is_cloze]
    encoders = [each for each in encoders if each.is_multilingual] or encoders
    return min(encoders, key=lambda each: cost_of_a_token(each.extractor[0]), default=None)


def can_teach(job: Job, encoder: Candidate, rows: Sequence[Example], unlabeled: Sequence[Example]) -> bool:
    """Whether enough of the rows, and most of them, are short enough for a student to read whole."""
    if encoder.extractor[0].model.is_saved_in_nf4:  # it has no weights that could be trained
        return False
    given, fewest = [*unlabeled, *rows][:_MOST_TO_TEACH], _fewest_to_teach(job)
    if len(given) >= fewest and _has_enough_short_rows(job, encoder, given, len(given)):
        return True
    if unlabeled:
        needed, found = counted(fewest, "row"), f"{len(given):,}"
        log.info("no student is taught: it needs a sample of %s, mostly short ones, and this one has %s", needed, found)
    return False


def student_alone(job: Job, teacher: FittedStack, starts: Sequence[Candidate]) -> StackedPredictor | None:
    """What --fast gives where there are rows to teach on."""
    checked = []
    for start in starts:
        if (student := _distil(job, teacher, start)[0]) is not None:
            stage, held_out = student.predictor, student.held_out
            loss = float(regrets(job.task, stage.head.scores(student.features), held_out.scores).mean())
            speedup = _cost(job, teacher.predictor, held_out.rows) / _cost(job, stage, held_out.rows)
            first = _CheckedStage(stage, Threshold(0, 0, loss), speedup, student.taught_on, len(held_out.rows))
            checked.append((first, student))
    if not checked:
        return None
    first, student = max(checked, key=lambda pair: pair[0].merit)
    keep_neighbours(job, student, teacher.fitter.rows)
    return _with_record(first.stage, teacher, first)


def with_first_stage(job: Job, teacher: FittedStack, encoder: Candidate, starts: Sequence[Candidate]) -> Predictor:
    """The best cascade that ends in the teacher, or the teacher itself if none is much faster.

    An early exit is a head on the `encoder`. A student is taught from each of the `starts` that might beat it.
    """
    second, rows = teacher.predictor, teacher.fitter.rows
    whole = _cost(job, second, rows)
    shares = {each: cost(each.extractor, rows, reads_in_windows(job)) / whole for each in (encoder, *starts)}
    best = _early_exit(job, teacher, encoder, shares[encoder]) if job.settings.distil else None

    def may_pay(start: Candidate) -> bool:
        lead = 1 / (shares[start] + LEAST_FIT) / _LEAST_SPEEDUP  # at best, beyond the least that is worth teaching for
        return _PRICE_OF_SPEED * math.log2(lead) >= max(best.merit if best else 0, 0)

    # The cheapest goes first, since it may do so well that no other is worth teaching.
    for start in sorted(starts, key=shares.__getitem__):
        if not may_pay(start):
            continue
        student = _student_stage(job, teacher, start, shares[start])
        if student and student.speedup >= _LEAST_SPEEDUP and (best is None or student.merit > best.merit):
            best = student
        elif student:
            cause = "it would pass on {0.passed_on:.0%} of the rows, and lose {0.loss:.1%} in accuracy"
            log.info("the student is left out, since %s", cause.format(student.threshold))
    if not starts and may_pay(encoder) and _could_teach_on_more(job, encoder, rows):
        second.training = {**(second.training or {}), "could_have_student": True}
    if best is None:
        return second
    cascade = Cascade(
        task=job.task, options=second.options, first=best.stage, second=second, threshold=best.threshold.value
    )
    return _with_record(cascade, teacher, best)


def _fewest_to_teach(job: Job) -> int:
    return max(_FEWEST_TO_TEACH, _FEWEST_A_LABEL * len(job.task.labels))


def _has_enough_short_rows(job: Job, encoder: Candidate, sample: Sequence[Example], count: int) -> bool:
    """Whether a student could be taught on `count` rows like these."""
    whole = _is_read_whole(job, encoder, sample).sum()
    return bool(2 * whole > len(sample) and whole * count >= _fewest_to_teach(job) * len(sample))


def _could_teach_on_more(job: Job, encoder: Candidate, rows: Sequence[Example]) -> bool:
    """Whether a student could be taught, given any number of unlabeled rows like these labelled ones."""
    count = min(len(rows) + len(within_budget(cycle(rows))), _MOST_TO_TEACH)
    return _has_enough_short_rows(job, encoder, rows[:_ROWS_TO_TELL_LENGTH], count)


def _early_exit(job: Job, teacher: FittedStack, encoder: Candidate, share: float) -> _CheckedStage | None:
    """A head on the frozen encoder, if it pays. `share` is the encoder's time over the teacher's."""
    validation = teacher.fitter.folds.validation
    if 1 / share < _LEAST_SPEEDUP or validation.is_one_shot or validation.testable.sum() < _FEWEST_FOR_AN_EXIT:
        return None
    tested = [teacher.fitter.rows[index] for index in validation.rows[validation.testable]]
    is_long = ~_is_read_whole(job, encoder, tested)
    rest = 1 - share * (encoder in teacher.stack.candidates)  # the second stage is handed the encoder's features
    if 1 / (share + is_long.mean() * rest) < _LEAST_SPEEDUP:
        return None
    stack = teacher.fitter.stack_on([encoder])
    own, teachers = (each.held_out()[validation.testable] for each in (stack, teacher.stack))
    threshold = pick_threshold(job.task, own, teachers, is_long)
    speedup = 1 / (share + threshold.passed_on * rest)
    if speedup < _LEAST_SPEEDUP:
        return None
    return _CheckedStage(teacher.fitter.predictor(stack), threshold, speedup, taught_on=0, checked_on=len(is_long))


def _student_stage(job: Job, teacher: FittedStack, encoder: Candidate, share: float) -> _CheckedStage | None:
    student, too_long = _distil(job, teacher, encoder)
    if student is None:
        return None
    stage, held_out = student.predictor, student.held_out
    results = stage.head.scored(student.features, held_out.rows, np.zeros(len(held_out.rows), dtype=bool))
    scores = np.stack([each.scores for each in results])
    must_pass = must_pass_on(results, np.ones(len(results)))
    # Unlabeled rows add accuracy that can be spent on speed. Many labels are costly, and were given for accuracy.
    for_speed = len(teacher.unlabeled) > len(teacher.fitter.rows)
    threshold = pick_threshold(job.task, scores, held_out.scores, must_pass, for_speed=for_speed)
    threshold = threshold._replace(passed_on=too_long + (1 - too_long) * threshold.passed_on)
    return _CheckedStage(stage, threshold, 1 / (share + threshold.passed_on), student.taught_on, len(scores))


def _distil(job: Job, teacher: FittedStack, encoder: Candidate) -> tuple[EncoderStudent | None, float]:
    """The student, and the share of the rows that are too long for it.

    There is none if the teacher has answers for too few texts, as where most are in a language that it can't read.
    """
    validation, head = teacher.fitter.folds.validation, teacher.predictor.head
    labelled = np.flatnonzero(validation.testable)[: _MOST_TO_TEACH - len(teacher.unlabeled)]
    rows = [teacher.fitter.rows[index] for index in validation.rows[labelled]]
    scores, fits = list(teacher.stack.held_out()[labelled]), [1.0] * len(rows)
    is_readable = [True] * len(rows)
    if teacher.unlabeled:
        features = for_head(teacher.unlabeled_features)
        for answer in head.scored(features, teacher.unlabeled, np.zeros(len(teacher.unlabeled), dtype=bool)):
            scores.append(answer.scores)
            fits.append(1 if answer.fit is None else answer.fit)
            is_readable.append(answer.unread_language is None)
        rows += teacher.unlabeled
    is_whole = _is_read_whole(job, encoder, rows)
    used = np.flatnonzero(is_whole & np.array(is_readable, dtype=bool))
    too_long = float(1 - is_whole.sum() / max(len(rows), 1))
    if (texts := len({rows[index].folded_digest() for index in used})) < _FEWEST_TO_TEACH / 2:
        log.info("no student is taught, since the models could label only %s for it", counted(texts, "text"))
        return None, too_long
    log.info("teaching a student on %s, from %s; --no-distil skips this", counted(len(used), "row"), encoder.model_name)
    answers = ScoredRows(rows, np.stack(scores), np.array(fits)).of(used)
    return train_student(job, encoder, answers, detects_ood=bool(len(head.held_out_ood_scores))), too_long


def _is_read_whole(job: Job, encoder: Candidate, rows: Sequence[Example]) -> Array:
    """[rows]: whether each is one window. With --max-length all are, since they are cut to one."""
    records = encoder.extractor[0].strategy.encode([replace(row, label=None) for row in rows])
    return np.array([not (record.cut and reads_in_windows(job)) for record in records], dtype=bool)


def _cost(job: Job, predictor: StackedPredictor, rows: Sequence[Example]) -> float:
    return sum(cost(extractor, rows, reads_in_windows(job)) for extractor in predictor.extractors)


def _with_record[P: Predictor](predictor: P, teacher: FittedStack, first: _CheckedStage) -> P:
    """With the teacher's record of its training, whose estimate is lowered by what the first stage loses."""
    record, loss = (teacher.predictor.training or {}).copy(), first.threshold.loss
    if estimate := record.get("estimate"):
        value, low, high = (max(estimate[key] - loss, 0) for key in ("value", "low", "high"))
        record["estimate"] = {**estimate, "value": value, "low": low, "high": high}
    record["first_stage"] = FirstStage(
        model=first.stage.parts[0].model.source.name,
        taught_on=first.taught_on,
        checked_on=first.checked_on,
        passed_on=first.threshold.passed_on if isinstance(predictor, Cascade) else None,
        speedup=float(first.speedup),
        loss=loss,
    )
    predictor.training = record
    return predictor
