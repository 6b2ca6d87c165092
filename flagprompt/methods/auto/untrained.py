"""auto with no labelled rows: the label names are all that it has."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from flagprompt.cloze.default_patterns import label_texts
from flagprompt.errors import FlagpromptError
from flagprompt.methods.auto.candidates import find_candidates
from flagprompt.methods.auto.learning import name_embeddings, read
from flagprompt.methods.job import Job
from flagprompt.models import Hardware
from flagprompt.options import AutoOptions, MethodOptions, PromptOptions, ScoringOptions, TrainingOptions
from flagprompt.predictors.base import Array, Predictor, log_softmax
from flagprompt.predictors.calibration import calibration_rows
from flagprompt.predictors.head import Head, HeadTerm
from flagprompt.predictors.stacked import StackedPredictor
from flagprompt.tasks import Example, Task
from flagprompt.utils.reporting import log

_CLOZE_WEIGHT, _NAMES_WEIGHT, _NAMES_WEIGHT_ALONE = 0.45, 3.0, 10.0
_ROWS_TO_TELL_LANGUAGE = 2000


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
    """`sample` only shows which languages the rows are in. `unlabeled` rows give a better calibration."""
    prompt, options = prompt or PromptOptions(), options or ScoringOptions()
    Hardware.choose(options)  # fails before anything is downloaded
    if label_texts(task) is None:
        raise FlagpromptError(
            "with no examples, the labels' names must say what they mean; rename them, or add --describe LABEL=WORDS"
        )
    job = Job(
        task, model, (), None, unlabeled, prompt, auto or AutoOptions(), MethodOptions(), TrainingOptions.of(options)
    )
    tried = find_candidates(job, [*islice(sample, _ROWS_TO_TELL_LANGUAGE), *unlabeled[:_ROWS_TO_TELL_LANGUAGE]])
    clozes = [each for each in tried if each.is_cloze and each.view[0].strategy.pvp.verbalizer][:1]
    encoders = [each for each in tried if not each.is_cloze and not task.is_pair][: 1 if clozes else None]
    if not clozes + encoders:
        raise FlagpromptError("no model at hand can compare these rows with the labels' names; train on a few examples")

    terms = [("scores", HeadTerm(np.full(len(task.labels), _CLOZE_WEIGHT, dtype=np.float32))) for _ in clozes]
    weight = _NAMES_WEIGHT if clozes else _NAMES_WEIGHT_ALONE / len(encoders)
    embedded = (name_embeddings(job, candidate) for candidate in encoders)
    terms += [("embedding", _likeness_term(names, weight)) for names in embedded if names is not None]
    head = Head({f"{index}.{name}": term for index, (name, term) in enumerate(terms)}, np.zeros(len(task.labels)))
    # Calibrating on content-free inputs does this model as much harm as good.
    if prompt.calibrate or unlabeled:
        features = read(job, clozes + encoders, calibration_rows(task, unlabeled)).values()
        named = {f"{index}.{name}": found[name] for index, found in enumerate(features) for name in found}
        head.bias = -log_softmax(head.scores(named)).mean(axis=0)
    head.labels_compete[:] = task.kind == "multi-label"
    log.info("scoring by the labels' names, with %s", " and ".join(each.model_name for each in clozes + encoders))
    return StackedPredictor(task=task, options=options, views=[each.view for each in clozes + encoders], head=head)


def _likeness_term(names: Array, weight: float) -> HeadTerm:
    """Cosines, in units of how far the names lie apart, since encoders differ in that several times over."""
    offsets = names - names.mean(axis=0)
    return HeadTerm((weight * offsets / max(np.square(offsets).sum(axis=1).mean(), 1e-3)).T)
