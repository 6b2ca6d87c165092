"""auto with no labelled rows: zero-shot classification by the labels' names."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from flagprompt.cloze.default_patterns import label_texts
from flagprompt.errors import FlagpromptError, listing
from flagprompt.methods.auto.candidates import ROWS_TO_TELL_LANGUAGE, Candidate, find_candidates
from flagprompt.methods.auto.features import extract, for_head, name_embeddings
from flagprompt.methods.auto.routing import stacked_predictor
from flagprompt.methods.job import Job
from flagprompt.models import Hardware
from flagprompt.options import AutoOptions, MethodOptions, PromptOptions, ScoringOptions, TrainingOptions
from flagprompt.parallel.states import check_unsharded
from flagprompt.predictors.base import Array, Predictor, log_softmax
from flagprompt.predictors.calibration import calibration_rows
from flagprompt.predictors.head import Head, HeadTerm
from flagprompt.tasks import Example, Task
from flagprompt.utils.reporting import log

# Each is shared by all the models of its kind.
_CLOZE_WEIGHT, _NAMES_WEIGHT, _NAMES_WEIGHT_ALONE = 0.45, 3.0, 10.0


def from_labels(
    task: Task,
    model: str | Path | None = None,
    *,
    sample: Iterable[Example] = (),
    unlabeled: Sequence[Example] = (),
    prompt: PromptOptions | None = None,
    auto: AutoOptions | None = None,
    options: ScoringOptions | None = None,
) -> Predictor:
    """Build a zero-shot classifier from the names of a task's labels, with no labelled rows.

    A language model scores each name as the answer to a cloze, and a sentence encoder gives the cosine similarity of
    the text and each name. The two are added with fixed weights.

    Args:
        task: A single-label or multi-label task. Its labels' names, or their descriptions, must say what they mean.
        model: A language model or a sentence encoder, as a name on the hub or a folder. By default, the models are
            picked by the number of labels, and by the languages of their names and of the rows.
        sample: Rows like those to be classified. They only show which languages to expect. A row in a language that
            no model reads gets no label.
        unlabeled: Rows to calibrate on: the scores are shifted so that, over these rows, no label is preferred.
        prompt: The patterns, the length limit and calibration. With `calibrate=True` and no `unlabeled` rows,
            content-free inputs such as "N/A" are calibrated on. Several patterns are averaged.
        auto: Sentence encoders to use, or `fast=True` for one small encoder alone.
        options: The device, precision and batch size.

    Returns:
        A predictor for the task's labels.

    Raises:
        FlagpromptError: If the task has no classes, their names are only codes such as 0 and 1, a named model can't
            compare the rows with the names, or an option would have no effect.

    Examples:
        >>> from flagprompt import Task, from_labels
        >>> task = Task(name="tickets", fields=("text",), labels=("billing", "delivery", "praise"))
        >>> [prediction] = from_labels(task).predict(["I was charged twice."])
        >>> prediction.label in task.labels
        True
    """
    prompt, options = prompt or PromptOptions(), options or ScoringOptions()
    _check_arguments(task, unlabeled, prompt, options)
    unlabeled = [row for row in unlabeled if not row.is_blank]
    job = Job(
        task, model, (), None, unlabeled, prompt, auto or AutoOptions(), MethodOptions(), TrainingOptions.of(options)
    )
    clozes, encoders = _pick(job, [*islice(sample, ROWS_TO_TELL_LANGUAGE), *unlabeled[:ROWS_TO_TELL_LANGUAGE]])
    used = clozes + encoders

    names = {candidate: name_embeddings(job, candidate) for candidate in encoders}
    # Content-free calibration is not the default, since it does the default models as much harm as good.
    calibrates = prompt.calibrate or unlabeled
    features = for_head(extract(job, used, calibration_rows(task, unlabeled))) if calibrates else {}

    def head_on(chosen: list[Candidate]) -> Head:
        terms, cloze_count = {}, sum(each.is_cloze for each in chosen)
        for each in chosen:
            if (embedded := names.get(each)) is None:
                weights = np.full(len(task.labels), _CLOZE_WEIGHT / cloze_count, np.float32)
                terms[f"{used.index(each)}.scores"] = HeadTerm(weights)
            else:
                weight = (_NAMES_WEIGHT if cloze_count else _NAMES_WEIGHT_ALONE) / (len(chosen) - cloze_count)
                terms[f"{used.index(each)}.embedding"] = _cosine_term(embedded, weight)
        head = Head(terms, np.zeros(len(task.labels)))
        if features:
            head.bias = -log_softmax(head.scores(features)).mean(axis=0)
        head.labels_compete[:] = task.is_multi_label
        return head

    log.info("scoring by the labels' names, with %s", " and ".join(dict.fromkeys(each.model_name for each in used)))
    return stacked_predictor(job, used, head_on)


def _check_arguments(task: Task, unlabeled: Sequence[Example], prompt: PromptOptions, options: ScoringOptions) -> None:
    check_unsharded(options)
    Hardware.choose(options)  # fails before anything is downloaded
    if not task.has_classes:
        raise FlagpromptError(f"a {task.kind} task has no label names to score by; use its PVPs and a language model")
    if label_texts(task) is None:
        raise FlagpromptError(
            "with no examples, the labels' names must say what they mean; rename them, or add --describe LABEL=WORDS"
        )
    if unlabeled and prompt.calibrate is False:
        raise FlagpromptError("--unlabeled is only for calibration; leave out either it or --no-calibrate")
    if unlabeled and all(row.is_blank for row in unlabeled):
        raise FlagpromptError("no row of --unlabeled has any text to calibrate on")


def _pick(job: Job, sample: Sequence[Example]) -> tuple[list[Candidate], list[Candidate]]:
    """The clozes and the encoders to use: all that were asked for, or else the first of each."""
    candidates, is_named = find_candidates(job, sample), bool(job.model or job.auto.embedding_model)
    clozes = [each for each in candidates if each.is_cloze and each.extractor[0].strategy.pvp.verbalizer]
    clozes = clozes if job.prompt.pattern else clozes[:1]
    encoders = [each for each in candidates if not each.is_cloze and not job.task.is_pair]
    encoders = encoders[:1] if clozes and not is_named else encoders
    if not clozes + encoders:
        raise FlagpromptError("no model at hand can compare these rows with the labels' names; train on a few examples")
    unused = {each.model_name for each in candidates} - {each.model_name for each in clozes + encoders}
    if unused and (is_named or (not clozes and job.prompt.input_form != "auto")):
        raise FlagpromptError(
            f"{listing(sorted(unused))} can't compare these rows with the labels' names; "
            "leave it out, or train on a few examples"
        )
    return clozes, encoders


def _cosine_term(names: Array, weight: float) -> HeadTerm:
    """Cosine similarity to each name, over the names' variance, which differs severalfold between encoders."""
    offsets = names - names.mean(axis=0)
    return HeadTerm((weight * offsets / max(np.square(offsets).sum(axis=1).mean(), 1e-3)).T)
